"""What an earlier call left behind is used for a later one."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base
from pagefuzz._selftest.planted._catalog import MISPLACED, fault, patch


@patch(Base.layer_to_run, ["wrong_scale"])
def scale_cached_by_shape(self: Base, layer: Layer) -> Layer:
    """A layer gets the scale of the first layer that had the same shapes."""
    key = (layer.q_heads, layer.kv_heads, layer.head_dim)
    return msgspec.structs.replace(layer, scale=self.kept.setdefault(key, layer.scale))


_SCALES_OF_THE_PROCESS: dict[object, float] = {}


@patch(Base.layer_to_run, ["wrong_scale"], steps=2)
def scale_cached_by_process(self: Base, layer: Layer) -> Layer:
    """A layer gets the scale of the one with its id in an earlier model of the same process."""
    key = (layer.q_heads, layer.kv_heads, layer.head_dim, layer.id, self.model.dtype)
    return msgspec.structs.replace(layer, scale=_SCALES_OF_THE_PROCESS.setdefault(key, layer.scale))


@patch(Base.plan, ["stale_metadata", *MISPLACED], steps=2)
def table_cached_by_lengths(self: Base, batch: Batch) -> None:
    """An eager step with the same lengths as the one before it reuses that one's page tables."""
    if not batch.bucket:
        lengths = tuple((row.q_len, row.kv_len) for row in batch.rows)
        if lengths not in self.kept:
            self.kept = {lengths: tuple(map(torch.clone, batch.page_tables))}
        batch = replace(batch, page_tables=self.kept[lengths])
    Base.plan(self, batch)


@fault("rejected-draft-kept", ["wrong_write"], steps=2)
class RejectedDraftKept(Base):
    """Skips positions that it wrote for a request one step ago, though they were rolled back."""

    def start(self) -> None:
        self.written: dict[int | None, range] = {}
        self.skipped = torch.zeros(self.limits.max_tokens, dtype=torch.bool)

    def plan(self, batch: Batch) -> None:
        new = [(row.request, range(row.kv_len - row.q_len, row.kv_len)) for row in batch.rows]
        again = [at in self.written.get(request, ()) for request, span in new for at in span]
        self.skipped[: len(again)] = torch.tensor(again, dtype=torch.bool)
        self.written = dict(new)
        super().plan(batch)

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        super().append(layer, slots.masked_fill(self.skipped[: len(slots)], -1), k, v)
