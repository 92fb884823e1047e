"""The classes of scenario that reports count, so that a verdict says what it saw and did not."""

from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Row, Scenario, Step, Supports
from pagefuzz.scenario._edits import most_rows
from pagefuzz.scenario._facts import has_unlike_layers, shared_pages
from pagefuzz.scenario._features import BY_FIELD, FEATURES, LENGTHS, Feature
from pagefuzz.scenario._geometry import cached_layers, live_rows, query_tokens
from pagefuzz.scenario._indexer import STAGES
from pagefuzz.scenario._types import EVICTED, DType

Test = Callable[[Scenario], object]


def _in_a_step(test: Callable[[Step], object]) -> Test:
    return lambda scenario: any(map(test, scenario.steps))


def _in_a_row(test: Callable[[Row], object]) -> Test:
    return _in_a_step(lambda step: any(map(test, live_rows(step))))


def _shares_pages(scenario: Scenario) -> bool:
    pools = range(len(scenario.pools))
    return any(shared_pages(step, pool) for step in scenario.steps for pool in pools)


def _longest(scenario: Scenario) -> int:
    return max(row.kv_len for step in scenario.steps for row in live_rows(step))


def _hides_a_key(field: str) -> Test:
    """A window that is longer than every context tests nothing."""
    return lambda it: any(0 < (getattr(x, field) or 0) < _longest(it) for x in cached_layers(it))


def _has_huge_pool(scenario: Scenario) -> bool:
    return any(
        pool.pages * pool.page_size * layer.kv_heads * max(layer.head_dim, layer.value_dim) > 2**31
        for layer in cached_layers(scenario)
        for pool in [scenario.pools[layer.pool]]
    )


CLASSES: dict[str, Test] = {
    "float16": lambda scenario: scenario.dtype == "float16",
    "bfloat16": lambda scenario: scenario.dtype == "bfloat16",
    "float32": lambda scenario: scenario.dtype == "float32",
    **{feature.plural: feature.is_in for feature in FEATURES},
    **{BY_FIELD[field].plural: _hides_a_key(field) for field in LENGTHS},
    BY_FIELD["topk"].plural: lambda it: BY_FIELD["topk"].is_in(it) and not it.is_indexer,
    "graph replays": _in_a_step(lambda step: step.bucket),
    "NaN in free pages": lambda scenario: scenario.nan_free_pages,
    "NaN in page tails": lambda scenario: scenario.nan_tails,
    "-1 in page tables": lambda scenario: scenario.filler == "negative",
    "several queries a row": _in_a_row(lambda row: row.q_len > 1),
    "mixed batches": _in_a_step(lambda step: len({r.q_len == 1 for r in live_rows(step)}) == 2),
    "padding rows": _in_a_step(lambda step: any(row.is_padding for row in step.rows)),
    "over 64 rows": _in_a_step(lambda step: len(step.rows) > 64),
    "context past 4,096": _in_a_row(lambda row: row.kv_len > 4096),
    "unlike layers": has_unlike_layers,
    "shared pages": _shares_pages,
    "evicted pages": _in_a_row(lambda row: any(EVICTED in pages for pages in row.pages)),
    "extreme logits": lambda it: abs(it.data.logit_shift) > 1000 or it.data.gain > 10,
    "pools past 2³¹ elements": _has_huge_pool,
}


def classes_of(scenario: Scenario) -> Iterator[str]:
    return (name for name, test in CLASSES.items() if test(scenario))


def stage_names(stages: Iterable[str]) -> list[str]:
    return [f"the stage `{stage}`" for stage in stages]


def largest_sizes(scenario: Scenario) -> dict[str, int]:
    steps, layers = scenario.steps, cached_layers(scenario)
    return {
        "rows": most_rows(scenario),
        "context": max(row.kv_len for step in steps for row in step.rows),
        "tokens": max(query_tokens(step.rows) for step in steps),
        "heads": max(layer.q_heads for layer in layers),
        "layers": len(layers),
        "steps": len(steps),
        "selected": min(max(layer.topk or 0 for layer in layers), _longest(scenario)),
    }


def undeclared(supports: Supports) -> Iterator[str]:
    """The classes, and the kinds of a feature, that a backend rules out."""
    taken = {
        **{dtype: dtype in supports.dtypes for dtype in get_args(DType)},
        **{feature.plural: getattr(supports, feature.switch) for feature in FEATURES},
        "graph replays": supports.graphs,
        "NaN in free pages": "nan_free_pages" in supports.tolerates,
        "NaN in page tails": "nan_tails" in supports.tolerates,
        "-1 in page tables": "negative_entries" in supports.tolerates,
        "several queries a row": supports.max_q_len != 1,
        "mixed batches": supports.max_q_len != 1 and not supports.uniform_q_len,
        "padding rows": supports.padding,
        "over 64 rows": supports.max_rows is None or supports.max_rows > 64,
        "context past 4,096": supports.max_kv_len is None or supports.max_kv_len > 4096,
        "evicted pages": supports.window,
    }
    yield from (name for name, is_taken in taken.items() if not is_taken)
    for feature in (each for each in FEATURES if getattr(supports, each.switch)):
        yield from (f"{kind} {feature.plural}" for kind in missing_kinds(feature, supports))


def missing_kinds(feature: Feature, supports: Supports) -> list[str]:
    declared = getattr(supports, feature.switch)
    # Trees and spans are kinds of custom mask.
    return [kind for kind in feature.kinds if kind not in declared and "custom" not in declared]


def never_judged(backend: BackendInfo) -> dict[str, str]:
    """What no scenario tests on this backend, and why."""
    gaps = {f"the argument `{name}`": "never passed" for name in backend.unpassed}
    if stages := backend.supports.indexer:
        gaps |= dict.fromkeys(stage_names(x for x in STAGES if x not in stages), "no such method")
        gaps["attention"] = "it is an indexer"
    if not backend.writes_cache:
        gaps["cache writes"] = "done by pagefuzz"
    if backend.supports.clears_tail:
        gaps["writes to the tail of a row's last page"] = "declared: clears_tail"
    if limit := backend.supports.max_logit:
        gaps[f"logits past {limit:g}"] = "declared: max_logit"
    return gaps
