"""A layer's cache in an engine's own memory, where block 0 is the one that no request owns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagefuzz import Model
from pagefuzz.backends._common import attention_layers
from pagefuzz.scenario import Pool


class BlockIds:
    """The engine's ids for a pool's blocks. The scratch block and block 0 trade places."""

    def __init__(self, pool: Pool, device: torch.device, spacing: int = 1) -> None:
        """With a `spacing` of 2, the odd ids are left for other uses."""
        self.pool, self.span, self.spacing = pool, pool.pages_per_block, spacing
        self.size, self.count = pool.page_size * self.span, pool.pages // self.span * spacing
        self.scratch = pool.scratch_page // self.span
        ids = torch.arange(pool.pages // self.span)
        ids[0], ids[self.scratch] = self.scratch, 0
        self.ids = (ids * spacing).to(device)

    def of_pages(self, pages: Sequence[int]) -> list[int]:
        traded = {0: self.scratch, self.scratch: 0}
        blocks = (page // self.span for page in pages[:: self.span])
        return [traded.get(block, block) * self.spacing for block in blocks]

    def of_slots(self, slots: Tensor) -> Tensor:
        return self.ids[slots // self.size] * self.size + slots % self.size


class EngineCache:
    """A `CacheStorage`. It is empty until the engine has started, and `bind` is called."""

    def bind(self, ids: BlockIds, k: Tensor, v: Tensor) -> None:
        """Each is a `[blocks, slots, heads, dim]` view, whose blocks may be a kernel's own."""
        self.ids, self.halves, self.size = ids, (k, v), k.shape[1]
        starts = torch.arange(0, ids.pool.pages * ids.pool.page_size, self.size, device=k.device)
        self.order = ids.of_slots(starts) // self.size

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        places = self.ids.of_slots(pages * self.ids.pool.page_size + slots)
        for half, tokens in zip(self.halves, (k, v), strict=True):
            put(half, (places // self.size, places % self.size), tokens)

    def read(self) -> tuple[Tensor, Tensor]:
        shape = (self.ids.pool.pages, self.ids.pool.page_size)
        k, v = (half[self.order].reshape(*shape, *half.shape[2:]) for half in self.halves)
        return k, v


def put(cache: Tensor, places: tuple[Tensor, ...], values: Tensor) -> None:
    # In the mode that backends run in, a GPU would sort the places and copy the whole cache.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    cache.index_put_(places, values)
    torch.set_deterministic_debug_mode(mode)


def empty_caches(model: Model, kind: type[EngineCache]) -> dict[int, EngineCache]:
    return {layer.id: kind() for layer in attention_layers(model) if layer.shares_cache is None}
