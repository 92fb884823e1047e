"""Lays out every step and every graph capture on the device before the backend runs."""

from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.masks import step_mask
from pagefuzz._data.timeline import row_columns
from pagefuzz._data.tokens import Ints
from pagefuzz._data.upload import upload
from pagefuzz._harness.caches import Write
from pagefuzz._harness.frames import FLOAT_CANARY, UNWRITTEN_BITS, Frame, FrameLayout, Shape
from pagefuzz.backends._protocol import Batch, Limits, Model
from pagefuzz.scenario import Bucket, Row, Scenario, Step, Supports
from pagefuzz.scenario._geometry import (
    buckets,
    buffer_tokens,
    context_limit,
    is_masked,
    live_rows,
    longest_context,
    padding_row,
)
from pagefuzz.scenario._types import EVICTED


@dataclass(frozen=True)
class Staged:
    """`image` is copied into `frame`, which is what the backend sees."""

    shape: Shape
    image: Frame
    frame: Frame
    batch: Batch
    loads: dict[int, Write]
    appends: dict[int, Write]

    def refresh(self) -> None:
        self.frame.ints.copy_(self.image.ints)
        self.frame.floats.copy_(self.image.floats)


class Stage:
    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.inputs, self.scenario, self.device = inputs, inputs.scenario, device
        self.limit = context_limit(self.scenario)
        self.capacity = Shape.covering([self._shape(step) for step in self.scenario.steps])
        self._memory: dict[object, tuple[FrameLayout, Tensor, Tensor]] = {}
        self.captures = {bucket: self._capture(bucket) for bucket in buckets(self.scenario)}
        self.steps = [self._step(index) for index in range(len(self.scenario.steps))]
        self._copy_tokens()
        for pool in range(len(self.scenario.pools)):
            self._add_writes(pool)

    def model(self, supports: Supports) -> Model:
        scenario, knobs = self.scenario, supports.knobs.items()
        return Model(
            dtype=self.inputs.dtype,
            device=self.device,
            layers=scenario.layers,
            pools=scenario.pools,
            knobs={name: scenario.knobs.get(name, values[0]) for name, values in knobs},
        )

    def limits(self) -> Limits:
        return Limits(
            max_rows=self.capacity.rows,
            max_tokens=self.capacity.tokens,
            max_kv_len=self.limit,
            buckets=tuple(self.captures),
        )

    def tails(self, step: Step) -> list[tuple[Tensor, ...]]:
        """For each pool, the pages and offsets of `tail_slots`."""
        return [
            tuple(map(self._upload, np.divmod(tail_slots(self.scenario, step, n), pool.page_size)))
            for n, pool in enumerate(self.scenario.pools)
        ]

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
        return self._stage(step, step.bucket or index, [state.table for state in states], slots)

    def _copy_tokens(self) -> None:
        images, sources = list[Tensor](), list[Tensor]()
        for staged, calls in zip(self.steps, self.inputs.calls, strict=True):
            for layer, call in calls.items():
                images += staged.image.layers[layer][:3]
                sources += (call.q, call.k, call.v)
        torch._foreach_copy_(images, sources)

    def _add_writes(self, pool: int) -> None:
        timeline = self.inputs.timelines[pool]
        lives = [np.flatnonzero(state.written_cells >= 0) for state in timeline.steps]
        cells = [
            part
            for state, live in zip(timeline.steps, lives, strict=True)
            for part in (state.loaded_cells, state.written_cells[live])
        ]
        places = np.divmod(timeline.slots[np.concatenate(cells)], timeline.pool.page_size)
        pages, slots = (self._upload(each).split_with_sizes([*map(len, cells)]) for each in places)
        owners = [e.id for e in self.inputs.layers if e.pool == pool and e.shares_cache is None]
        stored = {id: [half.to(self.device) for half in self.inputs.stored[id]] for id in owners}
        for index, (staged, state) in enumerate(zip(self.steps, timeline.steps, strict=True)):
            live, start = lives[index], state.written.start
            # Padding mostly comes last, and then a view will do.
            is_prefix = live[-1] == len(live) - 1
            new = slice(start, start + len(live)) if is_prefix else self._upload(start + live)
            for layer, (k, v) in stored.items():
                old, load, append = state.loaded, 2 * index, 2 * index + 1
                staged.loads[layer] = Write(pages[load], slots[load], k[old], v[old])
                staged.appends[layer] = Write(pages[append], slots[append], k[new], v[new])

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
            ints = torch.empty(layout.int_size, dtype=torch.int32, device=self.device)
            self._memory[owner] = (layout, ints, ints.new_empty(layout.float_size, dtype=dtype))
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
        packed = self._upload(layout.packed(shape, values))
        image = Frame(layout, shape, packed, torch.full_like(floats, FLOAT_CANARY))
        for tensors in image.layers.values():
            tensors.out.view(torch.int16).fill_(UNWRITTEN_BITS)

        frame = Frame(layout, shape, ints, floats)
        return Staged(shape, image, frame, self._batch(step, frame, tables), {}, {})

    def _batch(self, step: Step, frame: Frame, tables: list[Ints]) -> Batch:
        def by_pool(name: str) -> tuple[Tensor, ...]:
            return tuple(frame.metadata[f"{name}[{pool}]"] for pool in range(len(tables)))

        bucket = step.bucket
        masks = {each.id: frame.metadata.get(f"masks[{each.id}]") for each in self.inputs.layers}
        return Batch(
            rows=tuple(_as_shown(row, index, tables) for index, row in enumerate(step.rows)),
            bucket=bucket,
            is_capture=not live_rows(step),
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


def tail_slots(scenario: Scenario, step: Step, pool: int) -> Ints:
    """Those past each live row's context in its last page, which no other row of the step names."""
    size = scenario.pools[pool].page_size
    ends = ((row.pages[pool][-1] * size, row.kv_len % size or size) for row in live_rows(step))
    return np.concatenate([np.arange(start + used, start + size) for start, used in ends])


def _as_shown(row: Row, index: int, tables: list[Ints]) -> Row:
    """The host's copy names the same pages as the device's table, evicted entries included."""
    if not any(EVICTED in pages for pages in row.pages):
        return row
    shown = zip(tables, row.pages, strict=True)
    return replace(row, pages=tuple(tuple(t[index, : len(pages)].tolist()) for t, pages in shown))
