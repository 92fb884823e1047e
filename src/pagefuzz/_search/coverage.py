"""The classes of scenario that reports count, so that a clean run says what it saw."""

from collections.abc import Iterator

from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import has_unlike_layers, shared_pages
from pagefuzz.scenario._geometry import cached_layers, live_rows
from pagefuzz.scenario._types import EVICTED


def classes_of(scenario: Scenario) -> Iterator[str]:
    steps, layers = scenario.steps, cached_layers(scenario)
    batches = [live_rows(step) for step in steps]
    rows = [row for batch in batches for row in batch]
    pools = range(len(scenario.pools))
    present = {
        "graph replays": any(step.bucket for step in steps),
        "unlike layers": has_unlike_layers(scenario),
        "shared pages": any(shared_pages(step, pool) for step in steps for pool in pools),
        "context past 4,096": any(row.kv_len > 4096 for row in rows),
        "mixed batches": any(len({row.q_len == 1 for row in batch}) == 2 for batch in batches),
        "padding rows": any(row.is_padding for step in steps for row in step.rows),
        "over 64 rows": any(len(step.rows) > 64 for step in steps),
        "windows": any(layer.window for layer in layers),
        "evicted pages": any(EVICTED in pages for row in rows for pages in row.pages),
        "non-causal": any(not layer.causal for layer in layers),
        "soft caps": any(layer.softcap for layer in layers),
        "sinks": any(layer.sinks for layer in layers),
        "ALiBi": any(layer.alibi for layer in layers),
        "FP8 caches": any(layer.cache_dtype for layer in layers),
        "latent caches": any(layer.latent for layer in layers),
        "shared caches": any(layer.shares_cache is not None for layer in layers),
        "masks": any(row.mask for row in rows),
        "extreme logits": abs(scenario.data.logit_shift) > 1000 or scenario.data.gain > 10,
        "pools past 2³¹ elements": any(
            pool.pages * pool.page_size * layer.kv_heads * max(layer.head_dim, layer.value_dim)
            > 2**31
            for layer in layers
            for pool in [scenario.pools[layer.pool]]
        ),
    }
    return (name for name, found in present.items() if found)
