"""Upstream's FlashAttention 3. It has chunks, which vLLM's build lacks, and no sinks."""

from collections.abc import Mapping
from dataclasses import replace

from flash_attn_interface import flash_attn_with_kvcache
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends._common import head_scales, window_size
from pagefuzz.backends._gpu import capability_at_least
from pagefuzz.backends.flash_attn.common import COMMON, FA3, SPLITS, fa3_with_fp8, operands


class FlashAttention3:
    supports = replace(
        FA3 if capability_at_least(9, 0) else COMMON,
        chunk=True,
        knobs={"num_splits": SPLITS, "always_packs": (0, 1)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs, self.scales = cache, model.knobs, head_scales(model)

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, knobs = self.batch, self.knobs
        q, k, v, q_v, scale, descales = operands(
            layer, q, self.cache[layer.id], self.scales, len(batch.rows), knobs
        )
        result, lse, *_ = flash_attn_with_kvcache(
            q,
            k,
            v,
            qv=q_v,
            cache_seqlens=batch.kv_lens,
            page_table=batch.page_tables[layer.pool],
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_q=batch.max_q_len,
            softmax_scale=scale,
            causal=layer.causal,
            window_size=window_size(layer),
            attention_chunk=layer.chunk or 0,
            softcap=layer.softcap or 0.0,
            num_splits=knobs["num_splits"],
            pack_gqa=True if knobs["always_packs"] else None,
            return_softmax_lse=True,
            **descales,
        )
        return result, lse.T


class InFP8(FlashAttention3):
    supports = fa3_with_fp8(FlashAttention3.supports)
