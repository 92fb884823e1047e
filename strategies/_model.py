"""Layer layouts and the pools behind them."""

from collections.abc import Collection
from random import Random
from typing import NamedTuple, cast

from hypothesis import assume
from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Supports
from pagefuzz.scenario._simple import HeadSizes, unequal_head_sizes
from pagefuzz.scenario._supports import admits
from pagefuzz.scenario._types import CacheDType, Layout, Storage
from pagefuzz.scenario._validate import MAX_HEADS
from pagefuzz.strategies._features import Feature
from pagefuzz.strategies._sizes import Profile, near_edge, spread, usual

HEAD_DIMS = (64, 128, 64, 128, 128, 16, 32, 32, 8, 24, 40, 48, 72, 80, 96, 112, 160, 192, 256)
GROUPS = (1, 2, 4, 8, 1, 2, 4, 1, 2, 3, 5, 6, 7, 12, 16, 32)
KV_HEADS = (1, 2, 1, 2, 1, 2, 3, 4, 4, 5, 8)
PAGE_SIZES = (16, 16, 16, 1, 1, 2, 4, 4, 8, 8, 32, 32, 64, 128, 256, 3, 5, 7, 24, 48, 512)
MAX_Q_HEADS = 128
# Kernels keep their fast paths for these, and drawn one by one they would seldom meet.
POPULAR_HEAD_DIMS = (128, 128, 128, 64, 256)
POPULAR_GROUPS = (1, 4, 4, 8)
POPULAR_KV_HEADS = (1, 2, 4, 8, 8)
POPULAR_PAGE_SIZES = (16, 16, 16, 1, 32, 64, 128, 256)
LATENT_GROUPS = (16, 16, 32, 64, 128, 8, 1, 2, 4, 5, 10, 20, 24, 40, 96)
# DeepSeek's 128 heads, over 1 to 8 GPUs.
POPULAR_LATENT_GROUPS = (128, 128, 64, 32, 16)
_UNABSORBED_HEAD_DIM = 192
# With four significant bits, a scale times an FP8 number is exact in 16 bits. So a kernel may
# take new tokens from its arguments or from the cache, and scale early or late.
CACHE_SCALES = (1.0, 0.5, 2.0, 0.75, 1.5, 3.25, 0.4375, 0.09375, 0.01171875)


def _size(rng: Random, allowed: Collection[int] | None, common: tuple[int, ...], top: int) -> int:
    """A common size, or now and then any allowed size up to `top`."""
    if rng.random() < 0.08 and admits(allowed, size := rng.randint(1, top)):
        return size
    return rng.choice(usual(allowed, common))


def draw_pool(rng: Random, supports: Supports, features: frozenset[Feature]) -> Pool:
    """All but the number of pages and the scratch page, which follow from the history."""
    strided = Feature.STRIDED_CACHE in features
    layouts, storages = list(supports.layouts), list(supports.storages)
    # Page ids get large only where pages are small.
    draws = rng.choice((1, 3, 8)) if Feature.LARGE_POOL in features else 1
    common = POPULAR_PAGE_SIZES if Feature.POPULAR_SIZES in features else PAGE_SIZES
    page_size = min(_size(rng, supports.page_sizes, common, 100) for _ in range(draws))
    span = rng.choice((2, 2, 3, 4, 8)) if Feature.BLOCKS in features else 1
    if supports.max_pool_tokens and page_size * 8 * span > supports.max_pool_tokens:
        page_size, span = min(usual(supports.page_sizes, PAGE_SIZES)), 1
    return Pool(
        page_size=page_size,
        pages=0,
        layout=cast(Layout, rng.choice(layouts) if strided else layouts[0]),
        storage=cast(Storage, rng.choice(storages) if strided else storages[0]),
        pages_per_block=span,
    )


