"""Wrong translations from a position to a page."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, Pair, State
from pagefuzz._selftest.planted._catalog import (
    MISPLACED,
    MISWRITTEN,
    WRONG_PAGES,
    patch,
)
from pagefuzz.backends._launch import launch


@patch(Base.locate, WRONG_PAGES, kv_len=2)
def block_size_as_page_size(self: Base, row: KernelRow, keys: Tensor) -> Pair:
    """A decode batch divides positions by the allocator's block size to find a table entry."""
    span = self.model.pools[row.layer.pool].pages_per_block if row.args.max_q_len == 1 else 1
    return row.pages[keys // (row.page_size * span)], keys % row.page_size


@patch(Base.locate, WRONG_PAGES, kv_len=2)
def blocks_of_3_pages(self: Base, row: KernelRow, keys: Tensor) -> Pair:
    """Finds a page within its block with a bit mask, as if every block held a power of two."""
    pages, slots = Base.locate(self, row, keys)
    span = self.model.pools[row.layer.pool].pages_per_block
    return pages // span * span + (keys // row.page_size & span - 1), slots


@patch(Base.locate, WRONG_PAGES, kv_len=3)
def page_size_by_shift(self: Base, row: KernelRow, keys: Tensor) -> Pair:
    """Finds a table entry with a shift, as if every page size were a power of two."""
    entries = (keys >> row.page_size.bit_length() - 1).clamp(max=len(row.pages) - 1)
    return row.pages[entries], keys % row.page_size


@patch(Base.plan, ["stale_metadata", *MISPLACED, "counted_twice"], steps=2)
def freed_page_still_named(self: Base, batch: Batch) -> None:
    """Only appends to a running request's table, so it misses a page that was replaced."""
    known, self.kept = self.kept, {}
    if not batch.bucket:
        batch = replace(batch, page_tables=tuple(map(torch.clone, batch.page_tables)))
        for number, row in enumerate(batch.rows):
            if row.is_padding:
                continue
            for pool, table in enumerate(batch.page_tables):
                named = known.get(row.request, row.pages)[pool][: table.shape[1]]
                table[number, : len(named)] = table.new_tensor(named)
            self.kept[row.request] = row.pages
    Base.plan(self, batch)


@patch(Base.attend_row, WRONG_PAGES, kv_len=8)
def contiguous_by_its_ends(self: Base, row: KernelRow) -> State:
    """Takes 8 or more pages for one run if the first and the last are the right distance apart."""
    first, last = int(row.pages[0]), int(row.pages[row.page_count - 1])
    if row.page_count >= 8 and last - first == row.page_count - 1:
        row = row._replace(pages=row.arange(first, last + 1))
    return Base.attend_row(self, row)


def _common_pages(one: KernelRow, other: KernelRow) -> int:
    count = min(one.page_count, other.page_count)
    return int((one.pages[:count] == other.pages[:count]).cumprod(0).sum())


@patch(Base.rows, MISPLACED, rows=3, kv_len=3)
def prefix_of_first_two_rows(self: Base, args: KernelArgs) -> Iterator[KernelRow]:
    """Gives the prefix that rows 0 and 1 share to every row that starts with the same page."""
    rows = list(Base.rows(self, args))
    usable = len(rows) > 2 and not args.layer.window and not self.is_padding(rows[0])
    shared = _common_pages(rows[0], rows[1]) if usable else 0
    for row in rows:
        if shared and _common_pages(rows[0], row):
            row = row._replace(pages=torch.cat([rows[0].pages[:shared], row.pages[shared:]]))
        yield row


@patch(Base.keys, ["counted_twice"], rows=2, kv_len=5)
def shared_page_counted_twice(self: Base, row: KernelRow) -> Tensor:
    """Where neighbours share 4 pages or more, the prefix pass and the row's own overlap by one."""
    keys = Base.keys(self, row)
    if not row.number or row.page_count <= 4 or row.layer.window:
        return keys
    before = row._replace(
        pages=row.args.table[row.number - 1], kv_len=int(row.args.kv_lens[row.number - 1])
    )
    shared = _common_pages(before, row)
    return torch.cat([keys, keys[keys // row.page_size == shared - 1]]) if shared >= 4 else keys


@patch(Base.write, MISWRITTEN, q_len=2, kv_len=2)
def draft_runs_off_its_page(self: Base, layer: Layer, k: Tensor, v: Tensor) -> None:
    """Writes up to 4 draft tokens to consecutive slots, even across the end of a page."""
    batch, pool = self.batch, self.model.pools[layer.pool]

    def kernel() -> None:
        slots = batch.slots[layer.pool].clone()
        for start, end in pairwise(batch.q_indptr.tolist()):
            if 1 < end - start <= 4 and slots[start] >= 0:
                run = slots[start] + torch.arange(end - start)
                slots[start:end] = run % (pool.pages * pool.page_size)
        self.append(layer, slots, k, v)

    launch(kernel)
