"""Memory that a row does not own reaches its output."""

import os
import resource

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import FOREIGN, fault


@fault("tail-weighted-by-zero", ["nan_leak"])
class TailWeightedByZero(Base):
    """Loads the whole last page and gives its tail a weight of zero, which does not remove NaN."""

    def keys(self, row: KernelRow) -> Tensor:
        return row.arange(row.first_key, row.page_count * row.page_size)


@fault("last-tile-overread", FOREIGN, kv_len=319)
class LastTileOverread(Base):
    """Past 256 keys, decode takes a last tile of 63 keys for a full one."""

    def attend_row(self, row: KernelRow) -> State:
        if row.q_len == 1 and not row.layer.window and row.kv_len > 256 and row.kv_len % 64 == 63:
            row = row._replace(kv_len=row.kv_len + 1)
        return super().attend_row(row)


@fault("values-behind-window", ["nan_leak"], kv_len=2)
class ValuesBehindWindow(Base):
    """Loads V from the start of the window's first tile of 64, even from an evicted page."""

    def keys(self, row: KernelRow) -> Tensor:
        return row.arange(row.first_key // 64 * 64, row.kv_len)


@fault("prefetch-past-table")
class PrefetchPastTable(Base):
    """After a full last page it prefetches the next table entry, and aborts if that is -1."""

    def attend_row(self, row: KernelRow) -> State:
        following = row.pages[row.page_count : row.page_count + 1]
        if row.kv_len % row.page_size == 0 and (following < 0).any():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        return super().attend_row(row)


@fault("dirty-split-scratch", ["nan_leak"], kv_len=1025)
class DirtySplitScratch(Base):
    """Merges a power of two of splits of 512, and weights the unwritten ones' scratch by zero."""

    split = 512

    def merge(self, row: KernelRow, states: list[State]) -> State:
        unused = (1 << (len(states) - 1).bit_length()) - len(states)
        scratch = State(torch.empty_like(states[0].out), self.empty_state(row).lse)
        return merged(states + [scratch] * unused)
