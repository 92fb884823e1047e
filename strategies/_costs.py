"""What a scenario is estimated to cost on each device, in time and in memory.

Estimates depend on sizes alone, never on a clock, so a seed fixes all that follows from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import buffer_tokens, cached_layers, context_limit

# Bytes in the larger of K and V: enough to overflow int32 offsets.
HUGE_POOL_BYTES = 2**32


class Width(NamedTuple):
    """Summed over a model's layers."""

    layers: int
    heads: int
    q_channels: int
    k_channels: int
    # Entries in the sparse layers' selections for one query.
    selected: int = 0


class Work(NamedTuple):
    """Summed over a history's steps."""

    steps: float
    rows: float
    tokens: float
    keys: float
    # Keys that no earlier step has put in the cache.
    new_keys: float
    # Of one head.
    logits: float
    table_entries: float
    # Of the pool, not summed.
    slots: float


@dataclass(frozen=True, kw_only=True)
class Budget:
    # Seconds for each of these, for the harness and a backend together.
    step: float
    layer: float
    call: float
    row_of_call: float
    row_of_step: float
    key: float
    # Seconds for each element of these.
    read: float
    load: float
    query: float
    logit: float
    # Each query of a sparse layer gathers keys of its own.
    selection: float
    pool: float
    # How much a graph's padded logits count. On a CPU, a backend must compute every row at the
    # longest lengths, or refuse the graph.
    padding: float
    # What the tiers' seconds are multiplied by.
    pace: float
    # The share of large scenarios whose layers are as wide as a served model's.
    wide_share: float
    # The most elements in all K caches, in all queries, and in the logits of one row.
    most_cached: int
    most_queried: int
    most_logits: int
    huge_pools: bool = False

    def seconds(self, work: Work, width: Width) -> float:
        host = work.steps * self.step + work.rows * self.row_of_step
        host += (work.keys + 4 * work.new_keys + work.table_entries / 8) * self.key
        calls = self.layer + work.steps * self.call + work.rows * self.row_of_call
        cache = work.keys * self.read + work.new_keys * self.load
        cache += work.slots * (3 + work.steps) * self.pool
        return (
            host
            + calls * width.layers
            + cache * width.k_channels
            + work.tokens * self.query * (width.q_channels + width.selected / 4)
            + work.tokens * self.selection * width.selected * width.k_channels / width.layers
            + work.logits * self.logit * (width.heads + width.q_channels / 256)
        )


BUDGETS = {
    # For one core: between a backend that loops over rows in Python and one that does not.
    "cpu": Budget(
        step=1.4e-3,
        layer=1.6e-3,
        call=5e-4,
        row_of_call=1.5e-4,
        row_of_step=2e-5,
        key=2.5e-7,
        read=2e-8,
        load=5e-8,
        query=1.5e-7,
        logit=3e-8,
        selection=1e-8,
        pool=1.5e-9,
        padding=1 / 8,
        pace=1,
        wide_share=1 / 12,
        most_cached=2**25,
        most_queried=2**25,
        most_logits=2**26 + 2**16,
    ),
    # The host's share as on a CPU, and the rest from an H100's memory bandwidth.
    "cuda": Budget(
        step=1.4e-3,
        layer=1e-3,
        call=4e-4,
        row_of_call=2e-6,
        row_of_step=4e-5,
        key=6e-8,
        read=6e-11,
        load=6e-11,
        query=4e-10,
        logit=5e-11,
        selection=1e-12,
        pool=4e-12,
        padding=0,
        pace=1 / 2,
        wide_share=1 / 2,
        most_cached=2**27,
        most_queried=2**26 + 2**23,
        most_logits=2**29,
    ),
}


def width_of(layers: Sequence[Layer]) -> Width:
    cached = [layer for layer in layers if layer.kv_heads]
    return Width(
        layers=len(cached),
        heads=sum(layer.q_heads for layer in cached),
        q_channels=sum(layer.q_heads * layer.head_dim for layer in cached),
        k_channels=sum(layer.kv_heads * layer.head_dim for layer in cached),
        selected=sum(layer.topk or 0 for layer in cached),
    )


def estimated_seconds(scenario: Scenario, budget: Budget) -> float:
    rows = [row for step in scenario.steps for row in step.rows]
    # A graph's capture costs about as much as a replay.
    captures = {step.bucket: step for step in scenario.steps if step.bucket}
    steps = [*scenario.steps, *captures.values()]
    page_size = min(pool.page_size for pool in scenario.pools)
    limit = context_limit(scenario)
    padded = limit * sum(bucket.rows * bucket.max_q_len for bucket in captures)
    work = Work(
        steps=len(steps),
        rows=sum(len(step.rows) for step in steps),
        tokens=sum(map(buffer_tokens, steps)),
        keys=sum(row.kv_len for row in rows),
        new_keys=sum({row.request: row.kv_len for row in rows}.values()),
        logits=max(sum(row.q_len * row.kv_len for row in rows), padded * budget.padding),
        table_entries=len(rows) * limit / page_size,
        slots=max(pool.pages * pool.page_size for pool in scenario.pools),
    )
    return budget.seconds(work, width_of(cached_layers(scenario)))
