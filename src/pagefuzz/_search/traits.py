"""Coarse descriptions of a scenario's calls. Like calls take like paths through a kernel."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, combinations
from operator import attrgetter

from pagefuzz._data.comb import keys_counted
from pagefuzz.scenario import Layer, Scenario, Step
from pagefuzz.scenario._facts import (
    KNOB_PREFIX,
    Fact,
    Facts,
    joint_facts,
    layer_facts,
    scenario_facts,
    step_facts,
)
from pagefuzz.scenario._features import OPTIONS, features_of
from pagefuzz.scenario._geometry import (
    cached_layers,
    live_rows,
    pool_window,
    query_tokens,
)
from pagefuzz.scenario._types import EVEN_QUERIES, EVICTED
from pagefuzz.strategies._space import LENGTH_OPTIONS, lengths_of

Trait = tuple[str, Hashable]

# Kernels are specialised on these, so what divides them matters as well as their size.
_SHAPES = {"kv_heads", "group", "head_dim", "page_size", "pages_per_block"}
# These repeat another fact, or tell calls apart without meaning anything to a kernel.
_IGNORED = {
    *("step", "steps", "layer", "layers", "scale", "qk_shift", "q_heads", "v_head_dim"),
    *("live_rows", "pool_pages", "spare_context", "min_q_len", "fp8", "max_row_pages"),
    *("planned_again", "queries_without_context"),
}
_ONLY_WHETHER = {
    *("padding_rows", "rows_without_context", "rows_without_queries", "padding_tokens"),
    *("cacheless_layers", "evicted_pages", "softcap"),
}
_REPEATABLE = ("q_len", "kv_len", "pages")
_CACHE_SHAPE = ("pool", "kv_heads", "head_dim", "value_dim", "cache_dtype")
_SMALLEST_TILE = 16
_ROWS_LOOKED_AT = 16
_LARGE = 512
_KV_LEN = attrgetter("kv_len")


def traits_by_call(scenario: Scenario) -> Iterator[list[int]]:
    """Each trait is given as a hash, which is the same in every process."""
    common = _hashes(scenario_facts(scenario), _of_model(scenario))
    of_layers = [
        (layer, _hashes(layer_facts(scenario, layer), _of_layer(scenario, layer)))
        for layer in cached_layers(scenario)
    ]
    for index, step in enumerate(scenario.steps):
        history = _of_history(scenario.steps[: index + 1])
        of_step = _hashes(step_facts(step), chain(history, _of_lengths(step)))
        for layer, of_layer in of_layers:
            own = _hashes(joint_facts(step, layer), _of_rows(scenario, step, layer))
            yield common + of_layer + of_step + own


def sizes_reached(scenario: Scenario) -> list[int]:
    """A fault that starts at some size shows at larger ones too, so each stands for those below."""
    largest = defaultdict[str, int](int)
    for step in scenario.steps:
        for name, size in _sizes(scenario, step):
            largest[name] = max(largest[name], size)
    return [
        hash_of((name, level))
        for name, size in largest.items()
        for level in range(_doublings(_LARGE), _doublings(size) + 1)
    ]


@lru_cache(maxsize=2**14)
def hash_of(trait: Trait) -> int:
    return zlib.crc32(repr(trait).encode())


def _hashes(facts: Facts, traits: Iterable[Trait]) -> list[int]:
    coarse = [_fact_hash(name, fact) for name, fact in facts.items() if name not in _IGNORED]
    return [*coarse, *map(hash_of, traits)]


@lru_cache(maxsize=2**14, typed=True)
def _fact_hash(name: str, fact: Fact) -> int:
    return hash_of((name, _coarse(name, fact)))


def _sizes(scenario: Scenario, step: Step) -> Iterator[tuple[str, int]]:
    live = live_rows(step)
    longest = max(live, key=_KV_LEN)
    yield "rows", len(live)
    yield "queries", max(row.q_len for row in live)
    yield "tokens", query_tokens(live)
    for layer in cached_layers(scenario):
        seen = min([longest.kv_len, *lengths_of(layer)])
        yield "keys", seen
        yield "query_width", layer.q_heads * layer.head_dim
        if scenario.data.queries in EVEN_QUERIES:
            yield f"sum_in_{scenario.dtype}", int(scenario.data.value_scale * seen**0.5)
        yield "pages", seen // scenario.pools[layer.pool].page_size
        yield "page_id", max(longest.pages[layer.pool])
        if scenario.data.queries == "comb":
            by_one_head = longest.q_len * keys_counted(layer, scenario.dtype)
            yield "keys_counted", seen * (seen <= by_one_head * layer.group)
            yield "keys_counted_by_each_head", seen * (seen <= by_one_head)


def _doublings(size: int) -> int:
    """Changes just past each power of two, where an index outgrows its bits."""
    return (size - 1).bit_length() if size > 0 else -1


def _coarse(name: str, fact: Fact) -> Hashable:
    if name in _ONLY_WHETHER:
        return bool(fact)
    if isinstance(fact, bool) or not isinstance(fact, int) or name.startswith(KNOB_PREFIX):
        return fact
    if name in _SHAPES:
        return fact if fact <= 8 or (fact <= 256 and not fact % 8) else (_doublings(fact), fact % 2)
    return _doublings(fact) // (1 if name in ("rows", "max_q_len", "max_kv_len") else 2)


def _edge(length: int) -> Hashable:
    """Which side of a tile's end it is on, and the largest such tile."""
    for offset in (-1, 0, 1):
        end = length - offset
        if end and not end % _SMALLEST_TILE:
            return offset, end & -end
    return None


