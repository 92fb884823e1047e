"""The mistakes of five public reports. Most are glue, which goes on real kernels and on `Base`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import (
    FOREIGN,
    MISPLACED,
    MISWRITTEN,
    SCRATCH,
    STALE_LENGTHS,
    WIDER_MASK,
    WRONG_PAGES,
    fault,
    patch,
)
from pagefuzz._selftest.planted._chunked import CHUNKED, CHUNKED_MLA, ChunkedContext
from pagefuzz._selftest.planted._glue import FA3, FLASHINFER, Glue
from pagefuzz.backends._launch import launch
from pagefuzz.scenario import Row

WINDOWS = {"window": True}
# Past heads of 64, FA3 has a defect of its own with windows: `fa3-window-sees-future-key`.
_FA3_WINDOWS = {**WINDOWS, "head_dims": [64]}
WIDER_WINDOW = (*WIDER_MASK, *FOREIGN)
LOG_BASE, LSE_LAYOUT = ("wrong_merge", "lse_base_2"), ("wrong_merge", "misplaced_lse")


@fault("rtp-llm-980", MISWRITTEN, steps=2, supports=SCRATCH)
@fault("rtp-llm-980-fa3", MISWRITTEN, steps=2, wraps=FA3, supports=SCRATCH)
class StaleAppend(Glue):
    """A graph's append refreshes only the live part of its page table and per-token buffers, so
    after the batch shrinks, padding tokens are written to live pages."""

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        spare = len(batch.rows)
        if not batch.bucket or batch.bucket not in self.kept:
            # Every token starts out in one more row, which names only the scratch page.
            pools = zip(batch.page_tables, self.model.pools, strict=True)
            self.kept[batch.bucket] = [
                torch.tensor([[spare, 0]] * len(batch.slots[0])),
                *(torch.full((spare + 1, t.shape[1]), pool.scratch_page) for t, pool in pools),
            ]
        token_positions, *tables = self.kept[batch.bucket]
        starts = accumulate((row.q_len for row in batch.rows), initial=0)
        for number, (row, start) in enumerate(zip(batch.rows, starts, strict=False)):
            if not row.is_padding:
                own = token_positions[start : start + row.q_len]
                own[:, 0], own[:, 1] = number, torch.arange(row.kv_len - row.q_len, row.kv_len)
                for table, pages in zip(tables, row.pages, strict=True):
                    table[number, : len(pages)] = torch.tensor(pages)
        self.token_positions, *self.tables = (
            self.upload(name, batch.bucket, values)
            for name, values in enumerate([token_positions, *tables])
        )

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        rows, positions = self.token_positions.unbind(1)
        size = self.model.pools[layer.pool].page_size
        pages = self.tables[layer.pool][rows, positions // size]
        for k_or_v, new in zip(self.caches[layer.id], (k, v), strict=True):
            k_or_v[pages, positions % size] = new


@fault("rtp-llm-980-flashinfer", MISWRITTEN, steps=2, wraps=FLASHINFER)
class StaleFlashInferAppend(StaleAppend):
    # The stale buffers go to FlashInfer's own append, with the table in CSR form.

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        token_positions, *tables = self.kept[batch.bucket]
        self.appends = []
        for pool, table in enumerate(tables):
            rows, width = table.shape
            indptr = torch.arange(rows + 1) * width
            last_page_lens = torch.full((rows,), self.model.pools[pool].page_size)
            lists = enumerate([*token_positions.unbind(1), table.flatten(), indptr, last_page_lens])
            self.appends.append([self.upload((pool, i), batch.bucket, t.int()) for i, t in lists])

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self._adapter().write(layer, k, v)


@fault("trtllm-17643-pool", WRONG_PAGES)
@fault("trtllm-17643-pool-fa3", WRONG_PAGES, wraps=FA3)
@fault("trtllm-17643-pool-flashinfer", [*WRONG_PAGES, *MISWRITTEN], wraps=FLASHINFER)
class PoolOfLayer0(Glue):
    """Takes the primary pool's page ids from the first layer, even if that one has no cache."""

    def plan(self, batch: Batch) -> None:
        given = self.model.layers[0].pool
        primary = next(layer.pool for layer in self.model.layers if layer.kv_heads)
        if given != primary:
            rows = [self._with_pages_of(row, given, primary) for row in batch.rows]
            batch = self.with_rows("primary", batch, rows)
        super().plan(batch)

    def _with_pages_of(self, row: Row, given: int, primary: int) -> Row:
        if row.is_padding:
            return row
        pages, own = list(row.pages), row.pages[primary]
        # Kept inside the pool, so that a real kernel reads wrong memory but never faults.
        ids = tuple(page % self.model.pools[primary].pages for page in row.pages[given])
        pages[primary] = ids[: len(own)] + own[len(ids) :]
        return msgspec.structs.replace(row, pages=tuple(pages))


