"""PyTorch's `flex_attention` under `torch.compile`, paged by its `PagedAttention` helper.

It compiles for each size of batch and pool, so both are padded to fixed sizes. The kernel reads a
copy of the pool, with the same page ids.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import pad

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports
from pagefuzz.backends._gpu import DTYPES

ROWS, SLOTS = 8, 2**14
# The first two get the decoding kernel, if the group is a power of 2.
QUERIES = (1, 5, 300)
# The default tiles have up to this many queries and keys.
TILE = 128

torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 2**16
# There is one kernel to build at a time, and a pool of compilers would outlive a killed worker.
torch._inductor.config.compile_threads = 1


@torch.compile(fullgraph=True, dynamic=False)
def compiled_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is off, and uncompiled flex_attention is no paged kernel")
    result: Any = flex_attention(q, k, v, return_aux=AuxRequest(lse=True), **options)
    return result[0], result[1].lse


class CompiledFlex:
    supports = Supports(
        devices=["cuda"],
        dtypes=DTYPES,
        head_dims=range(16, 257, 8),
        head_dim_pairs=[(192, 128)],
        page_sizes=[16, 32, 64, 128, 256, 512],
        # Other layouts would add nothing, since the pool is copied.
        layouts=["NHD"],
        storages=["separate"],
        max_rows=ROWS,
        max_q_len=QUERIES[-1],
        max_kv_len=SLOTS,
        max_pool_tokens=SLOTS,
        window=True,
        non_causal=True,
        softcap=True,
        alibi=True,
        masks=["tree", "custom"],
        shared_cache=True,
        compiles_on=["dtype", "shapes"],
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache = model, cache

    def plan(self, batch: Batch) -> None:
        self.batch, device, spare_rows = batch, self.model.device, ROWS - len(batch.rows)
        q_lens = pad(batch.q_indptr.diff(), (0, spare_rows))[:, None]
        self.kv_lens = pad(batch.kv_lens, (0, spare_rows))
        offsets = torch.arange(min(n for n in QUERIES if n >= batch.max_q_len), device=device)
        self.is_query = offsets < q_lens
        # A row is padded with copies of its last query, so that whole blocks can go unmasked.
        offsets = offsets.minimum(q_lens - 1)
        self.tokens = (pad(batch.q_indptr[:-1], (0, spare_rows))[:, None] + offsets).clamp(min=0)
        self.positions = self.kv_lens[:, None] - q_lens + offsets
        self.is_live = torch.tensor(
            [not row.is_padding for row in batch.rows] + [False] * spare_rows, device=device
        )
        self.paging = [self._paging(pool) for pool in range(len(self.model.pools))]

    def _paging(self, pool: int) -> PagedAttention:
        page_size, device = self.model.pools[pool].page_size, self.model.device
        paging = PagedAttention(SLOTS // page_size, page_size, ROWS, device=str(device))
        for number, row in enumerate(self.batch.rows):
            if not row.is_padding:
                pages = torch.tensor(row.pages[pool], device=device)
                (held,) = torch.where(pages >= 0)
                paging.page_table[number, : len(pages)] = pages
                paging.physical_to_logical[number, pages[held]] = held
        return paging

    def _visible(self, layer: Layer) -> Tensor:
        """`[rows, queries, keys]`. As a tensor, the mask can change without a recompile."""
        keys = torch.arange(self.batch.max_kv_len, device=self.model.device)
        positions = self.positions[..., None]
        if self.batch.masks:
            seen = self.batch.masks[layer.id][self.tokens]
        else:
            seen = keys > positions - (layer.window or SLOTS)
            seen &= keys <= positions if layer.causal else True
        seen &= keys < (self.kv_lens * self.is_live)[:, None, None]
        return pad(seen, (0, SLOTS - len(keys)))

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        paging, visible, positions = self.paging[layer.pool], self._visible(layer), self.positions
        cap, slopes = layer.softcap, layer.alibi and q.new_tensor(layer.alibi, dtype=torch.float32)

        def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return visible[row, query, key]

        def score_mod(x: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            x = torch.tanh(x / cap) * cap if cap else x
            if isinstance(slopes, Tensor):
                return x - slopes[head] * (positions[row, query] - key).abs()
            return x

        logical = create_block_mask(
            mask_mod,
            ROWS,
            None,
            positions.shape[1],
            self.batch.max_kv_len,
            device=q.device,
            BLOCK_SIZE=(TILE, paging.page_size),
        )
        result, lse = compiled_attention(
            q[self.tokens].transpose(1, 2).contiguous(),
            *map(in_fixed_pool, self.cache[layer.id]),
            score_mod=paging.get_score_mod(score_mod, self.kv_lens),
            block_mask=paging.convert_logical_block_mask(logical, kv_len=self.kv_lens),
            scale=layer.scale,
            enable_gqa=True,
            kernel_options=kernel_options(layer, paging.page_size),
        )
        return result.transpose(1, 2)[self.is_query], lse.transpose(1, 2)[self.is_query]


def kernel_options(layer: Layer, page_size: int) -> dict[str, int]:
    # A tile of keys may not span pages. And a head past 128 is padded to 256, where Hopper's
    # default tiles leave no shared memory for the table that `mask_mod` reads.
    if page_size < TILE or layer.head_dim > 128:
        return {"BLOCK_N": min(page_size, 32)}
    return {}


def in_fixed_pool(pages: Tensor) -> Tensor:
    """As the helper lays a cache out: `[1, heads, slots, dim]`."""
    slots = pages.flatten(0, 1).transpose(0, 1)
    pool = pages.new_zeros(1, len(slots), SLOTS, pages.shape[-1])
    pool[0, :, : slots.shape[1]] = slots
    return pool
