"""Indices and offsets that outgrow their type or their buffer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, Pair, State
from pagefuzz._selftest.planted._catalog import (
    MISPLACED,
    MISWRITTEN,
    WRONG_PAGES,
    patch,
)

_ON_GPU = {"devices": ["cuda"], "graphs": False}


def _wrapped(k_or_v: Tensor, pages: Tensor, bits: int) -> Tensor:
    """The page in which a page's offset lands once it has lost its high bits."""
    return pages.long() * k_or_v.stride(0) % (1 << bits) // k_or_v.stride(0)


@patch(Base.load, WRONG_PAGES)
def page_id_in_15_bits(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Keeps 15 bits of a page id, so page 32768 is page 0."""
    return Base.load(self, row, pages & 0x7FFF, slots)


@patch(Base.load, WRONG_PAGES)
def page_offset_in_22_bits(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Page id times stride wraps at 2**22 elements: an int32 overflow at a size a CPU can hold."""
    return Base.load(self, row, _wrapped(row.args.cache.k, pages, 22), slots)


@patch(Base.load, WRONG_PAGES, supports=_ON_GPU)
def read_past_4_gib(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Page id times stride wraps at 2**31 elements when it reads."""
    return Base.load(self, row, _wrapped(row.args.cache.k, pages, 31), slots)


@patch(Base.append, MISWRITTEN, supports=_ON_GPU)
def write_past_4_gib(self: Base, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Page id times stride wraps at 2**31 elements when it appends."""
    size = self.model.pools[layer.pool].page_size
    pages = _wrapped(self.cache[layer.id].k, slots // size, 31)
    Base.append(self, layer, torch.where(slots < 0, -1, pages * size + slots % size), k, v)


@patch(Base.attend_row, [*MISPLACED, "wrong_query"], rows=257)
def row_in_8_bits(self: Base, row: KernelRow) -> State:
    """Keeps 8 bits of the row number that selects a page table."""
    return Base.attend_row(self, row._replace(pages=row.args.table[row.number & 0xFF]))


@patch(Base.rows, ["unwritten"], rows=1025)
def grid_of_1024_rows(self: Base, args: KernelArgs) -> Iterator[KernelRow]:
    """Launches no more than 1024 rows."""
    return (row for row in Base.rows(self, args) if row.number < 1024)


@patch(Base.attend_row, WRONG_PAGES, kv_len=4097)
def table_of_4096_pages(self: Base, row: KernelRow) -> State:
    """Stages 4096 table entries, and uses the last of them for every later page."""
    return Base.attend_row(self, row._replace(pages=row.pages[:4096]))


@patch(Base.locate, WRONG_PAGES, kv_len=65537)
def position_in_16_bits(self: Base, row: KernelRow, keys: Tensor) -> Pair:
    """Keeps 16 bits of a key's position, so key 65536 is key 0."""
    return Base.locate(self, row, keys & 0xFFFF)


@patch(Base.append, ["wrong_write"])
def append_of_2048_tokens(self: Base, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Appends only the first 2048 tokens of a batch."""
    Base.append(self, layer, slots[:2048], k[:2048], v[:2048])
