"""Coarse descriptions of a scenario's calls. Like calls take like paths through a kernel."""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, combinations
from operator import attrgetter

from pagefuzz._data.comb import keys_counted
from pagefuzz._search.coverage import largest_sizes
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
from pagefuzz.scenario._features import FEATURES, LENGTHS, options_of
from pagefuzz.scenario._geometry import cached_layers, common_pages, live_rows, query_tokens
from pagefuzz.strategies._space import lengths_of

Trait = tuple[str, Hashable]

# Kernels are specialised on these, so what divides them matters as well as their size.
_SHAPES = {"kv_heads", "group", "head_dim", "page_size", "pages_per_block"}
# These repeat another fact, or tell calls apart without meaning anything to a kernel.
_IGNORED = {
    *("steps", "layer", "layers", "scale", "qk_shift", "q_heads", "v_head_dim", "opt_in", "flaw"),
    *("live_rows", "pool_pages", "pool_extent", "spare_context", "min_q_len", "fp8"),
    *("queries_without_context", "kv_width", "off_grid", "head_scales", "cache_format"),
}
_ONLY_WHETHER = {
    *("padding_rows", "rows_without_context", "rows_without_queries", "padding_tokens"),
    *("cacheless_layers", "evicted_pages", "softcap"),
}
# So that a long history takes no longer to describe than a short one.
_MOST_CALLS = 4
_SMALLEST_TILE = 16
# Where each size starts to count as large.
_LARGE = {
    **{"rows": 16, "heads": 16, "layers": 8, "steps": 16, "buckets": 4, "queries": 128},
    **{"rows_of_kv_heads": 64, "requests": 64, "stay": 64, "replays": 64, "common_prefix": 64},
}
_LARGE_BY_DEFAULT = 512
_KV_LEN = attrgetter("kv_len")


