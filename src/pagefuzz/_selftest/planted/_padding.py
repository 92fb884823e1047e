"""Padding tokens, and rows without queries or keys, that disturb live ones."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import (
    FOREIGN,
    MISPLACED,
    MISWRITTEN,
    SCRATCH,
    WIDER_MASK,
    fault,
    patch,
)


@patch(Base.append, MISWRITTEN, supports=SCRATCH)
def padding_to_page_0(self: Base, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Sends padding tokens to slot 0, whether or not page 0 is the scratch page."""
    Base.append(self, layer, slots.clamp(min=0), k, v)


@fault("nan-in-scratch-page", ["nan_leak"])
class NanInScratchPage(Base):
    """Padding writes NaN to the scratch page, which a last tile of 32 loads if a table names it."""

    supports = replace(Base.supports, scratch_page=True, tolerates=())

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        super().append(layer, slots, k, v)
        if (slots < 0).any():
            self.cache[layer.id].v[self.model.pools[layer.pool].scratch_page, 0] = torch.nan

    def keys(self, row: KernelRow) -> Tensor:
        return row.arange(row.first_key, -(-row.kv_len // 32) * 32)


@patch(Base.plan, ["stale_metadata", "missed_keys"], steps=2, rows=3)
def old_query_offsets(self: Base, batch: Batch) -> None:
    """A graph's padding rows keep a larger batch's query offsets, and zero a live row's output."""
    if batch.bucket:
        offsets = self.kept.setdefault(batch.bucket, torch.zeros_like(batch.q_indptr))
        ends = [number + 2 for number, row in enumerate(batch.rows) if not row.is_padding]
        live = slice(max(ends, default=0))
        offsets[live] = batch.q_indptr[live]
        batch = replace(batch, q_indptr=offsets)
    Base.plan(self, batch)


@patch(Base.rows, ["missed_keys", "saw_masked_keys", "wrong_query", *FOREIGN])
def last_row_takes_padding_tokens(self: Base, args: KernelArgs) -> Iterator[KernelRow]:
    """Ends the last row at the end of the query buffer, and not at `q_indptr[-1]`."""
    *others, last = Base.rows(self, args)
    yield from others
    yield last._replace(q_len=len(args.q) - last.start)


@patch(Base.rows, ["unwritten"], rows=2)
def stops_at_empty_row(self: Base, args: KernelArgs) -> Iterator[KernelRow]:
    """Takes the first row with no queries and no context for the end of the batch."""
    for row in Base.rows(self, args):
        if not row.q_len and not row.kv_len:
            return
        yield row


@patch(Base.plan, rows=2)
def negative_context(self: Base, batch: Batch) -> None:
    """A prefill batch sizes a buffer by each row's context, and raises if that is negative."""
    if batch.max_q_len > 1:
        self.kept["contexts"] = [torch.empty(row.kv_len - row.q_len, 0) for row in batch.rows]
    Base.plan(self, batch)


@patch(Base.kernel, rows=2)
def lengths_clamped_in_place(self: Base, args: KernelArgs) -> None:
    """Raises lengths of 0 to 1 in the caller's own tensor."""
    Base.kernel(self, args)
    args.kv_lens.clamp_(min=1)


@patch(Base.rows, ["wrong_query", "unwritten", *WIDER_MASK, *MISPLACED], rows=2, q_len=2)
def decode_by_token_count(self: Base, args: KernelArgs) -> Iterator[KernelRow]:
    """Takes as many tokens as rows for decode, though an empty row may balance a long one."""
    decode = int(args.q_indptr[-1]) == len(args.kv_lens)
    for row in Base.rows(self, args):
        yield row._replace(start=row.number, q_len=1) if decode else row
