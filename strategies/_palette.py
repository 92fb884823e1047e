"""A few given models to draw from: a user's own, or as many as a backend can afford to compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Supports
from pagefuzz.strategies._features import Feature
from pagefuzz.strategies._model import draw_layer, draw_pool
from pagefuzz.strategies._sizes import SMALL, Profile

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_COMPILED_FEATURES = (
    *(Feature.NON_CAUSAL, Feature.SOFTCAP, Feature.SINKS, Feature.ODD_SCALES),
    *(Feature.ALIBI, Feature.FP8),
)


@dataclass(frozen=True)
class Palette:
    models: tuple[tuple[Layer, ...], ...]
    page_size: int | None = None


def of_model(layers: Sequence[Layer]) -> Palette:
    """The model as each tensor-parallel rank sees it, which also makes long contexts affordable."""
    cached = [layer for layer in layers if layer.kv_heads]

    def splits(layer: Layer, ranks: int) -> bool:
        shared_evenly = layer.kv_heads % ranks == 0 or ranks % layer.kv_heads == 0
        return layer.q_heads % ranks == 0 and shared_evenly

    def on_one_rank(layer: Layer, ranks: int) -> Layer:
        q_heads = max(1, layer.q_heads // ranks)
        kv_heads = layer.kv_heads and max(1, layer.kv_heads // ranks)
        sinks, alibi = (each and each[:q_heads] for each in (layer.sinks, layer.alibi))
        return replace(layer, q_heads=q_heads, kv_heads=kv_heads, sinks=sinks, alibi=alibi)

    sizes = [n for n in _TENSOR_PARALLEL_SIZES if all(splits(layer, n) for layer in cached)]
    return Palette(tuple(tuple(on_one_rank(layer, n) for layer in layers) for n in sizes))


def to_compile(rng: Random, supports: Supports) -> Palette:
    """One model with a full and a windowed layer, and one page size."""
    pool = draw_pool(rng, supports, frozenset())
    layers = []
    for index, window in enumerate(((), (Feature.WINDOWS,))):
        features = frozenset(
            [*window, *(each for each in _COMPILED_FEATURES if rng.random() < 0.3)]
        )
        layer = draw_layer(rng, supports, features, SMALL, pool)
        layers.append(replace(layer, id=index, pool=index))
    return Palette((tuple(layers),), pool.page_size)


def draw_from(
    palette: Palette,
    rng: Random,
    supports: Supports,
    features: frozenset[Feature],
    profile: Profile,
) -> tuple[tuple[Layer, ...], list[Pool]]:
    """A few of one model's layers, with a pool for each kind or one for all."""
    model = rng.choice(palette.models)
    kinds: dict[tuple[int, bool], list[Layer]] = {}
    for layer in model:
        kinds.setdefault((layer.pool, bool(layer.kv_heads)), []).append(layer)
    cached = [group for (_, has_cache), group in kinds.items() if has_cache]
    count = rng.randint(1, profile.layers) if Feature.UNLIKE_LAYERS in features else 1
    groups = (rng.sample(cached, len(cached)) * count)[:count]
    if Feature.CACHELESS_LAYERS in features:
        groups += [group for group in kinds.values() if group not in cached]
    chosen = [rng.choice(group) for group in groups]
    wanted = {id for layer in chosen for id in (layer.id, layer.shares_cache)}
    layers = [layer for layer in model if layer.id in wanted]

    used = sorted({layer.pool for layer in layers if layer.kv_heads})
    used = used if Feature.SEVERAL_POOLS in features else used[:1]
    pools = [draw_pool(rng, supports, features) for _ in used]
    return (
        tuple(replace(e, pool=used.index(e.pool) if e.pool in used else 0) for e in layers),
        [replace(pool, page_size=palette.page_size or pool.page_size) for pool in pools],
    )
