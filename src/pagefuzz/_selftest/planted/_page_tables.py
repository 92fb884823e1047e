"""Wrong translations from a position to a page."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State
from pagefuzz._selftest.planted._catalog import MISPLACED, MISWRITTEN, WRONG_PAGES, fault
from pagefuzz.backends._launch import launch
from pagefuzz.scenario import Row


@fault("block-size-as-page-size", WRONG_PAGES, kv_len=2)
class BlockSizeAsPageSize(Base):
    """A decode batch divides positions by the allocator's block size to find a table entry."""

    def locate(self, row: KernelRow, keys: Tensor) -> tuple[Tensor, Tensor]:
        span = self.model.pools[row.layer.pool].pages_per_block if row.args.max_q_len == 1 else 1
        return row.pages[keys // (row.page_size * span)], keys % row.page_size


@fault("blocks-of-3-pages", WRONG_PAGES, kv_len=2)
class BlocksOf3Pages(Base):
    """Finds a page within its block with a bit mask, as if every block held a power of two."""

    def locate(self, row: KernelRow, keys: Tensor) -> tuple[Tensor, Tensor]:
        pages, slots = super().locate(row, keys)
        span = self.model.pools[row.layer.pool].pages_per_block
        return pages // span * span + (keys // row.page_size & span - 1), slots


@fault("page-size-by-shift", WRONG_PAGES, kv_len=3)
class PageSizeByShift(Base):
    """Finds a table entry with a shift, as if every page size were a power of two."""

    def locate(self, row: KernelRow, keys: Tensor) -> tuple[Tensor, Tensor]:
        entries = (keys >> row.page_size.bit_length() - 1).clamp(max=len(row.pages) - 1)
        return row.pages[entries], keys % row.page_size


@fault("freed-page-still-named", ["stale_metadata", *MISPLACED, "counted_twice"], steps=2)
class FreedPageStillNamed(Base):
    """Only appends to a running request's table, so it misses a page that was replaced."""

    def start(self) -> None:
        self.known: dict[int | None, Row] = {}

    def plan(self, batch: Batch) -> None:
        known, self.known = self.known, {}
        if not batch.bucket:
            batch = replace(batch, page_tables=tuple(map(torch.clone, batch.page_tables)))
            for number, row in enumerate(batch.rows):
                if row.is_padding:
                    continue
                for table, old in zip(
                    batch.page_tables, known.get(row.request, row).pages, strict=True
                ):
                    kept = old[: table.shape[1]]
                    table[number, : len(kept)] = table.new_tensor(kept)
                self.known[row.request] = row
        super().plan(batch)


@fault("contiguous-by-its-ends", WRONG_PAGES, kv_len=8)
class ContiguousByItsEnds(Base):
    """Takes 8 or more pages for one run if the first and the last are the right distance apart."""

    def attend_row(self, row: KernelRow) -> State:
        first, last = int(row.pages[0]), int(row.pages[row.page_count - 1])
        if row.page_count >= 8 and last - first == row.page_count - 1:
            row = row._replace(pages=row.arange(first, last + 1))
        return super().attend_row(row)


def _common_pages(one: KernelRow, other: KernelRow) -> int:
    count = min(one.page_count, other.page_count)
    return int((one.pages[:count] == other.pages[:count]).cumprod(0).sum())


@fault("prefix-of-first-two-rows", MISPLACED, rows=3, kv_len=3)
class PrefixOfFirstTwoRows(Base):
    """Gives the prefix that rows 0 and 1 share to every row that starts with the same page."""

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        rows = list(super().rows(args))
        usable = len(rows) > 2 and not args.layer.window and not self.is_padding(rows[0])
        shared = _common_pages(rows[0], rows[1]) if usable else 0
        for row in rows:
            if shared and _common_pages(rows[0], row):
                row = row._replace(pages=torch.cat([rows[0].pages[:shared], row.pages[shared:]]))
            yield row


@fault("shared-page-counted-twice", ["counted_twice"], rows=2, kv_len=5)
class SharedPageCountedTwice(Base):
    """Where neighbours share 4 pages or more, the prefix pass and the row's own overlap by one."""

    def keys(self, row: KernelRow) -> Tensor:
        keys = super().keys(row)
        if not row.number or row.page_count <= 4 or row.layer.window:
            return keys
        before = row._replace(
            pages=row.args.table[row.number - 1], kv_len=int(row.args.kv_lens[row.number - 1])
        )
        shared = _common_pages(before, row)
        return torch.cat([keys, keys[keys // row.page_size == shared - 1]]) if shared >= 4 else keys


@fault("draft-runs-off-its-page", MISWRITTEN, q_len=2, kv_len=2)
class DraftRunsOffItsPage(Base):
    """Writes up to 4 draft tokens to consecutive slots, even across the end of a page."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        batch, pool = self.batch, self.model.pools[layer.pool]

        def kernel() -> None:
            slots = batch.slots[layer.pool].clone()
            for start, end in pairwise(batch.q_indptr.tolist()):
                if 1 < end - start <= 4 and slots[start] >= 0:
                    run = slots[start] + torch.arange(end - start)
                    slots[start:end] = run % (pool.pages * pool.page_size)
            self.append(layer, slots, k, v)

        launch(kernel)