@fault("atom-1412-lengths", STALE_LENGTHS)
@fault("atom-1412-lengths-fa3", STALE_LENGTHS, wraps=FA3)
class TemporaryLengths(Glue):
    """Each plan makes a new lengths tensor, but a graph is bound to the one of its capture."""

    def plan(self, batch: Batch) -> None:
        lengths = batch.kv_lens.clone()
        # Freed, the captured one could come to hold any number, and send a real kernel anywhere.
        self.kept.setdefault(batch.bucket, []).append(lengths)
        super().plan(replace(batch, kv_lens=lengths))


@fault("atom-1412-plan-flashinfer", STALE_LENGTHS, wraps=FLASHINFER)
class PlannedOnlyForCapture(Glue):
    """A graph's wrapper keeps the lengths and pages that it was planned with for its capture."""

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        if not self.batch.bucket or self.batch.is_capture:
            self._adapter().plan_wrapper(wrapper, layer, *arguments, **options)


@fault("atom-1412-table-fa3", ["stale_metadata", *MISPLACED], wraps=FA3)
class UnrefreshedTable(Glue):
    """Where a block spans several pages, a graph's table of pages is built only for its capture."""

    def plan(self, batch: Batch) -> None:
        if batch.bucket:
            pools = zip(batch.page_tables, self.model.pools, strict=True)
            built = tuple(t.clone() if pool.pages_per_block > 1 else t for t, pool in pools)
            batch = replace(batch, page_tables=self.kept.setdefault(batch.bucket, built))
        super().plan(batch)


@fault(
    "vllm-ascend-5704-log-base-flashinfer", LOG_BASE, q_len=2, wraps=FLASHINFER, supports=CHUNKED
)
class MergeInBase2(ChunkedContext):
    """Feeds the base-2 LSEs of context chunks to a merge that takes natural logs."""

    def lse_to_merge(self, lse: Tensor) -> Tensor:
        return lse / math.log(2)


@fault("vllm-ascend-5704-lse-layout-fa3", LSE_LAYOUT, q_len=2, wraps=FA3, supports=CHUNKED_MLA)
class MergeByHead(ChunkedContext):
    """Reads the `[heads, tokens]` LSEs of context chunks as `[tokens, heads]` to merge them."""

    def lse_to_merge(self, lse: Tensor) -> Tensor:
        # A padding token's LSE may be anything, and NaN from it would give the fault away.
        return lse.nan_to_num(0, 0, 0).T.reshape(lse.shape)


@fault("trtllm-16714-holes", WRONG_PAGES, kv_len=3)
class HolesClosed(Glue):
    """Drops evicted pages from a row's table, which shifts every later position."""

    def evicted_pages(self, row: Row, pool: int) -> int:
        return row.pages[pool].count(-1)

    def plan(self, batch: Batch) -> None:
        super().plan(self.with_rows("closed", batch, list(map(self._closed, batch.rows))))

    def _closed(self, row: Row) -> Row:
        pages = []
        for pool, own in enumerate(row.pages):
            evicted = self.evicted_pages(row, pool)
            pages.append(own[evicted:] + own[-1:] * evicted)
        return msgspec.structs.replace(row, pages=tuple(pages))