def draw_model(
    rng: Random, supports: Supports, features: frozenset[Feature], profile: Profile
) -> tuple[tuple[Layer, ...], list[Pool]]:
    several = Feature.SEVERAL_POOLS in features
    count = 1
    if several or Feature.UNLIKE_LAYERS in features:
        count = rng.randint(min(1 + several, profile.layers), profile.layers)
    pools = [draw_pool(rng, supports, features)]
    for _ in range(rng.randint(2, 3) - 1 if several else 0):
        pools.append(draw_pool(rng, supports, features) if rng.random() < 0.6 else pools[0])
    pools = pools[:count]

    layers = [draw_layer(rng, supports, features, profile, pools[0])]
    for index in range(1, count):
        pool = index if index < len(pools) else rng.randrange(len(pools))
        other = draw_layer(rng, supports, features, profile, pools[pool])
        layers.append(replace(_sibling(rng, layers[0], other), pool=pool))
    if count > 1 and layers[0].window and rng.random() < 0.4:
        # Most models with windows have full layers too.
        layers[-1] = replace(layers[-1], window=None)
    shares = supports.shared_cache and Feature.SHARED_CACHE in features
    if count < profile.layers and rng.random() < (0.7 if shares else 0.15):
        # Real layers repeat, and only among like caches can the wrong one be taken in silence.
        layers.append(rng.choice(layers))
    rng.shuffle(layers)
    if Feature.CACHELESS_LAYERS in features:
        for place in rng.sample([0, 0, 1, count], rng.randint(1, 2)):
            heads = {name: getattr(layers[0], name) for name in ("q_heads", "head_dim", "scale")}
            layers.insert(place, Layer(id=0, kv_heads=0, **heads))
    sparse = Feature.UNLIKE_LAYERS in features and rng.random() < 0.5
    ids = sorted(rng.sample(range(3 * len(layers)), len(layers))) if sparse else range(len(layers))
    layers = [replace(layer, id=id) for layer, id in zip(layers, ids, strict=True)]
    if shares:
        owner = rng.choice([layer for layer in layers if layer.kv_heads])
        other = draw_layer(rng, supports, features, profile, pools[owner.pool])
        window = rng.choice((owner.window, other.window))
        layers.append(replace(owner, id=layers[-1].id + 1, window=window, shares_cache=owner.id))
    return tuple(layers), pools


def _sibling(rng: Random, first: Layer, other: Layer) -> Layer:
    """Often alike in all but one respect, which is what a plan or cache keyed on shapes misses."""
    respects = [
        ("q_heads", "kv_heads", "sinks", "alibi"),
        ("head_dim", "v_head_dim", "scale", "latent"),
        ("window",),
        ("causal", "softcap"),
    ]
    changed = rng.sample(respects, rng.choice((0, 1, 1, 2, 4)))
    fp8 = ("cache_dtype", "k_scale", "v_scale")
    if first.latent or other.latent:
        # A latent cache ties these together.
        changed += [*respects[:2], fp8] if {*changed} & {*respects[:2]} else []
    elif (first.cache_dtype or other.cache_dtype) and rng.random() < 0.7:
        changed.append(fp8)
    layer = replace(first, **{name: getattr(other, name) for names in changed for name in names})
    return replace(layer, scale=layer.scale * 1.5) if rng.random() < 0.2 else layer


class _Heads(NamedTuple):
    kv_heads: int
    group: int
    sizes: HeadSizes

    def cost(self) -> int:
        return self.kv_heads * self.sizes.head_dim * (4 + self.group)


