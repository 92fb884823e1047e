"""Indices and offsets that outgrow their type or their buffer."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State
from pagefuzz._selftest.planted._catalog import MISPLACED, MISWRITTEN, WRONG_PAGES, fault

_ON_GPU = replace(Base.supports, devices=["cuda"], graphs=False)


def _wrapped(k_or_v: Tensor, pages: Tensor, bits: int) -> Tensor:
    """The page in which a page's offset lands once it has lost its high bits."""
    return pages.long() * k_or_v.stride(0) % (1 << bits) // k_or_v.stride(0)


@fault("page-id-in-15-bits", WRONG_PAGES)
class PageIdIn15Bits(Base):
    """Keeps 15 bits of a page id, so page 32768 is page 0."""

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return super().load(row, pages & 0x7FFF, slots)


@fault("page-offset-in-22-bits", WRONG_PAGES)
class PageOffsetIn22Bits(Base):
    """Page id times stride wraps at 2**22 elements: an int32 overflow at a size a CPU can hold."""

    bits = 22

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return super().load(row, _wrapped(row.args.cache.k, pages, self.bits), slots)


@fault("read-past-4-gib", WRONG_PAGES)
class ReadPast4GiB(PageOffsetIn22Bits):
    """Page id times stride wraps at 2**31 elements when it reads."""

    supports, bits = _ON_GPU, 31


@fault("write-past-4-gib", MISWRITTEN)
class WritePast4GiB(Base):
    """Page id times stride wraps at 2**31 elements when it appends."""

    supports, bits = _ON_GPU, 31

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        size = self.model.pools[layer.pool].page_size
        pages = _wrapped(self.cache[layer.id].k, slots // size, self.bits)
        super().append(layer, torch.where(slots < 0, -1, pages * size + slots % size), k, v)


@fault("row-in-8-bits", [*MISPLACED, "wrong_query"], rows=257)
class RowIn8Bits(Base):
    """Keeps 8 bits of the row number that selects a page table."""

    def attend_row(self, row: KernelRow) -> State:
        return super().attend_row(row._replace(pages=row.args.table[row.number & 0xFF]))


@fault("grid-of-1024-rows", ["unwritten"], rows=1025)
class GridOf1024Rows(Base):
    """Launches no more than 1024 rows."""

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        return (row for row in super().rows(args) if row.number < 1024)


@fault("table-of-4096-pages", WRONG_PAGES, kv_len=4097)
class TableOf4096Pages(Base):
    """Stages 4096 table entries, and uses the last of them for every later page."""

    def attend_row(self, row: KernelRow) -> State:
        return super().attend_row(row._replace(pages=row.pages[:4096]))


@fault("position-in-16-bits", WRONG_PAGES, kv_len=65537)
class PositionIn16Bits(Base):
    """Keeps 16 bits of a key's position, so key 65536 is key 0."""

    def locate(self, row: KernelRow, keys: Tensor) -> tuple[Tensor, Tensor]:
        return super().locate(row, keys & 0xFFFF)


@fault("append-of-2048-tokens", ["wrong_write"])
class AppendOf2048Tokens(Base):
    """Appends only the first 2048 tokens of a batch."""

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        super().append(layer, slots[:2048], k[:2048], v[:2048])
