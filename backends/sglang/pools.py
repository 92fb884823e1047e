"""SGLang's token pools for a scenario's layers, and the table from requests to their slots."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Unsupported
from pagefuzz.backends._blocks import BlockIds, EngineCache
from pagefuzz.backends._common import attention_layers
from pagefuzz.backends._runner import MAX_DRAFT_ROW
from pagefuzz.backends.sglang import private


def servable(model: Model) -> list[list[Layer]]:
    """An SGLang model has one shape of layer and one window, so a scenario may be several."""
    alike: dict[tuple[object, int, int | None], list[Layer]] = {}
    for each in attention_layers(model):
        if each.window == 1:
            raise Unsupported("SGLang reads a window of one key as none")
        sizes = (each.q_heads, each.kv_heads, each.head_dim, each.value_dim, each.latent)
        options = (each.cache_dtype, each.softcap, each.latent and each.scale)
        shape = (sizes, options, model.pools[each.pool].page_size)
        alike.setdefault((shape, each.pool, each.window), []).append(each)
    for kind, pool, window in [key for key in alike if key[2]]:
        pools = [pool, *range(len(model.pools) * model.knobs["window_pool"])]
        if full := next((key for other in pools if (key := (kind, other, None)) in alike), None):
            alike[kind, pool, window] += alike.pop(full)
    return [sorted(layers, key=lambda layer: layer.id) for layers in alike.values()]


class Pools:
    """For the layers of one model, which SGLang numbers from 0."""

    def __init__(self, model: Model, limits: Limits, layers: Sequence[Layer]) -> None:
        self.device, self.layers, like = model.device, layers, layers[0]
        self.window = max(layer.window or 0 for layer in layers)
        full = [layer for layer in layers if not layer.window]
        local = [layer for layer in layers if layer.window]
        self.full_pool, self.window_pool = (full or local)[0].pool, (local or full)[0].pool
        self.has_window_pool = self.full_pool != self.window_pool or bool(
            model.knobs["window_pool"] and not full
        )
        self.has_full_layers = bool(full)
        self.ids = {each.pool: BlockIds(model.pools[each.pool], self.device) for each in layers}
        self.page_size = model.pools[like.pool].page_size
        self.dtype = getattr(torch, like.cache_dtype) if like.cache_dtype else model.dtype
        # It has room for drafts too. Triton compiles for each width, so there are few.
        width = next(4**n for n in count(4) if 4**n >= limits.max_kv_len + MAX_DRAFT_ROW)
        rows = limits.max_rows + len(limits.buckets)
        self.requests = private.ReqToTokenPool(rows, width, self.device.type, False)
        self.tokens, self.allocator = self._allocate(like)

    def _allocate(self, like: Layer) -> tuple[Any, Any]:
        def size_of(pool: int) -> int:
            """SGLang adds page 0."""
            return (self.ids[pool].pool.pages - 1) * self.page_size

        sizes = {"size": size_of(self.full_pool), "page_size": self.page_size}
        common = sizes | {"dtype": self.dtype, "device": self.device.type}
        heads = {"head_num": like.kv_heads, "head_dim": like.head_dim, "v_head_dim": like.value_dim}
        plain = {"layer_num": len(self.layers), "enable_memory_saver": False}
        allocator = private.PagedTokenToKVPoolAllocator
        if like.latent:
            ranks = {
                "kv_lora_rank": like.value_dim,
                "qk_rope_head_dim": like.head_dim - like.value_dim,
            }
            pool = private.MLATokenToKVPool(**common, **ranks, **plain)
        elif self.has_window_pool:
            common["size_swa"] = size_of(self.window_pool)
            allocator = private.SWATokenToKVPoolAllocator
            pool = private.SWAKVPool(
                **common,
                **heads,
                swa_attention_layer_ids=[n for n, each in enumerate(self.layers) if each.window],
                full_attention_layer_ids=[n for n, e in enumerate(self.layers) if not e.window],
            )
        else:
            pool = private.MHATokenToKVPool(**common, **heads, **plain)
        return pool, allocator(**common, kvcache=pool, need_sort=False)

    def bind(self, caches: Mapping[int, EngineCache]) -> None:
        for number, layer in enumerate(self.layers):
            halves = self.tokens.get_kv_buffer(number)
            if halves[0].ndim != 3:
                raise Unsupported("its pool is not laid out as [slots, heads, dim]")
            paged = (half.unflatten(0, (-1, self.page_size)) for half in halves)
            caches[layer.id].bind(self.ids[layer.pool], *paged)

    def assign(
        self, batch: Batch, places: Tensor, requests: Tensor, prefixes: Tensor, lengths: Tensor
    ) -> None:
        """Gives `requests` the slots of the step's rows at `places`. The rest stays stale."""
        longest = max(row.kv_len for row in batch.rows if not row.is_padding)
        positions = torch.arange(longest, device=self.device)
        is_held = positions < lengths[:, None]

        def slots_in(pool: int) -> Tensor:
            pages = batch.page_tables[pool][places][:, positions // self.page_size].long()
            return self.ids[pool].of_slots(pages * self.page_size + positions % self.page_size)

        full = slots_in(self.full_pool)
        if self.has_window_pool:
            local = slots_in(self.window_pool)
            if not self.has_full_layers:
                # The full pool has no layer, but its slots are still not the window pool's.
                pages = self.ids[self.full_pool].pool.pages
                full = (-(full // self.page_size) % pages) * self.page_size + full % self.page_size
            first_page = (prefixes[:, None] - self.window + 1) // self.page_size
            is_kept = is_held & (positions // self.page_size >= first_page)
            self._map_to_window_pool(full[is_kept], local[is_kept])
        table = self.requests.req_to_token[:, :longest]
        table[requests] = torch.where(is_held, full.int(), table[requests])

    def _map_to_window_pool(self, full: Tensor, local: Tensor) -> None:
        """An evicted slot maps to slot 0."""
        self.allocator.full_to_swa_index_mapping[:-1] = 0
        self.allocator.set_full_to_swa_mapping(full, local)
        if not torch.equal(self.allocator.full_to_swa_index_mapping[full], local):
            raise Unsupported("rows that share a full page have different window pages")
