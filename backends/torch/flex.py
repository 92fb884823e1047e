"""PyTorch's `flex_attention` with its `PagedAttention` helper, uncompiled.

Uncompiled, it reads the whole pool and applies only the mask, so this checks the helper's page
translation and is no test of a paging kernel. On a CPU it returns no LSE.
"""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports

warnings.filterwarnings("ignore", message="flex_attention called without torch.compile")
# Even uncompiled calls are traced, which would cost seconds for each new shape.
torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True


class Flex:
    # The helper's cache is [1, heads, slots, dim], which NHD pages are a view of.
    supports = Supports(
        devices=["cpu"],
        dtypes=["float16", "bfloat16", "float32"],
        layouts=["NHD"],
        storages=["separate", "fused"],
        max_rows=8,
        max_q_len=40,
        max_pool_tokens=2048,
        page_sizes=range(1, 129),
        window=True,
        non_causal=True,
        softcap=True,
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.pools = model.pools
        self.cache = {
            layer: [k_or_v.view(1, -1, *k_or_v.shape[2:]).transpose(1, 2) for k_or_v in k_and_v]
            for layer, k_and_v in cache.items()
        }

    def plan(self, batch: Batch) -> None:
        self.batch, self.paging = batch, []
        for index, pool in enumerate(self.pools):
            width = batch.page_tables[index].shape[1]
            paging = PagedAttention(pool.pages, pool.page_size, len(batch.rows), device="cpu")
            paging.page_table = batch.page_tables[index].new_zeros(len(batch.rows), width).long()
            for number, row in enumerate(batch.rows):
                pages = torch.tensor(row.pages[index], dtype=torch.long)
                paging.page_table[number, : len(pages)] = pages
                paging.physical_to_logical[number, pages] = torch.arange(len(pages))
            self.paging.append(paging)

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        for number, row in enumerate(self.batch.rows):
            if not row.is_padding:
                new = slice(*self.batch.q_indptr[number : number + 2])
                positions = torch.arange(row.kv_len - row.q_len, row.kv_len)[None]
                k_and_v = (k_or_v[None, new].transpose(1, 2) for k_or_v in (k, v))
                self.paging[layer.pool].assign(
                    torch.tensor([number]), positions, *k_and_v, *self.cache[layer.id]
                )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        batch, paging = self.batch, self.paging[layer.pool]
        q_lens, offsets = batch.q_indptr.diff(), torch.arange(batch.max_q_len)
        context = batch.kv_lens - q_lens

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            position = context[row] + query
            seen = key <= position if layer.causal else key >= 0
            return seen & (key > position - layer.window) if layer.window else seen

        def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return torch.tanh(score / layer.softcap) * layer.softcap if layer.softcap else score

        k, v = self.cache[layer.id]
        mask = create_block_mask(
            paging.get_mask_mod(visible, batch.kv_lens),
            len(batch.rows),
            None,
            batch.max_q_len,
            k.shape[2],
            device="cpu",
        )
        padded_q = q[(batch.q_indptr[:-1, None] + offsets).clamp(max=len(q) - 1)].transpose(1, 2)
        result = flex_attention(
            padded_q,
            k.expand(len(batch.rows), -1, -1, -1),
            v.expand(len(batch.rows), -1, -1, -1),
            score_mod=paging.get_score_mod(capped, batch.kv_lens),
            block_mask=mask,
            scale=layer.scale,
            enable_gqa=True,
        )
        assert isinstance(result, Tensor)
        return result.transpose(1, 2)[offsets < q_lens[:, None]]
