"""A scenario as a script's `CASE`, which keeps only the fields that the script's code reads.

A slot is `page * page_size + offset`. Lists of tables, slots and spans have one entry a pool.
"""

import base64
import dataclasses
import io
import lzma
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from msgspec.structs import asdict

from pagefuzz._data.timeline import Timeline
from pagefuzz._data.tokens import NAN, Ints
from pagefuzz._harness.caches import placements
from pagefuzz._harness.staging import Stage, Staged, tail_slots
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.aims import Aims, aims_for
from pagefuzz._repro.order import Attempt, Order
from pagefuzz._verdict import NO_ANSWER_CHECKS
from pagefuzz.scenario import Layer, Pool
from pagefuzz.scenario._features import PER_HEAD, features_of
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._types import EVEN_QUERIES

# A first run loads kernels, which waits for the device and may hide a race.
_RUNS_OF_A_RACE = 3


class Case:
    def __init__(self, order: Order, stage: Stage, adapter: Adapter, attempt: Attempt) -> None:
        scenario, inputs, supports = stage.scenario, stage.inputs, adapter.supports
        failure, data, layers = order.failure, scenario.data, inputs.layers
        self.dtype, self.device = inputs.dtype, torch.device(order.device)
        self.seed, self.check = attempt.seed, failure.check
        self.knobs, self.limits = dict(stage.model(supports).knobs), stage.limits()
        self.pools = [cast(Pool, SimpleNamespace(**asdict(pool))) for pool in scenario.pools]
        self.layers = [_plain(layer, adapter) for layer in layers]
        self.cacheless_layers = [_plain(x, adapter) for x in scenario.layers if not x.kv_heads]
        numbered = [*((None, each) for each in stage.captures.values()), *enumerate(stage.steps)]
        self.steps = [Step(stage, number, staged, adapter, attempt) for number, staged in numbered]

        is_drawn, is_last = not attempt.exact, scenario is order.fixture.scenario
        aims = aims_for(inputs, failure, attempt.aimed_queries * is_last)
        for step in self.steps:
            step.aims = {failure.layer: aims} if aims and step.number == failure.step else {}
        self.is_aimed = bool(aims)
        self.gain = (0 if data.queries in EVEN_QUERIES else data.gain) if is_drawn else 1
        self.value_scale = data.value_scale if is_drawn else 1
        self.spiky = is_drawn and data.values == "spiky"
        # Channel 0 of each layer's queries and keys.
        self.shifts = {
            id: (float(inputs.call(0, vectors.layer).q[0, 0, 0]), vectors.anchor)
            for id, vectors in inputs.vectors.items()
            if is_drawn and data.logit_shift
        }
        self.has_nans = scenario.nan_free_pages or scenario.nan_tails
        self.off_grid = scenario.off_grid
        self.padding_value = torch.nan if scenario.nan_free_pages else 0.5

        self.is_class, self.reads = adapter.is_class, adapter.reads
        self.arguments = " ".join(adapter.arguments)
        self.writes = adapter.is_class and hasattr(adapter.source, "write")
        self.owns_caches = hasattr(adapter.source, "allocate_caches")
        self.has_token_scales = any(layer.token_scales for layer in layers)
        self.has_rotary = any(layer.rotary for layer in layers)
        self.per_head = [name for name in PER_HEAD if any(getattr(x, name) for x in layers)]
        self.logit_error, self.tanh_error = supports.logit_error, supports.tanh_error
        self.rounded_sum, self.fp8_queries = supports.rounded_sum, supports.fp8_queries
        self.roundings = supports.roundings

        is_guarded = attempt.faithful or self.check == "guards"
        is_strided = any((x.layout, x.storage) != ("NHD", "separate") for x in scenario.pools)
        self.cache_layouts = {x.id: _layout(stage, x) for x in layers if is_guarded or is_strided}
        # If all steps share buffers, the elements in each.
        frame, is_shared = stage.steps[0].frame, scenario.shared_buffers and len(self.steps) > 1
        self.capacity = max(len(frame.floats), frame.ints.nbytes) if is_shared else 0
        self.has_graphs, self.fused_qkv = bool(stage.captures), scenario.fused_qkv
        self.has_buffers = is_guarded or is_shared or self.fused_qkv or self.has_graphs
        self.overlap = scenario.overlap and order.device == "cuda"
        self.has_history, self.timeout = bool(order.fixture.preceded_by), order.timeout
        self.runs = max(order.runs, _RUNS_OF_A_RACE * self.overlap)
        needs_loops = self.has_buffers or self.overlap or self.owns_caches or self.has_history
        is_alone = len(self.steps) == len(layers) == len(self.pools) == 1
        needs_loops |= self.has_token_scales
        self.is_one_call = is_alone and not needs_loops and self.check != "inputs"

        # A check waits for the device, which a host that runs ahead does not do.
        self.checks_last = self.overlap and self.check not in NO_ANSWER_CHECKS
        self.checks_out = self.check == "output" and failure.origin == "out"
        self.checks_allocations = self.check == "guards" and bool(failure.origin)
        with_lse = [x for x in layers if all(feature.judges_lse for feature in features_of(x))]
        checked = layers if self.check == "output" else with_lse * (self.check == "lse")
        self.checked_layers = [layer.id for layer in checked]


