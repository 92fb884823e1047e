"""Reconstructions of five public reports, on the base backend."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted import _wrong_glue as glue
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import MISPLACED, MISWRITTEN, WRONG_PAGES, fault
from pagefuzz._selftest.planted._chunked import CHUNKED, ChunkedContext
from pagefuzz.backends._launch import launch
from pagefuzz.scenario import Row


class LatentOnly(ChunkedContext, Base):
    """As in the report, only layers whose K and V differ in size are chunked."""

    supports = replace(Base.supports, **CHUNKED)

    def is_chunked(self, layer: Layer) -> bool:
        return super().is_chunked(layer) and layer.head_dim != layer.value_dim


@fault("rtp-llm-980", MISWRITTEN, steps=2)
class RtpLlm980(glue.StaleAppend, Base):
    supports = replace(Base.supports, scratch_page=True)


@fault("trtllm-17643-raises")
class Trtllm17643Raises(Base):
    """Sizes its page indices by the first layer's cache, and raises if that layer has none."""

    def start(self) -> None:
        self.primary_pages = len(self.cache[self.model.layers[0].id].k)


@fault("trtllm-17643-pool", WRONG_PAGES)
class Trtllm17643Pool(glue.PoolOfLayer0, Base):
    pass


@fault("atom-1412-lengths", glue.STALE_LENGTHS)
class Atom1412Lengths(glue.TemporaryLengths, Base):
    pass


@fault("atom-1412-table", ["stale_metadata", *MISPLACED])
class Atom1412Table(glue.UnrefreshedTable, Base):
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


@fault("vllm-ascend-5704-log-base", glue.LOG_BASE, q_len=2)
class VllmAscend5704LogBase(glue.MergeInBase2, LatentOnly):
    pass


@fault("vllm-ascend-5704-lse-layout", glue.LSE_LAYOUT, q_len=2)
class VllmAscend5704LseLayout(glue.MergeByHead, LatentOnly):
    pass


@fault("vllm-ascend-5704-empty-chunk", ["wrong_merge"], rows=2, q_len=2)
class VllmAscend5704EmptyChunk(LatentOnly):
    """A context chunk that is empty for some rows and not for others is merged with an LSE of 0."""

    def lse_of_empty(self, rows: tuple[Row, ...]) -> float:
        return 0.0 if any(row.kv_len for row in rows) else -math.inf


@fault("trtllm-16714-holes", WRONG_PAGES, kv_len=3)
class Trtllm16714Holes(glue.HolesClosed, Base):
    pass


@fault("trtllm-16714-write", MISWRITTEN)
class Trtllm16714Write(Base):
    """Writes through an index of -1, which lands in the last page of the pool."""

    supports = replace(Base.supports, scratch_page=True)

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        pool = self.model.pools[layer.pool]
        super().append(layer, slots % (pool.pages * pool.page_size), k, v)


@fault("trtllm-16714-window", glue.WIDER_WINDOW, kv_len=2)
class Trtllm16714Window(glue.WindowAsLeftWindow, Base):
    pass
