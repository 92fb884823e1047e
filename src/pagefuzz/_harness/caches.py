"""A layer's cache in guarded memory, beside a twin that only correct writes reach."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.tokens import DECOY_PERIOD, decoy_ids
from pagefuzz._data.vectors import Vectors
from pagefuzz._harness.frames import FLOAT_CANARY, aligned
from pagefuzz.backends._protocol import KVCache
from pagefuzz.oracle._cache import differs, store
from pagefuzz.scenario import Layer, Pool
from pagefuzz.scenario._geometry import page_strides

_LARGEST_GUARD = 2**18
_FILL_ELEMENTS = 2**26


class Write(NamedTuple):
    """`k` and `v` are as the cache holds them."""

    pages: Tensor
    slots: Tensor
    k: Tensor
    v: Tensor


class GuardedCache:
    def __init__(self, vectors: Vectors, pool: Pool, device: torch.device) -> None:
        self.vectors, self.layer, self.pool = vectors, vectors.layer, pool
        self._placements, size = _placements(self.layer, pool)
        self.memory = torch.zeros(size, dtype=vectors.cache_dtype, device=device)
        canary = min(FLOAT_CANARY, torch.finfo(vectors.cache_dtype).max)
        self.expected_memory = torch.full_like(self.memory, canary)
        self.actual, self.expected = self.views(self.memory), self.views(self.expected_memory)

    def views(self, memory: Tensor) -> KVCache:
        return KVCache(*(memory.as_strided(*placement) for placement in self._placements))

    def fill(self, with_nan: bool) -> None:
        """Puts junk in every slot, which also erases what graph captures wrote."""
        size = self.pool.page_size
        period = decoy_ids(np.arange(min(DECOY_PERIOD, self.pool.pages * size)))
        vectors = self.vectors
        halves = () if with_nan else vectors.stored(vectors.keys(period), vectors.values(period))
        for half, cache in enumerate(self.expected):
            if with_nan:
                cache.fill_(torch.nan)
                continue
            decoys = halves[half].to(cache.device)
            if len(period) < DECOY_PERIOD:
                cache.copy_(decoys.reshape(cache.shape))
                continue
            stride = max(1, _FILL_ELEMENTS // cache[0].numel())
            for start in range(0, self.pool.pages, stride):
                pages = cache[start : start + stride]
                slots = torch.arange(start * size, (start + len(pages)) * size, device=cache.device)
                pages.copy_(decoys.index_select(0, slots % DECOY_PERIOD).view(pages.shape))
        self.memory.copy_(self.expected_memory)

    def expect(self, write: Write) -> None:
        self._store(self.expected, write)

    def write(self, write: Write) -> None:
        self._store(self.actual, write)
        self._store(self.expected, write)

    def _store(self, cache: KVCache, write: Write) -> None:
        store(cache.k, write.pages, write.slots, write.k)
        store(cache.v, write.pages, write.slots, write.v)

    def forgive_scratch_page(self) -> None:
        for expected, actual in zip(self.expected, self.actual, strict=True):
            expected[self.pool.scratch_page] = actual[self.pool.scratch_page]

    def is_wrong(self) -> Tensor:
        return differs(self.memory, self.expected_memory)


Placement = tuple[tuple[int, ...], tuple[int, ...], int]


def _placements(layer: Layer, pool: Pool) -> tuple[list[Placement], int]:
    """(shape, strides, offset) of K and of V, and the size of the buffer that holds them."""
    dims = (layer.head_dim, 0 if layer.latent else layer.value_dim)
    vectors, by_page = pool.page_size * layer.kv_heads, page_strides(layer, pool)
    # A guard of one page catches page -1 and the page past the last.
    guard = aligned(min(vectors * sum(dims), _LARGEST_GUARD))
    if pool.storage in ("interleaved", "fused"):
        offsets = [guard, guard + dims[0] * (vectors if pool.storage == "interleaved" else 1)]
        end = guard + pool.pages * by_page[0]
    else:
        offsets = [guard, aligned(2 * guard + pool.pages * by_page[0])]
        end = offsets[1] + pool.pages * by_page[1]
    placements: list[Placement] = []
    for dim, page_stride, offset in zip(dims, by_page, offsets, strict=True):
        pitch = sum(dims) if pool.storage == "fused" else dim
        nhd = pool.layout == "NHD"
        inner = (layer.kv_heads * pitch, pitch) if nhd else (pitch, pool.page_size * pitch)
        shape = (pool.pages, pool.page_size, layer.kv_heads, dim)
        placements.append((shape, (page_stride, *inner, 1), offset))
    if layer.latent:
        of_keys, strides, offset = placements[0]
        placements[1] = ((*of_keys[:3], layer.value_dim), strides, offset)
    return placements, aligned(end) + guard