def traits_by_call(scenario: Scenario) -> Iterator[list[int]]:
    """Of a few calls, spread over the steps and the layers. Each trait is given as a hash."""
    layers, steps = cached_layers(scenario), scenario.steps
    common = _hashes(scenario_facts(scenario), _of_model(scenario))
    count = min(_MOST_CALLS, max(len(steps), len(layers)))
    of_layers, of_steps = dict[int, list[int]](), dict[int, list[int]]()
    for call in range(1, count + 1):
        index, place = ((call * len(each) - 1) // count for each in (steps, layers))
        step, layer = steps[index], layers[place]
        if place not in of_layers:
            own = _of_layer(scenario, layer, layers[place - 1])
            of_layers[place] = _hashes(layer_facts(scenario, layer), own)
        if index not in of_steps:
            own = chain(_of_lengths(step), _of_history(steps, index))
            of_steps[index] = _hashes(step_facts(step), own)
        joint = _hashes(joint_facts(step, layer), _of_rows(scenario, step, layer))
        yield common + of_layers[place] + of_steps[index] + joint


def sizes_reached(scenario: Scenario) -> list[int]:
    """A fault that starts at some size shows at larger ones too, so each stands for those below."""
    return [
        hash_of((name, level))
        for name, size in _sizes(scenario).items()
        for level in range(_doublings(_LARGE.get(name, _LARGE_BY_DEFAULT)), _doublings(size) + 1)
    ]


def features_reached(scenario: Scenario) -> list[int]:
    """What each size should meet."""
    on = [feature.field for feature in FEATURES if feature.is_in(scenario)]
    data = (scenario.dtype, scenario.data.queries, scenario.data.value_scale > 1)
    return [hash_of(("with", each)) for each in (*on, data)]


@lru_cache(maxsize=2**14)
def hash_of(trait: Trait) -> int:
    """The same in every process."""
    return zlib.crc32(repr(trait).encode())


def _hashes(facts: Facts, traits: Iterable[Trait]) -> list[int]:
    coarse = [_fact_hash(name, fact) for name, fact in facts.items() if name not in _IGNORED]
    return [*coarse, *map(hash_of, traits)]


@lru_cache(maxsize=2**14, typed=True)
def _fact_hash(name: str, fact: Fact) -> int:
    return hash_of((name, _coarse(name, fact)))


def _sizes(scenario: Scenario) -> dict[str, int]:
    rows = [row for step in scenario.steps for row in live_rows(step)]
    longest = max(rows, key=_KV_LEN)
    # The layer that sees most of that row.
    seen, layer = max(
        ((min([longest.kv_len, *lengths_of(each)]), each) for each in cached_layers(scenario)),
        key=lambda pair: pair[0],
    )
    # Comb queries show the loss of any one key, if there are enough of them.
    counted = (
        longest.q_len * keys_counted(layer, scenario.dtype) * (scenario.data.queries == "comb")
    )
    largest, kv_heads = largest_sizes(scenario), max(each.kv_heads for each in scenario.layers)
    replays = Counter(step.bucket for step in scenario.steps if step.bucket)
    stays = Counter(row.request for row in rows)
    fullest = max(scenario.steps, key=lambda step: len(step.rows))
    page_size = scenario.pools[layer.pool].page_size
    return largest | {
        # A grid or a workspace holds a product of sizes.
        **{f"{name}_of_kv_heads": largest[name] * kv_heads for name in ("rows", "tokens")},
        "rows_of_heads": largest["rows"] * largest["heads"],
        "context_of_kv_heads": seen * layer.kv_heads,
        "requests": len(stays),
        "stay": max(stays.values()),
        "context": seen,
        "queries": max(row.q_len for row in rows),
        "keys": max(sum(map(_KV_LEN, step.rows)) for step in scenario.steps) // 16,
        "common_prefix": common_pages(fullest, layer.pool) * page_size,
        "buckets": len(replays),
        "replays": max(replays.values(), default=0),
        "query_width": layer.q_heads * layer.head_dim,
        "pages": seen // page_size,
        "page_id": max(longest.pages[layer.pool]),
        "keys_counted": seen * (seen <= counted * layer.group),
        "keys_counted_by_each_head": seen * (seen <= counted),
    }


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
    yield "data", (scenario.data.queries, scenario.data.values)
    yield "sparse_ids", scenario.layers[-1].id >= len(scenario.layers)


def _of_layer(scenario: Scenario, layer: Layer, before: Layer) -> Iterator[Trait]:
    yield "unlike_value_size", layer.value_dim != layer.head_dim
    pool = scenario.pools[layer.pool]
    axes = {"pages": pool.pages, "slots": pool.page_size, "heads": layer.kv_heads}
    yield from _equal_axes(pool.layout, **axes, channels=layer.head_dim)
    if before is not layer:
        # What is kept from one layer may be taken for the next one's.
        names = ("pool", "q_heads", "kv_heads", "head_dim", "scale")
        same = [getattr(before, name) == getattr(layer, name) for name in names]
        yield "like_last_layer", (*same, options_of(before) == options_of(layer))


def _of_lengths(step: Step) -> Iterator[Trait]:
    live, tokens = live_rows(step), query_tokens(step.rows)
    q_lens, kv_lens = {row.q_len for row in live}, {row.kv_len for row in live}
    yield "kv_edge", _edge(max(kv_lens))
    yield "q_edge", _edge(max(q_lens))
    yield "mixed", (len(q_lens) > 1, min(q_lens) == 1, any(row.mask for row in live))
    yield "equal_lengths", len(kv_lens) == 1 < len(live)
    if len({row.q_len for row in step.rows}) > 1:
        rows = len(step.rows)
        yield "adds_up", (not tokens % rows, tokens == rows, tokens == rows * step.rows[0].q_len)


def _of_rows(scenario: Scenario, step: Step, layer: Layer) -> Iterator[Trait]:
    longest, page_size = max(step.rows, key=_KV_LEN), scenario.pools[layer.pool].page_size
    yield "last_page", {0: "full", 1: "one token"}.get(longest.kv_len % page_size)
    yield "common_prefix", bool(common_pages(step, layer.pool))
    for field in LENGTHS:
        if length := getattr(layer, field):
            yield f"{field}_hides", min(3, _doublings(longest.kv_len // length + 1))
    axes = {"rows": len(step.rows), "tokens": query_tokens(step.rows), "heads": layer.q_heads}
    yield from _equal_axes("q", **axes, channels=layer.head_dim)


def _equal_axes(tensor: str, **lengths: int) -> Iterator[Trait]:
    """Code that tells one axis from another by its length fails only where two are alike."""
    for one, other in combinations(lengths, 2):
        if lengths[one] == lengths[other] > 1:
            yield "equal_axes", (tensor, one, other)


def _of_history(steps: tuple[Step, ...], index: int) -> Iterator[Trait]:
    """How a step differs from the last one that used the same buffers."""
    step = steps[index]
    before = next((each for each in reversed(steps[:index]) if each.bucket == step.bucket), None)
    if before is None:
        return
    old, new, is_graph = live_rows(before), live_rows(step), bool(step.bucket)
    changes = (_sign(size(new) - size(old)) for size in (len, query_tokens))
    yield "batch_changes", (is_graph, *changes)
    yield "steps_between", (is_graph, steps[index - 1] is before, bool(steps[index - 1].bucket))
    columns = map(attrgetter, ("request", "q_len", "kv_len", "pages", "mask"))
    yield "repeats", (is_graph, *(list(map(of, old)) == list(map(of, new)) for of in columns))


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
