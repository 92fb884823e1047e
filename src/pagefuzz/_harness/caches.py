"""A layer's cache in guarded memory, beside the expected cache, which only correct writes reach."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._data.inputs import Stored
from pagefuzz._data.vectors import Vectors
from pagefuzz._harness.backend_code import backend_code
from pagefuzz._harness.frames import FLOAT_CANARY, aligned
from pagefuzz._harness.results import checked
from pagefuzz.backends._protocol import CacheStorage, KVCache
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
    """`actual` is the backend's cache, or a copy of it if the adapter owns the `storage`."""

    def __init__(self, vectors: Vectors, pool: Pool, device: torch.device) -> None:
        self.vectors, self.layer, self.pool = vectors, vectors.layer, pool
        self._placements, size = _placements(self.layer, pool)
        self.memory = torch.zeros(size, dtype=vectors.cache_dtype, device=device)
        canary = min(FLOAT_CANARY, torch.finfo(vectors.cache_dtype).max)
        self.expected_memory = torch.full_like(self.memory, canary)
        self.actual, self.expected = self.views(self.memory), self.views(self.expected_memory)
        self.storage: CacheStorage = self.actual

    def views(self, memory: Tensor) -> KVCache:
        return KVCache(*(memory.as_strided(*placement) for placement in self._placements))

    def adopt(self, storage: CacheStorage) -> None:
        self.storage = _AdapterStorage(storage, self.expected)

    def fill(self, decoys: Stored | None) -> None:
        """Puts junk in every slot, or else NaN, which also erases what graph captures wrote."""
        for half, cache in enumerate(self.expected):
            if decoys is None:
                cache.fill_(torch.nan)
            else:
                _repeat_into(cache, decoys[half].to(cache.device))
        self.memory.copy_(self.expected_memory)
        if self.storage is not self.actual:
            size = self.pool.page_size
            slots = torch.arange(self.pool.pages * size, device=self.memory.device)
            for part in slots.split(_FILL_ELEMENTS // self.expected.k[0, 0].numel()):
                self.restore(part // size, part % size)

    def expect(self, write: Write) -> None:
        store(self.expected.k, write.pages, write.slots, write.k)
        store(self.expected.v, write.pages, write.slots, write.v)

    def write(self, write: Write) -> None:
        self.storage.load(*write)
        self.expect(write)

    def restore(self, pages: Tensor, slots: Tensor) -> None:
        """Undoes writes to these slots. Later steps may hold tokens there, or count on NaN."""
        if len(slots):
            self.storage.load(pages, slots, *(half[pages, slots] for half in self.expected))

    def read_back(self) -> None:
        k, v = self.storage.read()
        if k is not self.actual.k:
            # K last, since in a latent cache it holds V.
            self.actual.v.copy_(v)
            self.actual.k.copy_(k)

    def forgive_scratch_page(self) -> None:
        for expected, actual in zip(self.expected, self.actual, strict=True):
            expected[self.pool.scratch_page] = actual[self.pool.scratch_page]

    def is_wrong(self) -> Tensor:
        return differs(self.memory, self.expected_memory)


class _AdapterStorage(NamedTuple):
    """An adapter's own cache. Its exceptions are the backend's, and it gets no tensor of ours."""

    theirs: CacheStorage
    like: KVCache

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        copies = [each.clone() for each in (pages, slots, k, v)]
        with backend_code():
            self.theirs.load(*copies)

    def read(self) -> tuple[Tensor, Tensor]:
        with backend_code():
            k, v = self.theirs.read()
            for name, half, due in zip("KV", (k, v), self.like, strict=True):
                axes = "[pages, page_size, kv_heads, dim]"
                checked(f"the {name} that read() gave", half, due, axes, due.shape, (due.dtype,))
        return k, v


def _repeat_into(cache: Tensor, period: Tensor) -> None:
    pages, size = cache.shape[:2]
    if len(period) == pages * size:
        cache.copy_(period.view(cache.shape))
        return
    # Pages repeat with the period too, so most of a huge pool is a copy of its start.
    first = cache[: len(period)]
    stride = max(1, _FILL_ELEMENTS // cache[0].numel())
    for start in range(0, len(first), stride):
        part = first[start : start + stride]
        slots = torch.arange(start * size, (start + len(part)) * size, device=cache.device)
        part.copy_(period.index_select(0, slots % len(period)).view(part.shape))
    if len(first) < pages:
        whole = pages // len(first) * len(first)
        cache[len(first) : whole].unflatten(0, (pages // len(first) - 1, len(first))).copy_(first)
        cache[whole:].copy_(first[: pages - whole])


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
