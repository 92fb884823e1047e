"""A kernel that never ends, and uploads that race with the next plan."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Limits, Model
from pagefuzz._selftest.planted._base import Base, KernelRow, State
from pagefuzz._selftest.planted._catalog import MISPLACED, fault
from pagefuzz._selftest.planted._glue import host_table
from pagefuzz.backends.tiled import Tiled


@fault("keyless-tile-hangs", hangs=True, rows=2, q_len=2)
class KeylessTileHangs(Base):
    """A row with several queries and no keys waits for a tile that never comes."""

    def empty_state(self, row: KernelRow) -> State:
        while row.q_len > 1 and not row.kv_len:
            time.sleep(1)
        return super().empty_state(row)


class PinnedUploads(Tiled):
    """Never waits for the device, and bounds its loops on the host, whatever it is sent."""

    supports = replace(Tiled.supports, devices=["cuda"])

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        self.device, self.limits = model.device, limits
        self.buffers: dict[object, tuple[Tensor, Tensor]] = {}

    def upload(self, name: object, values: Tensor, capacity: int) -> Tensor:
        """Through one pinned buffer, which is rewritten whether or not its last copy has run."""
        if name not in self.buffers:
            pinned = torch.zeros(capacity, dtype=torch.int32, pin_memory=self.device.type == "cuda")
            self.buffers[name] = (pinned, torch.zeros_like(pinned, device=self.device))
        pinned, static = (each[: values.numel()].view(values.shape) for each in self.buffers[name])
        return static.copy_(pinned.copy_(values), non_blocking=True)


@fault(
    "pinned-lengths-race",
    ["stale_metadata", "saw_masked_keys", "option_ignored", *MISPLACED],
    steps=2,
)
class PinnedLengthsRace(PinnedUploads):
    """The next plan rewrites the pinned lengths before this step's copy of them has run."""

    def plan(self, batch: Batch) -> None:
        lengths = torch.tensor([row.kv_len for row in batch.rows])
        super().plan(replace(batch, kv_lens=self.upload("lengths", lengths, self.limits.max_rows)))


@fault(
    "pinned-table-race", ["stale_metadata", "saw_masked_keys", "counted_twice", *MISPLACED], steps=2
)
class PinnedTableRace(PinnedUploads):
    """The next plan rewrites the pinned page table before this step's copy of it has run."""

    def plan(self, batch: Batch) -> None:
        tables = []
        for index, pool in enumerate(self.pools):
            width = self.limits.max_kv_len // pool.page_size + pool.pages_per_block
            used = batch.page_tables[index].shape[1]
            table = host_table(batch.rows, index, used, pool.scratch_page)
            tables.append(self.upload(index, table, self.limits.max_rows * width))
        super().plan(replace(batch, page_tables=tuple(tables)))
