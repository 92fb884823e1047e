"""A scenario as a script's `CASE`, which holds only the fields that its code reads.

A slot is `page * page_size + offset`. Lists of tables, slots and spans have one entry a pool.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from pagefuzz.backends._protocol import Limits
from pagefuzz.scenario import Layer, Pool

# (token, head) -> slot -> the logit that the query gives the key there
Aims = dict[tuple[int, int], dict[int, float]]
Spans = list[tuple[int, int]]


@dataclass(kw_only=True)
class Step:
    # None for a graph's capture.
    number: int | None
    graph: int | None
    # Steps that have the same keep their tensors at the same addresses.
    buffers: str
    tokens: int
    q_lens: list[int]
    kv_lens: list[int]
    requests: list[int | None]
    page_tables: list[list[list[int]]]
    # Of each token, or -1 for padding.
    new_slots: list[list[int]]
    # Slots that hold another token than in the step before.
    changed_slots: list[list[int]]
    nan_slots: list[Spans]
    # What the adapter may write to: the scratch page, or the tail of a last page.
    unchecked_slots: list[Spans]
    # By row, as `Row.mask`, and by layer, as `Batch.masks`.
    row_masks: dict[int, tuple[str, ...]]
    masks: dict[int, list[list[int]]]
    aims: dict[int, Aims]
    # The fields of `Batch` that are neither tensors nor rows.
    host: dict[str, Any]
    # By layer: the fixture's Q, and its K and V for the changed slots.
    tensors: dict[int, bytes]


@dataclass(kw_only=True)
class Case:
    dtype: torch.dtype
    device: torch.device
    seed: int
    check: str
    knobs: dict[str, int]
    limits: Limits
    pools: list[Pool]
    layers: list[Layer]
    cacheless_layers: list[Layer]
    steps: list[Step]

    # The data. `shifts` has channel 0 of each layer's queries and keys.
    gain: float
    value_scale: float
    spiky: bool
    shifts: dict[int, tuple[float, float]]
    is_aimed: bool
    has_nans: bool
    padding_value: float

    # The adapter. `reads` are the fields that it may read, and `arguments` a function's.
    is_class: bool
    arguments: str
    writes: bool
    owns_caches: bool
    reads: Collection[str]
    per_head: list[str]
    logit_error: float
    tanh_error: float

    # How it is called. With `capacity`, all steps share buffers of that many elements.
    is_one_call: bool
    cache_layouts: dict[int, Any]
    has_guards: bool
    has_graphs: bool
    capacity: int
    fused_qkv: bool
    overlap: bool
    has_history: bool
    runs: int
    timeout: float

    # What the check looks at.
    checks_out: bool
    checks_allocations: bool
    checked_layers: list[int]
