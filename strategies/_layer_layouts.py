"""The attention layers of a model: their heads, their options and the pools that they use."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import cycle, islice
from random import Random
from typing import Any, cast

from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import (
    BY_FIELD,
    LAYER_OPTIONS,
    LENGTHS,
    OPTIONS,
    PER_HEAD,
    Feature,
    conflicts_of,
    features_of,
)
from pagefuzz.scenario._formats import FORMATS, misfit
from pagefuzz.scenario._simple import HeadSizes, preferred, unequal_head_sizes
from pagefuzz.scenario._supports import admits, dtypes_with, head_counts, layer_refusal
from pagefuzz.scenario._types import WHOLE_HEAD_FORMATS, CacheDType
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._numbers import likely_size, near_edge, spread, usual, valid_sizes
from pagefuzz.strategies._sizes import MEDIUM, SMALL
from pagefuzz.strategies._space import Habit, Space, checked, draw_space

_HEAD_DIMS = (
    *(64, 128, 64, 128, 128, 16, 32, 32, 8),
    *(24, 40, 48, 72, 80, 96, 112, 160, 192, 256, 320, 512),
)
_LARGE_HEAD_DIMS = (128, 128, 128, 128, 128, 192, 256, 256, 512)
_LARGEST_HEAD_DIM = 512
_GROUPS = (1, 2, 4, 8, 1, 2, 4, 1, 2, 3, 5, 6, 7, 12, 16, 32)
_KV_HEADS = (1, 2, 1, 2, 1, 2, 3, 4, 4, 5, 8) * 4 + (6, 7, 12, 16, 32, 40)
_MOST_HEADS = 128
_LATENT_GROUPS = (16, 16, 32, 64, 128, 8, 1, 2, 4, 5, 10, 20, 24, 40, 96)
# Kernels keep their fast paths for these, and drawn one by one they would seldom meet.
_POPULAR_HEAD_DIMS = (128, 128, 128, 64, 256)
_POPULAR_GROUPS = (1, 4, 4, 8)
_POPULAR_KV_HEADS = (1, 2, 4, 8, 8)
# DeepSeek's 128 heads, over 1 to 8 GPUs.
_POPULAR_LATENT_GROUPS = (128, 128, 64, 32, 16)
# Query heads of served models, and the KV heads that they may be grouped over.
_MANY_HEADS = (32, 32, 36, 40, 48, 56, 64, 64, 72, 96, 128, 128)
_SERVED_KV_HEADS = (8, 8, 8, 8, 4, 4, 2, 1, 16, 32, 40, 64, 128)
# The largest head size of each try at a layer that the scenario can afford.
_NARROWINGS = (1024, 1024, 256, 128, 64, 32, 16, 8)
_UNABSORBED_MLA_SCALE = 192**-0.5
_SIBLING_SCALE_FACTOR = 1.5
# With four significant bits, a scale times an FP8 number is exact in 16 bits. So a kernel may
# take new tokens from its arguments or from the cache, and scale early or late.
# With the last, as with a calibrated scale, the largest keys and values are past e4m3's range.
CACHE_SCALES = (1.0, 0.5, 2.0, 0.75, 1.5, 3.25, 0.4375, 0.09375, 3 / 256, 3 / 1024)
_HEAD_SCALES = BY_FIELD["head_scales"].examples[0]
_WIDEST_ID_GAP = 18
_LONGEST_WINDOW = 9000
_SERVED_TOPK = (512, 1024, 2048, 2048, 4096)
_MOST_KINDS, _DEEPEST = 4, 128
_LAYOUTS = (SMALL, SMALL, SMALL, dataclasses.replace(MEDIUM, classes=(("layers",), ("heads",))))


# An option that is not a length and is not named here takes its examples in the table of features.
_VALUES: dict[str, Sequence[Any]] = {
    "softcap": (1.0, 5.0, 30.0, 50.0),
    "window_right": (1, 0, 0, 0, 1, 2, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 63, 64, 127, 128, 255),
}


def layer_layouts(
    supports: Supports | None = None, *, max_layers: int | None = None
) -> SearchStrategy[tuple[Layer, ...]]:
    """Models within `supports`, of up to `max_layers` layers. At least one layer has a cache."""
    supports, budget = checked(supports, max_layers=max_layers)
    page_size = preferred(supports.page_sizes, 16)

    def draw(choose: Choices) -> tuple[Layer, ...]:
        space = draw_space(choose, supports, budget, _LAYOUTS)
        page_sizes = [page_size] * (1 + (Habit.SEVERAL_POOLS in space.swarm))
        return with_dense_pools(draw_layers(choose, space, page_sizes, max_layers))[0]

    return drawn(draw)


def with_dense_pools(layers: Sequence[Layer]) -> tuple[tuple[Layer, ...], list[int]]:
    """Renumbers the pools to leave out those that no layer uses, and lists the rest."""
    used = sorted({layer.pool for layer in layers if layer.kv_heads})
    return tuple(replace(e, pool=used.index(e.pool) if e.kv_heads else 0) for e in layers), used


def draw_layers(
    choose: Choices, space: Space, page_sizes: Sequence[int], most: int | None = None
) -> list[Layer]:
    """There is one page size for each pool that a layer may use."""
    model = _likely_model(choose.rng, space, page_sizes)
    cacheless = set[int]()

    def draw(choose: Choices, earlier: list[Layer]) -> Layer:
        likely, first_id = model[len(earlier) % len(model)], earlier[-1].id + 1 if earlier else 0
        id = first_id + choose.integer(0, _WIDEST_ID_GAP, likely.id - first_id)
        if choose.flag(not likely.kv_heads):
            cacheless.add(id)
        pool = choose.integer(0, len(page_sizes) - 1, likely.pool)
        layer = replace(_draw_shape(choose, space.supports, likely), id=id, pool=pool)
        if space.supports.shared_cache:
            owners = {e.id: e for e in earlier if e.shares_cache is None and e.id not in cacheless}
            if (owner := choose.pick([None, *owners], likely.shares_cache)) is not None:
                off = {option.field: option.off for option in LAYER_OPTIONS}
                layer = replace(owners[owner], id=id, shares_cache=owner, **off)
        for option in _declared_options(space.supports):
            layer = _draw_option(choose, space.supports, option, layer, likely)
        return layer

    layers = choose.several(draw, 1, most or max(_MOST_KINDS, len(model)), len(model))
    if len(cacheless) == len(layers):
        cacheless.remove(layers[0].id)
    return [_without_cache(layer) if layer.id in cacheless else layer for layer in layers]


def _without_cache(like: Layer) -> Layer:
    return Layer(
        id=like.id, q_heads=like.q_heads, kv_heads=0, head_dim=like.head_dim, scale=like.scale
    )


def _draw_shape(choose: Choices, supports: Supports, likely: Layer) -> Layer:
    likely_sizes = HeadSizes(likely.head_dim, likely.v_head_dim, likely.latent)
    unequal = choose.pick(_head_kinds(supports), likely_sizes)
    head_dim = choose.pick(
        valid_sizes(supports.head_dims, _LARGEST_HEAD_DIM) or [0], likely.head_dim
    )
    sizes, counts = unequal or HeadSizes(head_dim), _head_counts(supports)
    kv_heads = choose.pick([1] if sizes.latent else list(counts), likely.kv_heads)
    group = choose.pick(counts[kv_heads], likely.q_heads // max(1, likely.kv_heads))
    scales = (sizes.head_dim**-0.5, *_odd_scales(sizes.head_dim), _UNABSORBED_MLA_SCALE)
    scale = choose.pick([*scales, *(each * _SIBLING_SCALE_FACTOR for each in scales)], likely.scale)
    layer = Layer(id=0, q_heads=kv_heads * group, kv_heads=kv_heads, scale=scale, **sizes._asdict())
    if supports.cache_dtypes:
        dtype = choose.pick([None, *_cache_dtypes(supports, layer)], likely.cache_dtype)
        k_scale, v_scale = (choose.pick(CACHE_SCALES, e) for e in (likely.k_scale, likely.v_scale))
        layer = _with_fp8(layer, dtype, k_scale, v_scale)
        if supports.head_scales:
            pairs = tuple(islice(cycle(likely.head_scales or _HEAD_SCALES), kv_heads))
            if choose.flag(likely.head_scales, allowed=dtype and not layer.latent):
                layer = replace(layer, head_scales=pairs)
    if supports.token_scales:
        kinds = [] if layer.cache_dtype else _formats(supports, layer)
        layer = replace(layer, token_scales=choose.pick([None, *kinds], likely.token_scales))
    return layer


def _draw_option(
    choose: Choices, supports: Supports, option: Feature, to: Layer, likely: Layer
) -> Layer:
    is_on = choose.flag(option.is_on(likely), allowed=_may_add(supports, option, to))
    value = getattr(likely, option.field)
    if option.per_head:
        value = tuple(islice(cycle(value or option.examples), to.q_heads))
    elif option.field in LENGTHS:
        value = choose.integer(1, _LONGEST_WINDOW, value or 1)
    elif option.field == "topk":
        value = choose.integer(1, max(_SERVED_TOPK), value or 1)
    else:
        value = choose.pick(_values(supports, option), value)
    return replace(to, **option.setting(value)) if is_on else to


def _values(supports: Supports, option: Feature) -> Sequence[Any]:
    declared = getattr(supports, option.switch)
    return list(declared) if option.kinds else _VALUES.get(option.field, option.examples)


def _declared_options(supports: Supports) -> Iterator[Feature]:
    return (option for option in LAYER_OPTIONS if getattr(supports, option.switch))


def _may_add(supports: Supports, option: Feature, layer: Layer) -> bool:
    if supports.limits_with:
        value = _values(supports, option)[0] if option.kinds else option.example(layer.q_heads)
        added = [replace(layer, **option.setting(value))]
        if layer_refusal(supports, added) or not dtypes_with(supports, added):
            return False
    conflicts = conflicts_of(option.field)
    return not conflicts or conflicts.isdisjoint(each.field for each in features_of(layer))


def _odd_scales(head_dim: int) -> tuple[float, ...]:
    return (1.0, 1 / head_dim, 0.5 * head_dim**-0.5, 1.25 * head_dim**-0.5, 0.0625, 0.3)


def _with_fp8(layer: Layer, dtype: object, k_scale: float, v_scale: float) -> Layer:
    v_scale = k_scale if layer.latent else v_scale
    return replace(layer, cache_dtype=cast(CacheDType, dtype), k_scale=k_scale, v_scale=v_scale)


def _with_head_scales(rng: Random, layer: Layer) -> Layer:
    """The first head has the layer's own, which a shrinker falls back on."""
    others = (
        (rng.choice(CACHE_SCALES), rng.choice(CACHE_SCALES)) for _ in range(1, layer.kv_heads)
    )
    return replace(layer, head_scales=((layer.k_scale, layer.v_scale), *others))


