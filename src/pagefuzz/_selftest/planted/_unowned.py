"""Memory that a row does not own reaches its output."""

import os
import resource

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import FOREIGN, patch


@patch(Base.keys, ["nan_leak"])
def tail_weighted_by_zero(self: Base, row: KernelRow) -> Tensor:
    """Loads the whole last page and gives its tail a weight of zero, which does not remove NaN."""
    return row.arange(row.first_key, row.page_count * row.page_size)


@patch(Base.attend_row, FOREIGN, kv_len=319)
def last_tile_overread(self: Base, row: KernelRow) -> State:
    """Past 256 keys, decode takes a last tile of 63 keys for a full one."""
    if row.q_len == 1 and not row.layer.window and row.kv_len > 256 and row.kv_len % 64 == 63:
        row = row._replace(kv_len=row.kv_len + 1)
    return Base.attend_row(self, row)


@patch(Base.keys, ["nan_leak"], kv_len=2)
def values_behind_window(self: Base, row: KernelRow) -> Tensor:
    """Loads V from the start of the window's first tile of 64, even from an evicted page."""
    return row.arange(row.first_key // 64 * 64, row.kv_len)


@patch(Base.attend_row)
def prefetch_past_table(self: Base, row: KernelRow) -> State:
    """After a full last page it prefetches the next table entry, and aborts if that is -1."""
    following = row.pages[row.page_count : row.page_count + 1]
    if row.kv_len % row.page_size == 0 and (following < 0).any():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return Base.attend_row(self, row)


@patch(Base.merge, ["nan_leak"], kv_len=1025, split=512)
def dirty_split_scratch(self: Base, row: KernelRow, states: list[State]) -> State:
    """Merges a power of two of splits of 512, and weights the unwritten ones' scratch by zero."""
    unused = (1 << (len(states) - 1).bit_length()) - len(states)
    scratch = State(torch.empty_like(states[0].out), self.empty_state(row).lse)
    return merged(states + [scratch] * unused)