class Step:
    def __init__(
        self, stage: Stage, number: int | None, staged: Staged, adapter: Adapter, attempt: Attempt
    ) -> None:
        """A graph's capture has no `number`."""
        batch, metadata, timelines = staged.batch, staged.image.metadata, stage.inputs.timelines
        pools, supports = range(len(timelines)), adapter.supports
        self.number = number
        self.graph = list(stage.captures).index(batch.bucket) if batch.bucket else None
        # Steps with the same `buffers` have their tensors at the same addresses.
        own = f"graph {self.graph}" if batch.bucket else f"step {number}"
        self.buffers = "shared" if stage.scenario.shared_buffers else own
        self.tokens = staged.frame.shape.tokens
        self.q_lens = [row.q_len for row in batch.rows]
        self.kv_lens = [row.kv_len for row in batch.rows]
        self.requests = [row.request for row in batch.rows]
        self.page_tables = [metadata[f"page_tables[{pool}]"].tolist() for pool in pools]
        self.new_slots = [metadata[f"slots[{pool}]"].tolist() for pool in pools]
        changes = [_changes(timeline, number, attempt.exact) for timeline in timelines]
        self.changed_slots = [slots.tolist() for _, slots in changes]
        self.nan_slots = [_spans(_new_nans(timeline, number)) for timeline in timelines]
        self.unchecked_slots = [
            [(x.scratch_page * x.page_size, (x.scratch_page + 1) * x.page_size)]
            * supports.scratch_page
            for x in stage.scenario.pools
        ]
        for pool, spans in enumerate(self.unchecked_slots):
            if supports.clears_tail and number is not None:
                spans += _spans(tail_slots(stage.scenario, stage.scenario.steps[number], pool))
        self.row_masks = {index: row.mask for index, row in enumerate(batch.rows) if row.mask}
        self.row_spans = [[(x.start, x.stop) for x in row.spans] for row in batch.rows]
        self.masks = {id: metadata[f"masks[{id}]"].int().tolist() for id in batch.masks}
        self.selected = {id: metadata[f"selected[{id}]"].tolist() for id in batch.selected}
        self.aims: dict[int | None, Aims] = {}

        # The fields of `Batch` that are neither tensors nor rows.
        before = [row.request for row in stage.steps[number - 1].batch.rows] if number else []
        old, new = {None, *before}, {None, *self.requests}
        host: dict[str, Any] = vars(batch) | {
            "arrived": tuple(x for x in self.requests if x not in old),
            "left": tuple(x for x in before if x not in new),
        }
        names = [x.name for x in dataclasses.fields(batch) if "Tensor" not in str(x.type)]
        self.host = {name: host[name] for name in names if name in adapter.reads - {"rows"}}

        # By layer: the fixture's Q, and its K and V for the changed slots.
        self.tensors: dict[int, bytes] = {}
        for id, vectors in stage.inputs.vectors.items() if attempt.exact else ():
            tokens, file = changes[vectors.layer.pool][0], io.BytesIO()
            is_capture = number is None
            q = (
                staged.image.layers[id].q
                if is_capture
                else stage.inputs.call(number or 0, vectors.layer).q
            )
            tensors = q, *vectors.pair(tokens)
            torch.save([x.clone(memory_format=torch.contiguous_format) for x in tensors], file)
            self.tensors[id] = base64.b85encode(lzma.compress(file.getvalue(), preset=1))


def exact_elements(stage: Stage) -> int:
    tokens, timelines = int(stage.inputs.rows.first_token[-1]), stage.inputs.timelines
    return sum(
        (len(timelines[layer.pool].slots) * layer.kv_heads + tokens * layer.q_heads)
        * (layer.head_dim + layer.value_dim)
        for layer in stage.inputs.layers
    )


def _plain(layer: Layer, adapter: Adapter) -> Layer:
    fields = asdict(layer) | {"value_dim": layer.value_dim}
    if layer.kv_heads:
        fields["group"] = layer.group
    if not adapter.is_class:
        # A function is not shown the scales that a 16-bit cache ignores.
        fields["k_scale"], fields["v_scale"] = cache_scales(layer)
    return cast(Layer, SimpleNamespace(**fields))


def _layout(stage: Stage, layer: Layer) -> tuple[Any, ...]:
    """The size of a cache's memory, then the strides and the offset of K and of V."""
    halves, size = placements(layer, stage.scenario.pools[layer.pool])
    return size, *(half[1:] for half in halves)


def _contents(timeline: Timeline, step: int) -> Ints:
    return timeline.tokens_at(step, timeline.slots)


def _changes(timeline: Timeline, number: int | None, exact: bool) -> tuple[Ints, Ints]:
    """The tokens that a step puts in the pool, and their slots."""
    before = _contents(timeline, (number or 0) - 1)
    after = before if number is None else _contents(timeline, number)
    if exact:
        changed = (after != before) | (number == 0)
    else:
        # Random values that no row has used yet will serve as any token.
        changed = (after != before) & ((before >= 0) | (before == NAN)) & bool(number)
    changed &= after != NAN
    return after[changed], timeline.slots[changed]


def _new_nans(timeline: Timeline, number: int | None) -> Ints:
    if number is None:
        return timeline.slots[:0]
    is_nan = _contents(timeline, number) == NAN
    if number:
        return cast(Ints, timeline.slots[is_nan & (_contents(timeline, number - 1) != NAN)])
    slots = np.full(timeline.pool.pages * timeline.pool.page_size, timeline.scenario.nan_free_pages)
    slots[timeline.slots] = is_nan
    return np.flatnonzero(slots)


def _spans(slots: Ints) -> list[tuple[int, int]]:
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
