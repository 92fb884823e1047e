"""Which parts of the driver a failure needs, as the flags that the templates test."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pagefuzz._repro.case import Case
from pagefuzz._repro.order import Order
from pagefuzz.scenario._geometry import buckets
from pagefuzz.scenario._types import EVEN_QUERIES


@dataclass(frozen=True, kw_only=True)
class Attempt:
    seed: int
    aimed_queries: int
    # Guard zones round every tensor, and every field, whether or not they seem to matter.
    faithful: bool = False
    exact: bool = False


# From the shortest script to the one that is most like the fixture.
ATTEMPTS = (
    Attempt(seed=0, aimed_queries=1),
    Attempt(seed=1, aimed_queries=8),
    Attempt(seed=2, aimed_queries=8, faithful=True),
    Attempt(seed=0, aimed_queries=0, faithful=True, exact=True),
)


def flags_for(
    order: Order, attempt: Attempt, cases: Sequence[Case], traits: set[str], read: Collection[str]
) -> set[str]:
    """`traits` says what kind of adapter it is, and `read` names the fields that it may read."""
    fixture, scenarios = order.fixture, [case.scenario for case in cases]
    assert fixture.failure is not None
    check, data, is_class = fixture.failure.check, fixture.scenario.data, "class" in traits
    layers = [layer for scenario in scenarios for layer in scenario.layers]
    pools = [pool for scenario in scenarios for pool in scenario.pools]
    rows = [row for scenario in scenarios for step in scenario.steps for row in step.rows]
    guarded = attempt.faithful or check == "guards"
    graphs = any(buckets(scenario) for scenario in scenarios)
    shared = any(each.shared_buffers and len(each.steps) > 1 for each in scenarios)
    fused = any(scenario.fused_qkv for scenario in scenarios)
    host_rows, padding = is_class and "rows" in read, any(row.is_padding for row in rows)
    appends = "writes" in traits or fused or (is_class and "slots" in read)
    sinks = any(layer.sinks for layer in layers)
    shifted = bool(data.logit_shift) and not attempt.exact
    spiky = data.values == "spiky" and not attempt.exact
    scaled = (
        data.queries in EVEN_QUERIES or (data.gain, data.value_scale) != (1, 1)
    ) and not attempt.exact
    masks = any(row.mask for row in rows)
    alibi, latent = any(layer.alibi for layer in layers), any(layer.latent for layer in layers)
    fp8 = [layer for layer in layers if layer.cache_dtype]
    holds = {
        check: True,
        order.device: True,
        "overrun": check == "guards" and bool(fixture.failure.origin),
        "history": bool(fixture.preceded_by),
        "intermittent": bool(fixture.intermittent),
        "exact": attempt.exact,
        "shifted": shifted,
        "spiky": spiky,
        "scaled": scaled,
        "shaped": shifted or spiky or scaled,
        "nans": any(each.nan_free_pages or each.nan_tails for each in scenarios),
        "nan_padding": appends and any(each.nan_free_pages for each in scenarios),
        "steps": graphs or any(len(scenario.steps) > 1 for scenario in scenarios),
        "layers": len(layers) > 1,
        "graphs": graphs,
        "shared": shared,
        "buffers": graphs or shared or guarded,
        "strided": guarded or any((p.layout, p.storage) != ("NHD", "separate") for p in pools),
        "fused": fused,
        "appends": appends,
        "lag": order.device == "cuda" and any(scenario.overlap for scenario in scenarios),
        "padding": padding,
        "host_rows": host_rows,
        "requests": host_rows or (padding and check in ("output", "lse")),
        "cacheless": is_class and any(not layer.kv_heads for layer in layers),
        "knobs": is_class or bool(cases[0].supports.knobs),
        "scratch_page": check == "cache" and cases[0].supports.scratch_page,
        "block_tables": is_class and "block_tables" in read,
        "max_q_len": "max_q_len" in read,
        "max_kv_len": masks or "max_kv_len" in read,
        "windows": any(layer.window for layer in layers),
        "non_causal": any(not layer.causal for layer in layers),
        "softcaps": any(layer.softcap for layer in layers),
        "sinks": sinks,
        "sink_logits": sinks and check == "output",
        "sinks_argument": not is_class and "sinks" in read,
        "alibi": alibi,
        "slopes": alibi and check == "output",
        "alibi_argument": not is_class and "alibi" in read,
        "fp8": bool(fp8),
        "mixed_caches": 0 < len(fp8) < len(layers),
        "large_scales": any(layer.v_scale > 1 for layer in fp8),
        "latent": latent,
        "latent_values": latent and data.queries in EVEN_QUERIES and not attempt.exact,
        "readers": any(layer.shares_cache is not None for layer in layers),
        "masks": masks,
        "batch_masks": "masks" in read,
        "row_masks": "mask" in read,
    }
    flags = traits | {flag for flag, is_needed in holds.items() if is_needed}
    loads = (
        len(case.loaded_slots(step, pool, flags)[1])
        for case in cases
        for step in range(len(case.scenario.steps))
        for pool in range(len(case.scenario.pools))
    )
    return flags | {"loads"} if any(loads) else flags


def fields_for(flags: Collection[str], read: Collection[str]) -> set[str]:
    """The optional fields of layers and pools that the driver or the adapter reads."""
    of_driver = {
        "windows": "window",
        "non_causal": "causal",
        "softcaps": "softcap",
        "sinks": "sinks",
        "alibi": "alibi",
        "fp8": "cache_dtype k_scale v_scale",
        "latent": "latent",
        "readers": "shares_cache",
        "scratch_page": "scratch_page",
        "block_tables": "pages_per_block",
    }
    return {*read, *" ".join(of_driver[flag] for flag in flags if flag in of_driver).split()}
