"""A kernel that never ends, and uploads that race with the next plan."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Limits, Model
from pagefuzz._selftest.planted._base import Base, KernelRow, State
from pagefuzz._selftest.planted._catalog import MISPLACED, STALE_LENGTHS, patch
from pagefuzz._selftest.planted._glue import host_table
from pagefuzz.backends.tiled import Tiled


@patch(Base.empty_state, hangs=True, rows=2, q_len=2)
def keyless_tile_hangs(self: Base, row: KernelRow) -> State:
    """A row with several queries and no keys waits for a tile that never comes."""
    while row.q_len > 1 and not row.kv_len:
        time.sleep(1)
    return Base.empty_state(self, row)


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


@patch(Tiled.plan, STALE_LENGTHS, steps=2)
def pinned_lengths_race(self: PinnedUploads, batch: Batch) -> None:
    """The next plan rewrites the pinned lengths before this step's copy of them has run."""
    lengths = torch.tensor([row.kv_len for row in batch.rows])
    Tiled.plan(self, replace(batch, kv_lens=self.upload("lengths", lengths, self.limits.max_rows)))


@patch(Tiled.plan, ["stale_metadata", "saw_masked_keys", "counted_twice", *MISPLACED], steps=2)
def pinned_table_race(self: PinnedUploads, batch: Batch) -> None:
    """The next plan rewrites the pinned page table before this step's copy of it has run."""
    tables = []
    for index, pool in enumerate(self.pools):
        width = self.limits.max_kv_len // pool.page_size + pool.pages_per_block
        table = host_table(batch.rows, index, batch.page_tables[index].shape[1], pool.scratch_page)
        tables.append(self.upload(index, table, self.limits.max_rows * width))
    Tiled.plan(self, replace(batch, page_tables=tuple(tables)))
