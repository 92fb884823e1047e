"""Swarm testing: each scenario switches a random few features on, so that rare mixes turn up."""

from enum import Enum, auto
from itertools import compress
from random import Random


class Feature(Enum):
    PADDING_ROWS = auto()
    SHARING = auto()
    GRAPHS = auto()
    UNLIKE_LAYERS = auto()
    CACHELESS_LAYERS = auto()
    SEVERAL_POOLS = auto()
    WINDOWS = auto()
    EVICTION = auto()
    NON_CAUSAL = auto()
    SOFTCAP = auto()
    SINKS = auto()
    ODD_SCALES = auto()
    BLOCKS = auto()
    STRIDED_CACHE = auto()
    LARGE_POOL = auto()
    JUNK = auto()
    EXTREME_DATA = auto()
    POPULAR_SIZES = auto()
    ALIBI = auto()
    FP8 = auto()
    MASKS = auto()
    SHARED_CACHE = auto()


_ONE_IN = {
    Feature.PADDING_ROWS: 3,
    Feature.CACHELESS_LAYERS: 4,
    Feature.SEVERAL_POOLS: 3,
    Feature.NON_CAUSAL: 4,
    Feature.SOFTCAP: 4,
    Feature.SINKS: 4,
    Feature.ODD_SCALES: 3,
    Feature.BLOCKS: 4,
    Feature.LARGE_POOL: 6,
    Feature.EXTREME_DATA: 4,
    Feature.POPULAR_SIZES: 4,
    Feature.ALIBI: 5,
    Feature.FP8: 3,
    Feature.MASKS: 3,
    Feature.SHARED_CACHE: 5,
}
# These only add to what a fault must survive, and hide no path from the search.
_USUAL = (Feature.JUNK, Feature.EVICTION)


def draw_features(rng: Random) -> frozenset[Feature]:
    chances = (2 / 3 if each in _USUAL else 1 / _ONE_IN.get(each, 2) for each in Feature)
    return frozenset(compress(Feature, (rng.random() < chance for chance in chances)))
