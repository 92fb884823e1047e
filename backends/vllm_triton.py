"""vLLM's Triton unified attention and cache write, called as its TRITON_ATTN backend calls them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported

INTERPRETED = triton.knobs.runtime.interpret

# Finding no GPU driver, vLLM replaces Triton by a stub, unless the GPUs were hidden on purpose.
with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention

# The backend splits contexts into segments (its 3D path) when the 2D grid would be smaller.
SMALLEST_2D_GRID = 128
SEGMENTS = 4 if INTERPRETED else 16
MOST_INTERPRETED_HEADS = 12

ON_A_GPU = Supports(
    devices=["cuda"],
    head_dims=range(32, 513, 8),
    page_sizes=range(16, 2**16, 16),
    graphs=True,
    window=True,
    non_causal=True,
    softcap=True,
    sinks=True,
    tolerates=["nan_free_pages", "nan_tails"],
    knobs={"split": (1, 0)},
    compiles_on=["shapes"],
)
# The interpreter is slow, its bfloat16 dot product is wrong, and no graph can record it.
IN_THE_INTERPRETER = replace(
    ON_A_GPU,
    devices=["cpu"],
    dtypes=["float16"],
    groups=(1, 2, 3, 4),
    max_rows=3,
    max_q_len=20,
    max_kv_len=100,
    graphs=False,
    compiles_on=[],
)


class UnifiedAttention:
    supports = IN_THE_INTERPRETER if INTERPRETED else ON_A_GPU

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.device = cache, model.device
        layers = [layer for layer in model.layers if layer.kv_heads]
        if INTERPRETED and sum(layer.q_heads for layer in layers) > MOST_INTERPRETED_HEADS:
            raise Unsupported(f"over {MOST_INTERPRETED_HEADS} heads are too slow to interpret")
        self.unit_scale = torch.ones((), device=model.device)
        self.sinks = {
            layer.id: torch.tensor(layer.sinks, device=model.device)
            for layer in layers
            if layer.sinks
        }
        self.split_arguments = {
            layer.id: self.split_scratch(layer, limits) if model.knobs["split"] else {}
            for layer in layers
        }

    def split_scratch(self, layer: Layer, limits: Limits) -> dict[str, Any]:
        threshold = SMALLEST_2D_GRID // layer.kv_heads
        tokens = min(limits.max_tokens, threshold * MAX_3D_QUERY_LEN)
        shape = (tokens, layer.q_heads, SEGMENTS)
        padded_dim = triton.next_power_of_2(layer.head_dim)
        return {
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": SEGMENTS,
            "softmax_segm_output": torch.empty((*shape, padded_dim), device=self.device),
            "softmax_segm_max": torch.empty(shape, device=self.device),
            "softmax_segm_expsum": torch.empty(shape, device=self.device),
        }

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        slots, scale = self.batch.slots[layer.pool], self.unit_scale
        arguments = (k, v, *self.cache[layer.id], slots, "auto", scale, scale)
        if INTERPRETED:
            # The launcher asks the GPU for its generation, only to choose a tile size.
            with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
                triton_reshape_and_cache_flash(*arguments)
        else:
            triton_reshape_and_cache_flash(*arguments)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        batch = self.batch
        if not layer.causal and layer.window and batch.max_q_len > layer.window:
            raise Unsupported("its non-causal window also hides keys that lie ahead")
        descale = self.unit_scale.expand(len(batch.rows), layer.kv_heads)
        unified_attention(
            q,
            *self.cache[layer.id],
            out,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_q=batch.max_q_len,
            seqused_k=batch.kv_lens,
            max_seqlen_k=batch.max_kv_len,
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=(layer.window - 1, 0) if layer.window else (-1, -1),
            block_table=batch.page_tables[layer.pool],
            softcap=layer.softcap or 0,
            q_descale=None,
            k_descale=descale,
            v_descale=descale,
            sinks=self.sinks.get(layer.id),
            **self.split_arguments[layer.id],
        )
        return out
