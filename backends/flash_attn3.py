"""FlashAttention 3, as vLLM builds it. That build has no cache append of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported


class FlashAttention3:
    supports = Supports(
        devices=["cuda"],
        head_dims=range(8, 257, 8),
        head_dim_pairs=[(192, 128)],
        graphs=True,
        window=True,
        non_causal=True,
        softcap=True,
        sinks=True,
        knobs={"num_splits": (0, 1, 2, 3, 7, 32)},
        tanh_error=2**-11,  # the hardware's tanh.approx
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.num_splits = cache, model.knobs["num_splits"]
        for layer in model.layers:
            plain = layer.q_heads <= 64 and layer.value_dim == layer.head_dim
            if layer.sinks and not (plain and model.dtype == torch.bfloat16):
                raise Unsupported("sinks need bfloat16, equal head sizes and at most 64 heads")
            if layer.sinks and tuple(torch.tensor(layer.sinks).bfloat16().tolist()) != layer.sinks:
                raise Unsupported("sinks must be exact in bfloat16, the only dtype it takes")
        self.sinks = {
            layer.id: torch.tensor(layer.sinks, dtype=model.dtype, device=model.device)
            for layer in model.layers
            if layer.sinks
        }

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        result, lse = flash_attn_varlen_func(
            q,
            *self.cache[layer.id],
            max_seqlen_q=batch.max_q_len,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_k=batch.max_kv_len,
            seqused_k=batch.kv_lens,
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=[layer.window - 1 if layer.window else -1, -1],
            softcap=layer.softcap or 0.0,
            block_table=batch.page_tables[layer.pool],
            return_softmax_lse=True,
            out=out,
            num_splits=self.num_splits,
            s_aux=self.sinks.get(layer.id),
            fa_version=3,
        )
        return result, lse.T