def _draw_heads(rng: Random, supports: Supports, profile: Profile, popular: bool) -> _Heads:
    common = POPULAR_HEAD_DIMS if popular else HEAD_DIMS
    unequal = unequal_head_sizes(supports)
    if supports.head_dims == () or (unequal and rng.random() < 0.25):
        sizes = rng.choice(unequal)
    else:
        sizes = HeadSizes(_size(rng, supports.head_dims, common, 300))
    if sizes.latent:
        groups = POPULAR_LATENT_GROUPS if popular else LATENT_GROUPS
        return _declared(rng, supports, _Heads(1, _size(rng, supports.groups, groups, 128), sizes))
    group = _size(rng, supports.groups, POPULAR_GROUPS if popular else GROUPS, 40)
    counts = POPULAR_KV_HEADS if popular else KV_HEADS
    kv_heads = rng.choice([count for count in counts if count <= profile.kv_heads])
    if profile.kv_heads >= 8 and rng.random() < 0.04:
        kv_heads = rng.choice((6, 7, 12, 16, 32, 40))
    heads = _Heads(max(1, min(kv_heads, MAX_Q_HEADS // group)), group, sizes)
    return _declared(rng, supports, heads)


def _declared(rng: Random, supports: Supports, heads: _Heads) -> _Heads:
    """The same head counts if the backend takes them, or else others that it does take."""
    kv_heads, group, sizes = heads
    if admits(supports.kv_heads, kv_heads) and admits(supports.q_heads, kv_heads * group):
        return heads
    taken = [
        _Heads(count, group, sizes)
        for count in range(1, 2 if sizes.latent else MAX_HEADS + 1)
        if admits(supports.kv_heads, count)
        for group in range(1, MAX_HEADS // count + 1)
        if admits(supports.groups, group) and admits(supports.q_heads, count * group)
    ]
    assume(taken)
    return taken[spread(rng, 1, len(taken)) - 1]


def draw_layer(
    rng: Random, supports: Supports, features: frozenset[Feature], profile: Profile, pool: Pool
) -> Layer:
    def enabled(feature: Feature, supported: bool) -> bool:
        return supported and feature in features and rng.random() < 0.75

    draws = profile.thrift + 3 * (Feature.LARGE_POOL in features) if rng.random() < 0.8 else 1
    popular = Feature.POPULAR_SIZES in features
    candidates = [_draw_heads(rng, supports, profile, popular) for _ in range(draws)]
    kv_heads, group, sizes = min(candidates, key=_Heads.cost)
    if rng.random() < 0.3 and (kv_heads == 1 or not candidates[0].sizes.latent):
        # Tile sizes depend on the head size, so large heads must meet long rows too.
        sizes = candidates[0].sizes
    head_dim = sizes.head_dim

    scale, window, softcap, sinks = head_dim**-0.5, None, None, None
    if sizes.latent and rng.random() < 0.7:
        scale = _UNABSORBED_HEAD_DIM**-0.5
    if enabled(Feature.ODD_SCALES, True):
        scale = rng.choice((1.0, 1 / head_dim, 0.5 * scale, 1.25 * scale, 0.0625, 0.3))
    if enabled(Feature.WINDOWS, supports.window):
        low, high = profile.kv_len
        window = near_edge(rng, max(1, low // 16), min(high, 9000), [pool.page_size])
    if enabled(Feature.SOFTCAP, supports.softcap):
        softcap = rng.choice((1.0, 5.0, 30.0, 50.0))
    if enabled(Feature.SINKS, supports.sinks):
        sinks = tuple(rng.randint(-8, 40) / 4 for _ in range(kv_heads * group))
    alibi = None
    if not sinks and enabled(Feature.ALIBI, supports.alibi):
        alibi = _slopes(kv_heads * group)
        alibi = alibi if rng.random() < 0.75 else tuple(rng.sample(alibi, len(alibi)))
    layer = Layer(
        id=0,
        q_heads=kv_heads * group,
        kv_heads=kv_heads,
        **sizes._asdict(),
        scale=scale,
        window=window,
        causal=not enabled(Feature.NON_CAUSAL, supports.non_causal),
        softcap=softcap,
        sinks=sinks,
        alibi=alibi,
    )
    return (
        _with_fp8(rng, supports, layer)
        if supports.cache_dtypes and Feature.FP8 in features
        else layer
    )


def _slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's own: a geometric series, with every other term of a finer one for the extra heads."""
    base = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return tuple(2 ** (-4 * step / base) for step in steps)


def _with_fp8(rng: Random, supports: Supports, layer: Layer) -> Layer:
    """A checkpoint has its scales even where the engine keeps the cache in 16 bits."""
    dtype = rng.choice(list(supports.cache_dtypes)) if rng.random() < 0.85 else None
    k_scale = rng.choice(CACHE_SCALES)
    v_scale = k_scale if layer.latent else rng.choice(CACHE_SCALES)
    return replace(layer, cache_dtype=cast(CacheDType, dtype), k_scale=k_scale, v_scale=v_scale)
