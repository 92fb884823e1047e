"""A layer's cache in guarded memory, beside the expected cache, which only correct writes reach."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness.backend_code import backend_code
from pagefuzz._harness.buffers import FLOAT_CANARY, aligned, carve, differs
from pagefuzz._harness.results import checked
from pagefuzz.backends._protocol import CacheStorage, KVCache
from pagefuzz.backends._scaled import ScaledKVCache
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


class Caches(dict[int, "GuardedCache"]):
    """By the id of the layer that writes it. One buffer has them all, and then all the expected."""

    def __init__(self, inputs: Inputs) -> None:
        owners = [layer for layer in inputs.layers if layer.shares_cache is None]
        pools = [inputs.scenario.pools[layer.pool] for layer in owners]
        dtypes = [inputs.vectors[layer.id].cache_dtype for layer in owners]
        words = [
            aligned(placements(layer, pool)[1] * dtype.itemsize // 8)
            for layer, pool, dtype in zip(owners, pools, dtypes, strict=True)
        ]
        memory = torch.zeros(2, sum(words), dtype=torch.int64, device=inputs.device)
        self._actual, self._expected = memory.unbind()
        for layer, pool, dtype, own in zip(
            owners, pools, dtypes, memory.split_with_sizes(words, 1), strict=True
        ):
            self[layer.id] = GuardedCache(layer, pool, dtype, own)

    def fill(self, decoys: dict[int, KVCache]) -> None:
        """Puts junk in every slot, or else NaN, which also erases what graph captures wrote."""
        for layer, cache in self.items():
            cache.expect_junk(decoys.get(layer))
        self._actual.copy_(self._expected)
        for cache in self.values():
            cache.restore_all()

    def forgive_scratch_pages(self) -> None:
        torch._foreach_copy_(*self._scratch_pages)

    @cached_property
    def _scratch_pages(self) -> tuple[list[Tensor], list[Tensor]]:
        expected, actual = list[Tensor](), list[Tensor]()
        for cache in self.values():
            for pages, halves in ((expected, cache.expected), (actual, cache.actual)):
                pages += (half[cache.pool.scratch_page].view(torch.uint8) for half in halves)
        return expected, actual

    def is_wrong(self) -> Tensor:
        return differs(self._actual, self._expected)


class GuardedCache:
    """`actual` is the backend's cache, or a copy of it if `storage` has another form."""

    def __init__(self, layer: Layer, pool: Pool, dtype: torch.dtype, words: Tensor) -> None:
        """`words` has a row for the actual cache, and one for the expected."""
        self.layer, self.pool, self._words = layer, pool, words
        self._placements, size = placements(layer, pool)
        start, apart = 8 * int(words.storage_offset()), 8 * words.stride(0)
        self.memory = carve(words, start, size, dtype)
        self._expected_memory = carve(words, start + apart, size, dtype)
        self.actual, self.expected = self.views(self.memory), self.views(self._expected_memory)
        self.storage: CacheStorage = self.actual
        if layer.token_scales:
            self.storage = ScaledKVCache(layer, pool, dtype, words.device)
        # `[pages, page_size, 2, kv_heads, dim]`, so that one operator writes both.
        apart //= dtype.itemsize
        both = carve(words, start, apart + size, dtype)
        self._both = [
            both.as_strided(
                (*shape[:2], 2, *shape[2:]), (*strides[:2], apart, *strides[2:]), offset
            )
            for shape, strides, offset in self._placements
        ]

    def views(self, memory: Tensor) -> KVCache:
        return KVCache(*(memory.as_strided(*placement) for placement in self._placements))

    def adopt(self, storage: CacheStorage) -> None:
        self.storage = _AdapterStorage(storage, self.expected)

    def expect_junk(self, decoys: KVCache | None) -> None:
        self._expected_memory.fill_(min(FLOAT_CANARY, torch.finfo(self.memory.dtype).max))
        for half, cache in enumerate(self.expected):
            if decoys is None:
                cache.fill_(torch.nan)
            else:
                _repeat_into(cache, decoys[half])

    def restore_all(self) -> None:
        if self.storage is not self.actual:
            size = self.pool.page_size
            slots = torch.arange(self.pool.pages * size, device=self.memory.device)
            for part in slots.split(_FILL_ELEMENTS // self.expected.k[0, 0].numel()):
                self.restore(part // size, part % size)

    def write(self, write: Write) -> None:
        for both, new in zip(self._both, (write.k, write.v), strict=True):
            both.index_put_((write.pages, write.slots), new.unsqueeze(1))
        if self.storage is not self.actual:
            self.storage.load(*write)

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
        if isinstance(self.storage, ScaledKVCache):
            # Passed on to the copy's canaries, so that one comparison still shows all.
            self.memory[:1].masked_fill_(self.storage.was_overrun(), 0)

    def is_wrong(self) -> Tensor:
        return differs(*self._words)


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


def placements(layer: Layer, pool: Pool) -> tuple[list[Placement], int]:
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
    halves: list[Placement] = []
    for dim, page_stride, offset in zip(dims, by_page, offsets, strict=True):
        pitch = sum(dims) if pool.storage == "fused" else dim
        nhd = pool.layout == "NHD"
        inner = (layer.kv_heads * pitch, pitch) if nhd else (pitch, pool.page_size * pitch)
        shape = (pool.pages, pool.page_size, layer.kv_heads, dim)
        halves.append((shape, (page_stride, *inner, 1), offset))
    if layer.latent:
        of_keys, strides, offset = halves[0]
        halves[1] = ((*of_keys[:3], layer.value_dim), strides, offset)
    return halves, aligned(end) + guard
