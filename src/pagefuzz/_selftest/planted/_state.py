"""What an earlier call left behind is used for a later one."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs
from pagefuzz._selftest.planted._catalog import MISPLACED, fault


@fault("scale-cached-by-shape", ["wrong_scale"])
class ScaleCachedByShape(Base):
    """A layer gets the scale of the first layer that had the same shapes."""

    def start(self) -> None:
        self.scales: dict[object, float] = {}

    def key(self, layer: Layer) -> object:
        return (layer.q_heads, layer.kv_heads, layer.head_dim)

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        scale = self.scales.setdefault(self.key(layer), layer.scale)
        return super().prepare(msgspec.structs.replace(layer, scale=scale), q, out)


_SCALES_OF_THE_PROCESS: dict[object, float] = {}


@fault("scale-cached-by-process", ["wrong_scale"], steps=2)
class ScaleCachedByProcess(ScaleCachedByShape):
    """A layer gets the scale of the one with its id in an earlier model of the same process."""

    def start(self) -> None:
        self.scales = _SCALES_OF_THE_PROCESS

    def key(self, layer: Layer) -> object:
        return (super().key(layer), layer.id, self.model.dtype)


@fault("table-cached-by-lengths", ["stale_metadata", *MISPLACED], steps=2)
class TableCachedByLengths(Base):
    """An eager step with the same lengths as the one before it reuses that one's page tables."""

    def start(self) -> None:
        self.lengths: object = None

    def plan(self, batch: Batch) -> None:
        if not batch.bucket:
            lengths = [(row.q_len, row.kv_len) for row in batch.rows]
            if lengths != self.lengths:
                self.lengths, self.tables = lengths, tuple(map(torch.clone, batch.page_tables))
            batch = replace(batch, page_tables=self.tables)
        super().plan(batch)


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
