"""One call of a recorded run: what the kernel was given, and what it returned."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz._data.selections import selected_by
from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.variant import Flags, as_floats
from pagefuzz._harness.recording import Recording
from pagefuzz.oracle import Reference
from pagefuzz.oracle._batched import evaluate
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer, Row
from pagefuzz.scenario._features import features_of
from pagefuzz.scenario._geometry import cache_owner

_RECENT_STEPS = 3
# Tensor elements past which the whole call is not computed again.
_LARGEST_CALL = 2**25


class EarlierBatch(NamedTuple):
    when: str
    rows: tuple[Row, ...]
    q: Tensor
    table: Ints
    mask: Tensor | None


class RecordedCall:
    def __init__(self, run: Recording, step: int, layer: Layer) -> None:
        self._stage, self.step, self.layer = run.stage, step, layer
        self.scenario, self.supports, self.device = run.scenario, run.supports, run.device
        self.inputs, self.cache = run.stage.inputs.on_cpu, run.caches[cache_owner(layer)]
        self.timeline = self.inputs.timelines[layer.pool]
        self.pool, self.table = self.timeline.pool, self.timeline.table(step)
        self.rows = self.scenario.steps[step].rows
        self.q_lens, self.kv_lens = np.array([(row.q_len, row.kv_len) for row in self.rows]).T
        self.ends: Ints = self.q_lens.cumsum()
        self.starts: Ints = self.ends - self.q_lens
        staged = run.stretch.staged[step - run.stretch.steps.start]
        self.q, self.strided_q = self._queries(step), staged.image.layers[layer.id].q
        self.mask: Flags | None = run.stage.mask(step, layer)
        self.out = run.observed[step].out(layer.id).cpu()
        lse = run.observed[step].lses.get(layer.id)
        is_judged = all(feature.judges_lse for feature in features_of(layer))
        self.lse = as_floats(lse) if lse is not None and is_judged else None
        self.slot_elements = layer.kv_heads * (layer.head_dim + layer.value_dim)

    @cached_property
    def earlier_batches(self) -> list[EarlierBatch]:
        """Those whose metadata a backend is likeliest to have kept."""
        stage, layer, before = self._stage, self.layer, range(self.step)
        bucket = self.scenario.steps[self.step].bucket
        alike = [step for step in before if len(self.scenario.steps[step].rows) == len(self.rows)]
        steps = [*before[::-1][:_RECENT_STEPS], *alike[:1], *alike[-1:], *before[:1]]
        batches = []
        if bucket:
            image, rows = stage.captures[bucket].image, stage.captures[bucket].batch.rows
            table = image.metadata[f"page_tables[{layer.pool}]"].cpu().long().numpy()
            q, mask = image.layers[layer.id].q, image.metadata.get(f"masks[{layer.id}]")
            batches.append(EarlierBatch("at capture", rows, q, table, mask))
        for step in dict.fromkeys(steps):
            rows, flags = self.scenario.steps[step].rows, stage.mask(step, layer)
            mask = None if flags is None else torch.from_numpy(flags)
            q, table = self._queries(step), self.timeline.table(step)
            batches.append(EarlierBatch(f"of step {step}", rows, q, table, mask))
        return batches

    def _queries(self, step: int) -> Tensor:
        return self.inputs.queries(self.layer, self.inputs.rows.tokens(range(step, step + 1)))

    def selected(self, step: int) -> NDArray[np.int32]:
        rows = self.inputs.rows
        return selected_by(rows, self.layer, rows.tokens(range(step, step + 1)))

    def reference(self) -> Reference | None:
        """For the whole call, if that is cheap enough."""
        layer, inputs = self.layer, self.inputs
        keys = self.kv_lens - key_range(layer, self.kv_lens - self.q_lens, self.kv_lens)[0]
        cost = (keys * (self.q_lens * layer.q_heads * 16 + self.slot_elements)).sum()
        if max(cost, self.kv_lens.sum() * self.slot_elements) > _LARGEST_CALL:
            return None
        call = inputs.oracle_call(
            layer, inputs.rows.tokens(range(self.step, self.step + 1)), self.q
        )
        return evaluate(call, self.supports)

    def row_of(self, token: int) -> int:
        return int(np.searchsorted(self.ends, token, side="right"))

    def held_pages(self, row: int) -> Ints:
        """Unlike its row of the table, this ends with the context and marks evicted pages."""
        return np.array(self.rows[row].pages[self.layer.pool])

    def name(self, token: int, head: int) -> str:
        row = self.row_of(token)
        if row == len(self.rows):
            return f"padding token {token}, head {head}"
        query = f", query {token - self.starts[row]}" if self.q_lens[row] > 1 else ""
        return f"row {row}{query}, head {head}"

    def slots_of(self, pages: Ints, positions: Ints) -> Ints:
        """An entry of -1 names the last page, as it does when PyTorch indexes with it."""
        entries, offsets = np.divmod(positions, self.pool.page_size)
        named: Ints = pages[entries.clip(0, len(pages) - 1)] % self.pool.pages
        slots: Ints = named * self.pool.page_size + offsets
        return slots

    def tokens_in(self, slots: Ints) -> Ints:
        return self.timeline.tokens_at(self.step, slots)

    def vectors_in(self, slots: Ints, layer: Layer | None = None) -> tuple[Tensor, Tensor]:
        """(keys, values), each `[slots, kv_heads, dim]`."""
        return self.inputs.vectors[(layer or self.layer).id].pair(self.tokens_in(slots))
