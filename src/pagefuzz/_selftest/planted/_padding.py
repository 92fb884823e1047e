"""Padding rows and tokens that disturb live ones."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import FOREIGN, MISWRITTEN, fault


@fault("padding-to-page-0", MISWRITTEN)
class PaddingToPage0(Base):
    """Sends padding tokens to slot 0, whether or not page 0 is the scratch page."""

    supports = replace(Base.supports, scratch_page=True)

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        super().append(layer, slots.clamp(min=0), k, v)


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


@fault("old-query-offsets", ["stale_metadata", "missed_keys"], steps=2, rows=3)
class OldQueryOffsets(Base):
    """A graph's padding rows keep a larger batch's query offsets, and zero a live row's output."""

    def start(self) -> None:
        self.offsets = {
            bucket: torch.zeros(bucket.rows + 1, dtype=torch.int32)
            for bucket in self.limits.buckets
        }

    def plan(self, batch: Batch) -> None:
        if batch.bucket:
            ends = [number + 2 for number, row in enumerate(batch.rows) if not row.is_padding]
            live = slice(max(ends, default=0))
            self.offsets[batch.bucket][live] = batch.q_indptr[live]
            batch = replace(batch, q_indptr=self.offsets[batch.bucket])
        super().plan(batch)


@fault("last-row-takes-padding-tokens", ["missed_keys", "saw_masked_keys", "wrong_query", *FOREIGN])
class LastRowTakesPaddingTokens(Base):
    """Ends the last row at the end of the query buffer, and not at `q_indptr[-1]`."""

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        *others, last = super().rows(args)
        yield from others
        yield last._replace(q_len=len(args.q) - last.start)
