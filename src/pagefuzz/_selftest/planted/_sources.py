"""Reconstructions of five public reports, on the base backend."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import MISPLACED, MISWRITTEN, WRONG_PAGES, Family, fault
from pagefuzz._selftest.planted._chunked import CHUNK_KNOB, ChunkedContext
from pagefuzz._selftest.planted._wrong_glue import (
    STALE_LENGTHS,
    WIDER_WINDOW,
    HolesClosed,
    MergeByHead,
    MergeInBase2,
    PoolOfLayer0,
    StaleAppend,
    TemporaryLengths,
    UnrefreshedTable,
    WindowAsLeftWindow,
)
from pagefuzz.scenario import Row


class LatentOnly(ChunkedContext):
    """As in the report, only layers whose K and V differ in size are chunked."""

    def is_chunked(self, layer: Layer) -> bool:
        return super().is_chunked(layer) and layer.head_dim != layer.value_dim


_CHUNKED = replace(Base.supports, knobs=CHUNK_KNOB)


@fault("rtp-llm-980", Family.SOURCES, MISWRITTEN, steps=2)
class RtpLlm980(StaleAppend, Base):
    supports = replace(Base.supports, scratch_page=True)


@fault("trtllm-17643-raises", Family.SOURCES)
class Trtllm17643Raises(Base):
    """Sizes its page indices by the first layer's cache, and raises if that layer has none."""

    def start(self) -> None:
        self.primary_pages = len(self.cache[self.model.layers[0].id].k)


@fault("trtllm-17643-pool", Family.SOURCES, WRONG_PAGES)
class Trtllm17643Pool(PoolOfLayer0, Base):
    pass


@fault("atom-1412-lengths", Family.SOURCES, STALE_LENGTHS)
class Atom1412Lengths(TemporaryLengths, Base):
    pass


@fault("atom-1412-table", Family.SOURCES, ["stale_metadata", *MISPLACED])
class Atom1412Table(UnrefreshedTable, Base):
    def is_padding(self, row: KernelRow) -> bool:
        # The captured table names the scratch page, and a real kernel would read it.
        return not row.kv_len


@fault("atom-1412-write", Family.SOURCES, MISWRITTEN)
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
        self.launch(partial(self.append, layer, slots, k, v), k)


@fault("vllm-ascend-5704-log-base", Family.SOURCES, ["wrong_merge", "lse_base_2"], q_len=2)
class VllmAscend5704LogBase(MergeInBase2, LatentOnly, Base):
    supports = _CHUNKED


@fault("vllm-ascend-5704-lse-layout", Family.SOURCES, ["wrong_merge", "misplaced_lse"], q_len=2)
class VllmAscend5704LseLayout(MergeByHead, LatentOnly, Base):
    supports = _CHUNKED


@fault("vllm-ascend-5704-empty-chunk", Family.SOURCES, ["wrong_merge"], rows=2, q_len=2)
class VllmAscend5704EmptyChunk(LatentOnly, Base):
    """A context chunk that is empty for some rows and not for others is merged with an LSE of 0."""

    supports = _CHUNKED

    def lse_of_empty(self, rows: tuple[Row, ...]) -> float:
        return 0.0 if any(row.kv_len for row in rows) else -math.inf


@fault("trtllm-16714-holes", Family.SOURCES, WRONG_PAGES, kv_len=3)
class Trtllm16714Holes(HolesClosed, Base):
    pass


@fault("trtllm-16714-write", Family.SOURCES, MISWRITTEN)
class Trtllm16714Write(Base):
    """Writes through an index of -1, which lands in the last page of the pool."""

    supports = replace(Base.supports, scratch_page=True)

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        pool = self.model.pools[layer.pool]
        super().append(layer, slots % (pool.pages * pool.page_size), k, v)


@fault("trtllm-16714-window", Family.SOURCES, WIDER_WINDOW, kv_len=2)
class Trtllm16714Window(WindowAsLeftWindow, Base):
    pass
