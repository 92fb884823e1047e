"""What one scenario is drawn within: the backend's limits, its sizes, and a swarm of features.

Swarm testing: each scenario makes a random few features likely, so that rare mixes turn up.
"""

from collections.abc import Sequence
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from hypothesis.errors import InvalidArgument

from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import BY_FIELD, LENGTHS, MAX_CONTEXT, SWARM_FEATURES, conflicts_of
from pagefuzz.strategies._choices import Choices
from pagefuzz.strategies._costs import BUDGETS, Budget
from pagefuzz.strategies._sizes import QUICK_TIERS, Sizing, Tier


class Habit(Enum):
    """Of an engine or a model. The features of attention itself are in the table of features."""

    PADDING_ROWS = auto()
    PREFIX_SHARING = auto()
    SYSTEM_PROMPT = auto()
    GRAPHS = auto()
    UNLIKE_LAYERS = auto()
    CACHELESS_LAYERS = auto()
    SEVERAL_POOLS = auto()
    EVICTION = auto()
    ODD_SCALES = auto()
    BLOCKS = auto()
    STRIDED_CACHE = auto()
    SWINGING_LOAD = auto()
    SHORT_ANSWERS = auto()
    EQUAL_LENGTHS = auto()
    JUNK = auto()
    EXTREME_DATA = auto()
    POPULAR_SIZES = auto()


_CHANCES: dict[Habit | str, float] = {
    **dict.fromkeys(Habit, 1 / 2),
    **dict.fromkeys((feature.field for feature in SWARM_FEATURES), 1 / 4),
    # On more often, since they disable no kernel path.
    **dict.fromkeys((Habit.JUNK, Habit.EVICTION), 2 / 3),
    "window": 1 / 2,
    **dict.fromkeys((Habit.PADDING_ROWS, Habit.SEVERAL_POOLS, Habit.ODD_SCALES), 1 / 3),
    **dict.fromkeys(("cache_dtype", "mask"), 1 / 3),
    **dict.fromkeys((Habit.CACHELESS_LAYERS, Habit.BLOCKS), 1 / 4),
    **dict.fromkeys((Habit.EXTREME_DATA, Habit.POPULAR_SIZES), 1 / 4),
    Habit.SWINGING_LOAD: 1 / 4,
    Habit.EQUAL_LENGTHS: 1 / 8,
    Habit.SYSTEM_PROMPT: 1 / 6,
}
# Large scenarios are few, so each must meet more of the features.
_CHANCES_IF_LARGE: dict[Habit | str, float] = {
    **_CHANCES,
    **dict.fromkeys((feature.field for feature in SWARM_FEATURES if feature.off is None), 2 / 5),
    Habit.GRAPHS: 3 / 4,
    Habit.SWINGING_LOAD: 2 / 5,
    Habit.SYSTEM_PROMPT: 1 / 3,
    Habit.EXTREME_DATA: 1 / 6,
}
# The layers of a deep model differ, so there a feature hides no other path.
_CHANCES_IF_DEEP: dict[Habit | str, float] = dict.fromkeys(
    (Habit.UNLIKE_LAYERS, "window", "cache_dtype"), 3 / 4
)


class Space(NamedTuple):
    supports: Supports
    budget: Budget
    sizing: Sizing
    # Habits, and the fields of features. It changes what is likely, never what is valid.
    swarm: frozenset[Habit | str]


def draw_space(
    choose: Choices, supports: Supports, budget: Budget, tiers: Sequence[Tier] = QUICK_TIERS
) -> Space:
    tier = choose.any_of(tiers)
    return space_of(choose.rng, supports, budget, tier, choose.any_of(tier.classes))


def space_of(
    rng: Random, supports: Supports, budget: Budget, tier: Tier, large: tuple[str, ...] = ()
) -> Space:
    chances = _CHANCES_IF_LARGE if large else _CHANCES
    if "layers" in large:
        chances = chances | _CHANCES_IF_DEEP
    elif {"context", "usual_context"} & set(large):
        # With few layers, a local one may be all there is, and then no query sees a long context.
        chances = chances | dict.fromkeys(LENGTHS, 2 / 5)
    swarm = {each for each, chance in chances.items() if rng.random() < chance}
    for feature in (BY_FIELD["topk"], BY_FIELD["cp_size"]):
        if getattr(supports, feature.switch) and feature.field in swarm and rng.random() < 0.7:
            # Otherwise one of these would nearly always take its place.
            swarm -= conflicts_of(feature.field)
    if large and rng.random() < budget.wide_share:
        large = tuple(dict.fromkeys((*large, "heads", "head_dim")))
        swarm.add(Habit.POPULAR_SIZES)
    sizing = Sizing(rng, supports, budget, tier, large, supports.graphs and Habit.GRAPHS in swarm)
    return Space(supports, budget, sizing, frozenset(swarm))


def lengths_of(layer: Layer) -> list[int]:
    return [length for field in LENGTHS if (length := getattr(layer, field))]


def checked(supports: object, device: object = "cpu", **counts: object) -> tuple[Supports, Budget]:
    """The arguments that the public strategies have in common."""
    if not isinstance(supports, Supports | None):
        raise InvalidArgument(f"supports must be a pagefuzz.Supports, not {supports!r}")
    if not isinstance(device, str) or device not in BUDGETS:
        raise InvalidArgument(f"device must be 'cpu' or 'cuda', not {device!r}")
    for name, count in counts.items():
        most = MAX_CONTEXT if name in ("page_size", "window") else 1024
        if count is not None and not (type(count) is int and 1 <= count <= most):
            raise InvalidArgument(f"{name} must be an integer from 1 to {most}, not {count!r}")
    return supports or Supports(), BUDGETS[device]
