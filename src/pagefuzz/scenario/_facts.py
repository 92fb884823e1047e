"""Named facts about an attention call or a whole engine's run, which ledger conditions compare."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from pagefuzz.scenario._features import FEATURES, Feature
from pagefuzz.scenario._geometry import (
    buffer_tokens,
    cached_layers,
    context_limit,
    layer_by_id,
    live_rows,
    mask_kind,
    masked_steps,
    page_strides,
    query_tokens,
    rank_page_size,
)
from pagefuzz.scenario._types import EVICTED, Layer, Row, Scenario, Step
from pagefuzz.scenario._workload import Workload

Fact = int | float | str | bool
Facts = dict[str, Fact]

KNOB_PREFIX = "knobs."


def call_facts(scenario: Scenario, step: int, layer_id: int) -> Facts:
    layer = layer_by_id(scenario, layer_id)
    return (
        scenario_facts(scenario)
        | step_facts(scenario.steps[step])
        | _history_facts(scenario)[step]
        | layer_facts(scenario, layer)
        | joint_facts(scenario.steps[step], layer)
    )


def all_call_facts(scenario: Scenario) -> Iterator[tuple[int, int, Facts]]:
    """Yields (step, layer id, facts) for every call."""
    common, history = scenario_facts(scenario), _history_facts(scenario)
    layers = [(layer, layer_facts(scenario, layer)) for layer in cached_layers(scenario)]
    # Layers that agree on these have the same facts of rows, which are slow to count.
    kind_of = attrgetter("pool", "causal")
    kinds = {kind_of(layer): layer for layer, _ in layers}
    for index, step in enumerate(scenario.steps):
        of_step = common | step_facts(step) | history[index]
        of_kind = {kind: of_step | joint_facts(step, layer) for kind, layer in kinds.items()}
        for layer, of_layer in layers:
            yield index, layer.id, of_kind[kind_of(layer)] | of_layer


def has_unlike_layers(scenario: Scenario) -> bool:
    shapes = {
        (layer.q_heads, layer.kv_heads, layer.head_dim, layer.window, layer.pool)
        for layer in scenario.layers
    }
    return len(shapes) > 1


def shared_pages(step: Step, pool: int) -> int:
    seen, shared = set[int](), set[int]()
    rows = live_rows(step)
    for row in rows if len(rows) > 1 else ():
        shared |= seen.intersection(row.pages[pool])
        seen.update(row.pages[pool])
    return len(shared - {EVICTED})


def scenario_facts(scenario: Scenario) -> Facts:
    return {
        "dtype": scenario.dtype,
        "layers": len(scenario.layers),
        "cacheless_layers": len(scenario.layers) - len(cached_layers(scenario)),
        "fp8_layers": sum(bool(layer.cache_dtype) for layer in scenario.layers),
        "unlike_layers": has_unlike_layers(scenario),
        "pools": len(scenario.pools),
        "steps": len(scenario.steps),
        "spare_context": scenario.spare_context,
        "filler": scenario.filler,
        "nan_free_pages": scenario.nan_free_pages,
        "nan_tails": scenario.nan_tails,
        "off_grid": scenario.off_grid,
        "fused_qkv": scenario.fused_qkv,
        "shared_buffers": scenario.shared_buffers,
        "long_capture": scenario.long_capture,
        "overlap": scenario.overlap,
        "opt_in": scenario.opt_in or "none",
        "flaw": scenario.flaw or "none",
        "gain": scenario.data.gain,
        "logit_shift": scenario.data.logit_shift,
        "value_scale": scenario.data.value_scale,
        "recipe": scenario.data.recipe,
        **{KNOB_PREFIX + name: value for name, value in scenario.knobs.items()},
    }


def _history_facts(scenario: Scenario) -> list[Facts]:
    """Those of each step that depend on the other steps."""
    last = {step.bucket: index for index, step in enumerate(scenario.steps)}
    masked, limit = masked_steps(scenario), context_limit(scenario)
    return [
        {
            "step": index,
            "planned_again": index < last[step.bucket],
            "masked": masked[index],
            "spare_keys": limit - max(row.kv_len for row in step.rows),
        }
        for index, step in enumerate(scenario.steps)
    ]


def step_facts(step: Step) -> Facts:
    live, tokens = live_rows(step), query_tokens(step.rows)
    return {
        "graph": step.bucket is not None,
        "rows": len(step.rows),
        "live_rows": len(live),
        "padding_rows": len(step.rows) - len(live),
        "rows_without_context": sum(not row.kv_len for row in step.rows),
        "queries_without_context": any(row.q_len and not row.kv_len for row in step.rows),
        "rows_without_queries": sum(not row.q_len for row in step.rows),
        "tokens": tokens,
        "padding_tokens": buffer_tokens(step) - tokens,
        "min_q_len": min(row.q_len for row in live),
        "max_q_len": max(row.q_len for row in step.rows),
        "min_kv_len": min(row.kv_len for row in live),
        "max_kv_len": max(row.kv_len for row in live),
        "custom_masks": any(row.mask and mask_kind(row) != "tree" for row in live),
        "spans": any(row.mask and row.spans for row in live),
    }


def _sees_later_keys(row: Row, layer: Layer) -> bool:
    if not row.mask:
        return row.q_len > 1 and not layer.causal
    return any("1" in line[index + 1 - row.q_len :] for index, line in enumerate(row.mask[:-1]))


def _feature_fact(feature: Feature, layer: Layer) -> Fact:
    """A number, which is 0 when it is off; a field that is a bool; or else whether it is on."""
    value: Fact | None = getattr(layer, feature.field)
    if feature.fact_is_number:
        return value or 0
    return value if isinstance(value, bool) else feature.is_on(layer)


def layer_facts(scenario: Scenario, layer: Layer) -> Facts:
    pool = scenario.pools[layer.pool]
    return {
        "layer": layer.id,
        "q_heads": layer.q_heads,
        "kv_heads": layer.kv_heads,
        "group": layer.group,
        "head_dim": layer.head_dim,
        "v_head_dim": layer.value_dim,
        "output_width": layer.q_heads * layer.value_dim,
        "kv_width": layer.kv_heads * layer.head_dim,
        "scale": layer.scale,
        "default_scale": layer.scale == layer.head_dim**-0.5,
        "qk_shift": abs(scenario.data.logit_shift) / layer.scale,
        **{each.fact: _feature_fact(each, layer) for each in FEATURES if not each.per_row},
        "cache_dtype": layer.cache_dtype or "same",
        "cache_scales": (layer.k_scale, layer.v_scale) != (1, 1) or bool(layer.head_scales),
        "cache_format": layer.token_scales or "none",
        "page_size": rank_page_size(layer, pool),
        "pool_pages": pool.pages,
        "pool_elements": pool.pages * pool.page_size * layer.kv_heads * layer.head_dim,
        "pool_extent": pool.pages * max(page_strides(layer, pool)),
        "pages_per_block": pool.pages_per_block,
        "layout": pool.layout,
        "storage": pool.storage,
    }


def joint_facts(step: Step, layer: Layer) -> Facts:
    """Those that depend on both the step and the layer."""
    return {
        "sees_later_keys": any(_sees_later_keys(row, layer) for row in live_rows(step)),
        "max_row_pages": max(len(row.pages[layer.pool]) for row in step.rows),
        "shared_pages": shared_pages(step, layer.pool),
        "evicted_pages": sum(row.pages[layer.pool].count(EVICTED) for row in step.rows),
    }


def workload_facts(
    layers: Sequence[Layer], workload: Workload, failed: int | None, paused: int = 0
) -> Facts:
    """Of a whole engine's run. A layer's own are there only if that layer failed."""
    facts: Facts = {
        "full_layers": sum(not each.window for each in layers),
        "requests": len(workload.requests),
        "forks": max(each.forks for each in workload.requests),
        "aborts": sum(each.abort_after is not None for each in workload.requests),
        "paused": paused,
        "max_kv_len": workload.longest,
    }
    for layer in (each for each in layers if each.id == failed):
        fields = ("q_heads", "kv_heads", "head_dim", "window", "chunk", "softcap")
        facts |= {name: getattr(layer, name) or 0 for name in fields}
        facts |= {name: bool(getattr(layer, name)) for name in ("sinks", "alibi")}
    return facts