def _cache_dtypes(supports: Supports, layer: Layer) -> list[object]:
    is_taken = supports.cache_dtypes and _may_add(supports, BY_FIELD["cache_dtype"], layer)
    return list(supports.cache_dtypes) if is_taken else []


def _formats(supports: Supports, layer: Layer) -> list[Any]:
    return [kind for kind in supports.token_scales if not misfit(str(kind), layer)]


def _head_kinds(supports: Supports) -> list[HeadSizes | None]:
    """None stands for any one size of Q, K and V."""
    takes_latent = 1 in _head_counts(supports)
    unequal = [sizes for sizes in unequal_head_sizes(supports) if takes_latent or not sizes.latent]
    return [*[None] * (supports.head_dims != ()), *unequal]


def _head_counts(supports: Supports) -> dict[int, list[int]]:
    """The valid groups for each valid number of KV heads."""
    declared: Any = (supports.q_heads, supports.kv_heads, supports.groups)
    return _groups_by_kv_heads(*declared)


@lru_cache
def _groups_by_kv_heads(q_heads: Any, kv_heads: Any, groups: Any) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for count, group in head_counts(Supports(q_heads=q_heads, kv_heads=kv_heads, groups=groups)):
        found.setdefault(count, []).append(group)
    return found


def _likely_model(rng: Random, space: Space, page_sizes: Sequence[int]) -> list[Layer]:
    pools, depth = len(page_sizes), space.sizing.outline.layers
    most = max(n for n in range(1, _MOST_KINDS + 1) if n <= depth or space.sizing.affords(n))
    is_unlike = Habit.UNLIKE_LAYERS in space.swarm or (depth > 1 and rng.random() < 0.6)
    fewest = max(pools, 2 if depth > 1 else 1)
    count = rng.randint(min(fewest, most), most) if is_unlike or pools > 1 else 1
    layers = [likely_layer(rng, space, page_sizes[0], count)]
    for index in range(1, count):
        pool = index if index < pools else rng.randrange(pools)
        other = likely_layer(rng, space, page_sizes[pool], count)
        layers.append(replace(_sibling(rng, layers[0], other), pool=pool))
    if count > 1 and rng.random() < (0.8 if depth > 1 else 0.4):
        # Most models with local layers have full layers too.
        local = [field for field in LENGTHS if getattr(layers[0], field)]
        layers[-1] = replace(layers[-1], **dict.fromkeys(local))
    shares = space.supports.shared_cache and "shares_cache" in space.swarm
    if count < most and rng.random() < (0.7 if shares else 0.15):
        # Real layers repeat, and only a cache of the same shape can be mistaken with no error.
        layers.append(rng.choice(layers))
    rng.shuffle(layers)
    if Habit.CACHELESS_LAYERS in space.swarm:
        for place in rng.sample([0, 0, 1, count], rng.randint(1, 2)):
            layers.insert(place, _without_cache(layers[0]))
    if depth > 1:
        layers = _repeated(rng, layers, depth)
    sparse = Habit.UNLIKE_LAYERS in space.swarm and rng.random() < 0.5
    ids = sorted(rng.sample(range(3 * len(layers)), len(layers))) if sparse else range(len(layers))
    layers = [replace(layer, id=id) for layer, id in zip(layers, ids, strict=True)]
    if shares:
        owner = rng.choice([layer for layer in layers if layer.kv_heads])
        like = rng.choice((owner, likely_layer(rng, space, page_sizes[owner.pool])))
        lengths = {field: getattr(like, field) for field in LENGTHS}
        for _ in range(1 + depth // 8):
            layers.append(replace(owner, id=layers[-1].id + 1, shares_cache=owner.id, **lengths))
    return layers[:_DEEPEST]


def _repeated(rng: Random, kinds: list[Layer], depth: int) -> list[Layer]:
    """A period of the kinds, over and over, as in five local layers to one full."""
    repeats = min(rng.choice((1, 1, 2, 3, 5)), max(1, depth - len(kinds) + 1))
    period = kinds[:1] * repeats + kinds[1:]
    layers = list(islice(cycle(period), max(depth, len(period))))
    if rng.random() < 0.3:
        layers[-1] = rng.choice(kinds)
    for index, layer in enumerate(layers):
        # What is learnt differs from layer to layer.
        if layer.sinks:
            layer = replace(layer, sinks=_learnt_sinks(rng, layer.q_heads))
        if layer.cache_dtype:
            layer = _with_fp8(layer, layer.cache_dtype, *rng.choices(CACHE_SCALES, k=2))
        layers[index] = _with_head_scales(rng, layer) if layer.head_scales else layer
    return layers


def _sibling(rng: Random, first: Layer, other: Layer) -> Layer:
    """Often alike in all but one respect, which is what a plan or cache keyed on shapes misses."""
    respects = [
        ("q_heads", "kv_heads", *PER_HEAD),
        ("head_dim", "v_head_dim", "scale", "latent"),
        (*LENGTHS, "topk", "cp_size", "rotary"),
        tuple(each.field for each in OPTIONS if each.field not in PER_HEAD + LENGTHS),
    ]
    changed = rng.sample(respects, rng.choice((0, 1, 1, 2, 4)))
    fp8 = ("cache_dtype", "k_scale", "v_scale", "head_scales", "token_scales")
    is_quantized = any(each.cache_dtype or each.token_scales for each in (first, other))
    if first.latent or other.latent:
        # A latent cache ties these together.
        changed += [*respects[:2], fp8] if {*changed} & {*respects[:2]} else []
    elif is_quantized and rng.random() < 0.7:
        changed.append(fp8)
    layer = replace(first, **{name: getattr(other, name) for names in changed for name in names})
    return (
        replace(layer, scale=layer.scale * _SIBLING_SCALE_FACTOR) if rng.random() < 0.2 else layer
    )


def _likely_heads(
    rng: Random, space: Space, top: int, unequal: Sequence[HeadSizes]
) -> tuple[int, int, HeadSizes]:
    """KV heads, their group and their sizes. A low `top` cuts those that are not to be large."""
    supports, large, outline = space.supports, space.sizing.large, space.sizing.outline
    popular = Habit.POPULAR_SIZES in space.swarm

    def up_to(most: int, allowed: Collection[int] | None, common: Sequence[int]) -> int:
        if (size := likely_size(rng, allowed, common, max(common))) <= most:
            return size
        sizes = usual(allowed, common)
        return rng.choice([each for each in sizes if each <= most] or [min(sizes)])

    is_large = "head_dim" in large
    if supports.head_dims == () or (unequal and (is_large or top > 64 or not large)):
        sizes = rng.choice(unequal)
    elif is_large:
        sizes = HeadSizes(up_to(max(256, top), supports.head_dims, _LARGE_HEAD_DIMS))
    else:
        common = _POPULAR_HEAD_DIMS if popular and top > 32 else _HEAD_DIMS
        sizes = HeadSizes(up_to(top, supports.head_dims, common))
    if "heads" in large:
        heads = rng.choice([n for n in _MANY_HEADS if n <= max(32, outline.heads)][-3:])
        # Split heuristics count KV heads, so small heads often keep a served model's eight.
        most = max(outline.kv_heads, top // 8, rng.choice((1, 8, 8)))
        counts = [n for n in _SERVED_KV_HEADS if n <= most and not heads % n]
        counts = [n for n in counts if admits(supports.groups, heads // n)] or [8]
        kv_heads = 1 if sizes.latent else rng.choice((max(counts), rng.choice(counts)))
        group = heads // kv_heads
    elif sizes.latent:
        groups = _POPULAR_LATENT_GROUPS if popular else _LATENT_GROUPS
        kv_heads, group = 1, up_to(top // 2, supports.groups, groups)
    else:
        group = up_to(top // 4, supports.groups, _POPULAR_GROUPS if popular else _GROUPS)
        kv_heads = up_to(top // 8, None, _POPULAR_KV_HEADS if popular else _KV_HEADS)
        if "kv_heads" in large:
            kv_heads = space.sizing.wishes["kv_heads"]
        kv_heads = max(1, min(kv_heads, _MOST_HEADS // group))
        group = max(group, outline.heads // kv_heads)
    valid = _head_counts(supports)
    if group not in valid.get(kv_heads, ()):
        kv_heads = 1 if sizes.latent else list(valid)[spread(rng, 1, len(valid)) - 1]
        group = valid[kv_heads][spread(rng, 1, len(valid[kv_heads])) - 1]
    return kv_heads, group, sizes


def likely_layer(rng: Random, space: Space, page_size: int, layers: int = 1) -> Layer:
    """For a model of so many `layers`."""

    def is_on(what: Habit | str) -> bool:
        if what == "topk" and space.supports.indexer:
            return True
        return what in space.swarm and rng.random() < 0.75

    # Such sizes take kernels of their own, so a small scenario makes room for them.
    unequal = [sizes for sizes in _head_kinds(space.supports) if sizes]
    if is_on("latent") and (latent := [sizes for sizes in unequal if sizes.latent]):
        unequal = latent
    elif space.supports.head_dims != () and rng.random() > 0.2:
        unequal = []
    # Now and then the batch gives way instead, or the widest layers would wait for large scenarios.
    chance = 0.5 if Habit.POPULAR_SIZES in space.swarm else 0.3
    is_uncut = not space.sizing.large and layers == 1 and rng.random() < chance
    for top in _NARROWINGS:
        kv_heads, group, sizes = _likely_heads(rng, space, top, unequal)
        if is_uncut or space.sizing.affords(layers, kv_heads * group, kv_heads, sizes.head_dim):
            break
    scale = _UNABSORBED_MLA_SCALE if sizes.latent and rng.random() < 0.7 else sizes.head_dim**-0.5
    if is_on(Habit.ODD_SCALES):
        scale = rng.choice(_odd_scales(sizes.head_dim))
    layer = Layer(id=0, q_heads=kv_heads * group, kv_heads=kv_heads, scale=scale, **sizes._asdict())
    formats = _formats(space.supports, layer)
    # An adapter that takes only the other formats is there for their kernels.
    has_own_kernel = {*formats}.isdisjoint(WHOLE_HEAD_FORMATS)
    if formats and (is_on("token_scales") or (has_own_kernel and rng.random() < 0.6)):
        # Few head sizes admit the largest blocks.
        weights = [FORMATS[kind].block or 32 for kind in formats]
        layer = replace(layer, token_scales=rng.choices(formats, weights)[0])
    elif "cache_dtype" in space.swarm and (fp8 := _cache_dtypes(space.supports, layer)):
        # A checkpoint has its scales even where the engine keeps the cache in 16 bits.
        dtype = rng.choice(fp8) if rng.random() < 0.85 else None
        layer = _with_fp8(layer, dtype, rng.choice(CACHE_SCALES), rng.choice(CACHE_SCALES))
        if space.supports.head_scales and dtype and not layer.latent and rng.random() < 0.6:
            layer = _with_head_scales(rng, layer)
    for option in _declared_options(space.supports):
        if is_on(option.field) and _may_add(space.supports, option, layer):
            layer = replace(
                layer, **option.setting(_likely_value(rng, space, option, layer, page_size))
            )
    return layer


def _likely_value(rng: Random, space: Space, option: Feature, layer: Layer, page_size: int) -> Any:
    heads = layer.q_heads
    if option.field in (*LENGTHS, "topk"):
        # Mostly shorter than the longest row, so that it hides something.
        wishes, outline = space.sizing.wishes, space.sizing.outline
        context = outline.context if "context" in space.sizing.large else wishes["context"]
        longest = min(max(context, outline.usual_context) + outline.steps, _LONGEST_WINDOW)
        if option.field in LENGTHS:
            return near_edge(rng, max(1, longest // 256), longest, [page_size])
        # A served list is often longer than the context, and then full of -1.
        topk = rng.choice(_SERVED_TOPK) if rng.random() < 0.3 else near_edge(rng, 1, 2 * longest)
        return min(topk, max(_SERVED_TOPK))
    if option.field == "window_right" and layer.window and rng.random() < 0.4:
        # As wide as its left side, which is usual, or wider.
        return rng.choice((layer.window - 1, layer.window, 2 * layer.window))
    if option.field == "sinks":
        return _learnt_sinks(rng, heads)
    if option.per_head:
        values = list(option.usual(heads))
        if rng.random() < 0.25:
            rng.shuffle(values)
        return tuple(values)
    return rng.choice(_values(space.supports, option))


def _learnt_sinks(rng: Random, heads: int) -> tuple[float, ...]:
    return tuple(rng.randint(-8, 40) / 4 for _ in range(heads))
