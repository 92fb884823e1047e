"""flash-attn 2: the varlen call, and the decode call that appends to the cache itself."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends._common import per_head, window_size
from pagefuzz.backends.flash_attn.common import COMMON, SPLITS


class Varlen:
    supports = replace(COMMON, page_sizes=range(256, 2**16, 256), alibi=True)

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.slopes = cache, per_head(model, "alibi")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        result, lse, _ = flash_attn_varlen_func(
            q,
            *self.cache[layer.id],
            cu_seqlens_q=batch.q_indptr,
            cu_seqlens_k=pad(batch.kv_lens.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=batch.max_q_len,
            max_seqlen_k=batch.max_kv_len,
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            alibi_slopes=self.slopes.get(layer.id),
            return_attn_probs=True,
            block_table=batch.page_tables[layer.pool],
        )
        return result, lse.T


class WithKVCache:
    # Every row appends its tokens, so a padding row needs a page to append to.
    supports = replace(
        Varlen.supports,
        uniform_q_len=True,
        padding=["dummy_page"],
        padding_tokens=False,
        scratch_page=True,
        knobs={"num_splits": SPLITS},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.num_splits = cache, model.knobs["num_splits"]
        self.slopes = per_head(model, "alibi")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_k, self.new_v = k, v

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        by_row = (len(batch.rows), batch.max_q_len)
        appends = layer.shares_cache is None
        result, lse = flash_attn_with_kvcache(
            q.unflatten(0, by_row),
            *self.cache[layer.id],
            k=self.new_k.unflatten(0, by_row) if appends else None,
            v=self.new_v.unflatten(0, by_row) if appends else None,
            cache_seqlens=batch.kv_lens - batch.max_q_len if appends else batch.kv_lens,
            block_table=batch.page_tables[layer.pool],
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            alibi_slopes=self.slopes.get(layer.id),
            num_splits=self.num_splits,
            return_softmax_lse=True,
        )
        return result.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)