@fault("trtllm-16714-holes-fa3", WRONG_PAGES, kv_len=3, wraps=FA3, supports=_FA3_WINDOWS)
class PagesBehindWindowDropped(HolesClosed):
    """Drops the pages behind the window from a row's table, which shifts every later position."""

    def evicted_pages(self, row: Row, pool: int) -> int:
        layers = (layer for layer in self.model.layers if layer.kv_heads and layer.pool == pool)
        window = max(layer.window or row.kv_len for layer in layers)
        return max(0, row.kv_len - row.q_len + 1 - window) // self.model.pools[pool].page_size


@fault("trtllm-16714-window", WIDER_WINDOW, kv_len=2)
@fault("trtllm-16714-window-flashinfer", WIDER_WINDOW, kv_len=2, wraps=FLASHINFER, supports=WINDOWS)
class WindowAsLeftWindow(Glue):
    """Passes the window as the number of keys to the left of the query, which is one too many."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(replace(model, layers=tuple(map(_widened, model.layers))), cache, limits)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        return super().attend(_widened(layer), q, out)


def _widened(layer: Layer) -> Layer:
    return msgspec.structs.replace(layer, window=layer.window and layer.window + 1)


class LatentOnly(ChunkedContext, Base):
    """As in the report, only layers whose K and V differ in size are chunked."""

    supports = replace(Base.supports, **CHUNKED)

    def is_chunked(self, layer: Layer) -> bool:
        return super().is_chunked(layer) and layer.head_dim != layer.value_dim


@patch(Base.start)
def trtllm_17643_raises(self: Base) -> None:
    """Sizes its page indices by the first layer's cache, and raises if that layer has none."""
    self.kept["primary pages"] = len(self.cache[self.model.layers[0].id].k)


@fault("atom-1412-table", ["stale_metadata", *MISPLACED])
class Atom1412Table(UnrefreshedTable, Base):
    def is_padding(self, row: KernelRow) -> bool:
        # The captured table names the scratch page, and a real kernel would read it.
        return not row.kv_len


@fault("atom-1412-write", MISWRITTEN)
class Atom1412Write(Atom1412Table):
    """The append takes its pages from the same unrefreshed table, and writes the capture's."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        batch, size = self.batch, self.model.pools[layer.pool].page_size
        tokens, slots = torch.arange(len(k)), batch.slots[layer.pool]
        ends = batch.q_indptr[1:]
        rows = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
        positions = (batch.kv_lens[rows] - ends[rows] + tokens).where(slots >= 0, 0)
        pages = batch.page_tables[layer.pool][rows, positions // size]
        slots = (pages * size + positions % size).where(slots >= 0, -1)
        launch(self.append, layer, slots, k, v)


@fault("vllm-ascend-5704-log-base", LOG_BASE, q_len=2)
class VllmAscend5704LogBase(MergeInBase2, LatentOnly):
    pass


@fault("vllm-ascend-5704-lse-layout", LSE_LAYOUT, q_len=2)
class VllmAscend5704LseLayout(MergeByHead, LatentOnly):
    pass


@fault("vllm-ascend-5704-empty-chunk", ["wrong_merge"], rows=2, q_len=2)
class VllmAscend5704EmptyChunk(LatentOnly):
    """A context chunk that is empty for some rows and not for others is merged with an LSE of 0."""

    def lse_of_empty(self, rows: tuple[Row, ...]) -> float:
        return 0.0 if any(row.kv_len for row in rows) else -math.inf


@patch(Base.append, MISWRITTEN, supports=SCRATCH)
def trtllm_16714_write(self: Base, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Writes through an index of -1, which lands in the last page of the pool."""
    pool = self.model.pools[layer.pool]
    Base.append(self, layer, slots % (pool.pages * pool.page_size), k, v)
