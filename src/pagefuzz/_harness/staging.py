"""Lays out every step and every graph capture on the device before the backend runs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.masks import step_mask
from pagefuzz._data.timeline import row_columns
from pagefuzz._data.tokens import Ints
from pagefuzz._data.upload import upload
from pagefuzz._harness.frames import INT_CANARY, UNWRITTEN_BITS, Frame, FrameLayout, Shape
from pagefuzz.backends._protocol import Batch
from pagefuzz.scenario import Bucket, Row, Step
from pagefuzz.scenario._geometry import (
    buckets,
    buffer_tokens,
    context_limit,
    is_masked,
    longest_context,
    padding_row,
)
from pagefuzz.scenario._types import EVICTED

_CPU = torch.device("cpu")


class Write(NamedTuple):
    slots: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class Staged:
    """`image` is copied into `frame`, which is what the backend sees."""

    layout: FrameLayout
    shape: Shape
    image: Frame
    frame: Frame
    batch: Batch
    loads: dict[int, Write]
    appends: dict[int, Write]

    def refresh(self) -> None:
        self.frame.ints.copy_(self.image.ints)
        self.frame.floats.copy_(self.image.floats)

    def snapshot(self) -> Frame:
        return self.layout.frame(self.frame.ints.clone(), self.frame.floats.clone(), self.shape)


class Stage:
    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.inputs, self.scenario, self.device = inputs, inputs.scenario, device
        self.limit = context_limit(self.scenario)
        self.capacity = Shape.covering([self._shape(step) for step in self.scenario.steps])
        self._memory: dict[object, tuple[FrameLayout, Tensor, Tensor]] = {}
        self.captures = {bucket: self._capture(bucket) for bucket in buckets(self.scenario)}
        self.steps = [self._step(index) for index in range(len(self.scenario.steps))]

    def _shape(self, step: Step) -> Shape:
        widths = tuple(timeline.table_width(step) for timeline in self.inputs.timelines)
        mask_width = is_masked(self.scenario, step) and longest_context(self.scenario, step)
        return Shape(len(step.rows), buffer_tokens(step), widths, mask_width)

    def _step(self, index: int) -> Staged:
        step, timelines = self.scenario.steps[index], self.inputs.timelines
        states = [timeline.steps[index] for timeline in timelines]
        slots = [
            np.where(state.written_cells < 0, -1, timeline.slots[state.written_cells])
            for timeline, state in zip(timelines, states, strict=True)
        ]
        staged = self._stage(step, step.bucket or index, [state.table for state in states], slots)
        live = self._upload(np.flatnonzero(slots[0] >= 0))
        for layer in self.inputs.layers:
            call, tensors = self.inputs.calls[index][layer.id], staged.image.layers[layer.id]
            tensors.q.copy_(call.q)
            tensors.k.copy_(call.k)
            tensors.v.copy_(call.v)
            written = staged.image.metadata[f"slots[{layer.pool}]"][live].long()
            staged.appends[layer.id] = Write(written, tensors.k[live], tensors.v[live])
            loaded = self._upload(timelines[layer.pool].slots[states[layer.pool].loaded_cells])
            context = (call.loaded_k.to(self.device), call.loaded_v.to(self.device))
            staged.loads[layer.id] = Write(loaded, *context)
        return staged

    def _capture(self, bucket: Bucket) -> Staged:
        """A batch of padding rows on the scratch page, so that it is unlike any replay."""
        fewest = int(bucket.tokens >= bucket.rows)
        rows, left = [], bucket.tokens - fewest * bucket.rows
        for _ in range(bucket.rows):
            q_len = fewest + min(left, bucket.max_q_len - fewest)
            left -= q_len - fewest
            kv_len = self.limit if self.scenario.long_capture else max(1, q_len)
            rows.append(padding_row(q_len, kv_len, self.scenario.pools))
        step = Step(rows=tuple(rows), bucket=bucket)
        tables = [
            np.full((bucket.rows, timeline.table_width(step)), timeline.pool.scratch_page)
            for timeline in self.inputs.timelines
        ]
        staged = self._stage(step, bucket, tables, [np.full(bucket.tokens, -1)] * len(tables))
        for tensors in staged.image.layers.values():
            for tensor in (tensors.q, tensors.k, tensors.v):
                tensor.fill_(0.5)
        return staged

    def _stage(self, step: Step, owner: object, tables: list[Ints], slots: list[Ints]) -> Staged:
        shape, dtype, shared = self._shape(step), self.inputs.dtype, self.scenario.shared_buffers
        owner = None if shared else owner
        if owner not in self._memory:
            layout = FrameLayout(self.scenario, self.capacity if shared else shape)
            self._memory[owner] = (layout, *layout.allocate(dtype, self.device))
        layout, ints, floats = self._memory[owner]

        q_lens, kv_lens, _ = row_columns(step)
        values = {"q_indptr": np.concatenate([[0], q_lens.cumsum()]), "kv_lens": kv_lens}
        for index, pool in enumerate(self.scenario.pools):
            span = pool.pages_per_block
            values[f"page_tables[{index}]"] = tables[index]
            values[f"block_tables[{index}]"] = tables[index][:, ::span] // span
            values[f"slots[{index}]"] = slots[index]
        for layer in self.inputs.layers if shape.mask_width else ():
            values[f"masks[{layer.id}]"] = step_mask(step, layer, shape.mask_width)
        host_ints = torch.full_like(ints, INT_CANARY, device=_CPU)
        for name, view in layout.metadata(host_ints, shape).items():
            view.copy_(torch.from_numpy(values[name]))
        image = layout.frame(self._upload(host_ints.numpy()), floats.clone(), shape)
        for tensors in image.layers.values():
            tensors.out.view(torch.int16).fill_(UNWRITTEN_BITS)

        frame = layout.frame(ints, floats, shape)
        return Staged(layout, shape, image, frame, self._batch(step, frame, tables), {}, {})

    def _batch(self, step: Step, frame: Frame, tables: list[Ints]) -> Batch:
        def by_pool(name: str) -> tuple[Tensor, ...]:
            return tuple(frame.metadata[f"{name}[{pool}]"] for pool in range(len(tables)))

        bucket = step.bucket
        masks = {each.id: frame.metadata.get(f"masks[{each.id}]") for each in self.inputs.layers}
        return Batch(
            rows=tuple(_as_shown(row, index, tables) for index, row in enumerate(step.rows)),
            bucket=bucket,
            max_q_len=bucket.max_q_len if bucket else max(row.q_len for row in step.rows),
            max_kv_len=self.limit if bucket else max(row.kv_len for row in step.rows),
            q_indptr=frame.metadata["q_indptr"],
            kv_lens=frame.metadata["kv_lens"],
            page_tables=by_pool("page_tables"),
            block_tables=by_pool("block_tables"),
            slots=by_pool("slots"),
            masks={layer: mask for layer, mask in masks.items() if mask is not None},
        )

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)


def _as_shown(row: Row, index: int, tables: list[Ints]) -> Row:
    """The host's copy names the same pages as the device's table, evicted entries included."""
    if not any(EVICTED in pages for pages in row.pages):
        return row
    shown = zip(tables, row.pages, strict=True)
    return replace(row, pages=tuple(tuple(t[index, : len(pages)].tolist()) for t, pages in shown))