def _of_model(scenario: Scenario) -> Iterator[Trait]:
    layers = scenario.layers
    yield "data", (scenario.data.queries, scenario.data.values)
    yield "first_layers", tuple(each.kv_heads > 0 and (each.pool,) for each in layers[:2])
    yield "sparse_ids", layers[-1].id >= len(layers)


def _of_layer(scenario: Scenario, layer: Layer) -> Iterator[Trait]:
    yield "unlike_value_size", layer.value_dim != layer.head_dim
    yield "grouping", (_coarse("group", layer.group), layer.kv_heads > 1)
    pool = scenario.pools[layer.pool]
    axes = {"pages": pool.pages, "slots": pool.page_size, "heads": layer.kv_heads}
    yield from _equal_axes(pool.layout, **axes, channels=layer.head_dim)
    yield from _among_layers(scenario, layer)
    yield from _extreme_logits(scenario, layer)


def _among_layers(scenario: Scenario, layer: Layer) -> Iterator[Trait]:
    """What it has in common with the layers that it could be taken for."""
    shape = attrgetter(*_CACHE_SHAPE)
    twins = [e for e in cached_layers(scenario) if e is not layer and shape(e) == shape(layer)]
    last = next((each for each in reversed(twins) if each.id < layer.id), None)
    source = layer.shares_cache is not None and (
        last is not None and last.id == layer.shares_cache,
    )
    yield "like_caches", (min(2, len(twins)), source, layer.id < len(scenario.layers))
    if last:
        names = ("scale", "q_heads", *(option.field for option in OPTIONS if not option.per_head))
        yield "unlike_last", tuple(getattr(last, name) == getattr(layer, name) for name in names)


def _extreme_logits(scenario: Scenario, layer: Layer) -> Iterator[Trait]:
    """A feature with numbers of its own, other than a length, does arithmetic on the logits."""
    shift = scenario.data.logit_shift
    if shift or scenario.data.gain > 1:
        for feature in features_of(layer):
            if (feature.limits or feature.kinds) and feature.field not in LENGTH_OPTIONS:
                yield "extreme_logits", (feature.field, shift > 0, shift < 0)


def _of_lengths(step: Step) -> Iterator[Trait]:
    live = live_rows(step)
    yield "kv_edge", _edge(max(row.kv_len for row in live))
    yield "q_edge", _edge(max(row.q_len for row in live))
    yield "mixed", len({row.q_len > 1 for row in live})


def _of_rows(scenario: Scenario, step: Step, layer: Layer) -> Iterator[Trait]:
    live, page_size = live_rows(step), scenario.pools[layer.pool].page_size
    longest, tables = max(live, key=_KV_LEN), [row.pages[layer.pool] for row in live]
    yield "last_page", {0: "full", 1: "one token"}.get(longest.kv_len % page_size)
    yield "table_width", _doublings(max(map(len, tables)))
    yield "page_id", _doublings(max(map(max, tables)) + 1)
    for field in LENGTH_OPTIONS:
        length = getattr(layer, field)
        yield f"{field}_hides", length and min(3, _doublings(longest.kv_len // length + 1))
    tokens = query_tokens(step.rows)
    yield from _equal_axes("q", tokens=tokens, heads=layer.q_heads, channels=layer.head_dim)
    users = Counter(chain.from_iterable(tables[:_ROWS_LOOKED_AT] if len(tables) > 1 else ()))
    del users[EVICTED]
    levels = min(3, len(set(users.values()) - {1}))
    yield "levels_of_sharing", levels
    if layer.window and longest.kv_len > layer.window:
        yield "behind_window", (levels > 0, pool_window(scenario.layers, layer.pool) is None)


def _equal_axes(tensor: str, **lengths: int) -> Iterator[Trait]:
    """Code that tells one axis from another by its length fails only where two are alike."""
    for one, other in combinations(lengths, 2):
        if lengths[one] == lengths[other] > 1:
            yield "equal_axes", (tensor, one, other)


def _of_history(steps: tuple[Step, ...]) -> Iterator[Trait]:
    """How the last step differs from the one before it that used the same buffers."""
    *earlier, step = steps
    before = next((each for each in reversed(earlier) if each.bucket == step.bucket), None)
    if before is None:
        return
    old, new = live_rows(before), live_rows(step)
    is_graph, is_decode = bool(step.bucket), all(row.q_len == 1 for row in new)
    changes = (_sign(size(new) - size(old)) for size in (len, query_tokens))
    yield "batch_changes", (is_graph, is_decode, *changes)
    falls = [a.kv_len for a, b in zip(old, new, strict=False) if 2 * b.kv_len <= a.kv_len]
    yield "length_falls_from", (is_graph, is_decode, _doublings(max(falls, default=0)) // 2)
    same = [[getattr(r, n) for r in old] == [getattr(r, n) for r in new] for n in _REPEATABLE]
    masks = [(a.mask, b.mask) for a, b in zip(old, new, strict=False) if a.mask and b.mask]
    if any(was != now for was, now in masks):
        yield "masks_change", (is_graph, *same)
    between = None if earlier[-1] is before else bool(earlier[-1].bucket)
    yield "repeats", (is_graph, between, any(row.mask for row in new), *same)


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
