"""vLLM's Triton unified attention and cache write, called as its TRITON_ATTN backend calls them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import GraphBuffers, attention_layers, per_head
from pagefuzz.backends._gpu import DTYPES, TRITON_E4M3
from pagefuzz.backends._interpreter import INTERPRETED, on_interpreter, prepare_interpreter
from pagefuzz.scenario import Row

# Finding no GPU driver, vLLM replaces Triton by a stub, unless the GPUs were hidden on purpose.
with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
        triton_reshape_and_cache_flash,
        triton_reshape_and_cache_flash_per_token_head_quant,
    )
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

# The backend splits contexts into segments (its 3D path) when the 2D grid would be smaller.
MIN_2D_GRID = 128
SEGMENTS = 4 if INTERPRETED else 16

ON_GPU = Supports(
    devices=["cuda"],
    dtypes=DTYPES,
    head_dims=range(32, 513, 8),
    cache_dtypes=TRITON_E4M3,
    token_scales=["int8", *TRITON_E4M3],
    page_sizes=range(16, 2**16, 16),
    graphs=True,
    window=True,
    non_causal=True,
    softcap=True,
    sinks=True,
    alibi=True,
    masks=["tree", "span"],
    shared_cache=True,
    tolerates=["nan_free_pages", "nan_tails"],
    knobs={"split": (1, 0)},
    compiles_on=["dtype", "shapes", "token_scales"],
)


def refuse_other_conventions(layer: Layer, batch: Batch) -> None:
    if not layer.causal and layer.window and batch.max_q_len > layer.window:
        raise Unsupported("its non-causal window also has a right edge")
    if not layer.causal and layer.alibi and batch.max_q_len > 1:
        raise Unsupported("its ALiBi is linear in the key's position, so it must be causal")
    if not layer.causal and any(row.spans for row in batch.rows):
        raise Unsupported("its spans only add to the causal mask")


def mm_prefix_ranges(row: Row) -> list[tuple[int, int]]:
    return [(span[0], span[-1]) for span in row.spans]


@contextmanager
def pretend_hopper() -> Iterator[None]:
    """For the interpreter: the cache write picks its tile and allows FP8 by compute capability."""
    if not INTERPRETED:
        yield
        return
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(current_platform, "has_device_capability", return_value=True),
    ):
        yield


def quant_mode(layer: Layer) -> Any:
    if layer.token_scales:
        numbers = layer.token_scales.upper().replace("FLOAT8_E4M3FN", "FP8")
        return KVQuantMode[f"{numbers}_PER_TOKEN_HEAD"]
    return KVQuantMode.FP8_PER_TENSOR if layer.cache_dtype else KVQuantMode.NONE


def common_tree(batch: Batch) -> Tensor:
    """Which new tokens each new token sees. The kernel takes one such mask for all rows."""
    tree = torch.ones(batch.max_q_len, batch.max_q_len, dtype=torch.bool).tril()
    known = 0
    for row in batch.rows:
        if row.is_padding:
            continue
        if row.spans:
            raise Unsupported("trees and spans in one history")
        own = torch.ones(row.q_len, row.q_len, dtype=torch.bool).tril()
        if row.mask:
            own = torch.tensor([[flag == "1" for flag in line] for line in row.mask])
        both = min(known, row.q_len)
        if not torch.equal(own[:both, :both], tree[:both, :both]):
            raise Unsupported("rows with different trees")
        tree[: row.q_len, : row.q_len], known = own, max(known, row.q_len)
    return tree


class UnifiedAttention:
    supports = on_interpreter(ON_GPU, max_q_len=20, max_kv_len=100) if INTERPRETED else ON_GPU

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        self.cache, self.device, self.limits = cache, model.device, limits
        self.buffers = GraphBuffers(model.device)
        self.layers = layers = attention_layers(model)
        prepare_interpreter(layers)
        scalar = partial(torch.tensor, dtype=torch.float32, device=model.device)
        self.scales = {layer.id: (scalar(layer.k_scale), scalar(layer.v_scale)) for layer in layers}
        self.sinks, self.slopes = per_head(model, "sinks"), per_head(model, "alibi")
        self.tree_biases: dict[int, Tensor] = {}
        self.split_arguments = {
            layer.id: self.split_scratch(layer, limits) if model.knobs["split"] else {}
            for layer in layers
        }

    def split_scratch(self, layer: Layer, limits: Limits) -> dict[str, Any]:
        threshold = MIN_2D_GRID // layer.kv_heads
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
        self.batch, size, self.mask_arguments = batch, batch.max_q_len, dict[str, Any]()
        if batch.masks and self.limits.mask_kinds == ("span",):
            self.plan_spans(batch)
        elif batch.masks:
            longest = max((row.kv_len for row in batch.rows if row.mask), default=0)
            if any(not each.causal or longest > (each.window or longest) for each in self.layers):
                raise Unsupported("a tree longer than its window, or without the causal mask")
            if size not in self.tree_biases:
                self.tree_biases[size] = self.zero_bias(size)
            bias = torch.where(common_tree(batch), 0, -torch.inf)
            self.tree_biases[size].copy_(bias, non_blocking=True)
            self.mask_arguments = {"qq_bias": self.tree_biases[size]}

    def plan_spans(self, batch: Batch) -> None:
        ranges = [mm_prefix_ranges(row) for row in batch.rows]
        # The kernel is compiled for this number, and a graph must have room for any batch.
        most = triton.next_power_of_2(batch.max_q_len) // 2 or 1
        padded = torch.tensor([each + [(0, 0)] * (most - len(each)) for each in ranges]).int()
        self.mask_arguments = {
            "mm_prefix_range": self.buffers.upload("spans", batch.bucket, padded),
            # As for Gemma 4: a window holds within a span too.
            "mm_prefix_clamp_sliding_window": True,
        }

    def zero_bias(self, size: int) -> Tensor:
        if INTERPRETED:
            # Unlike the compiler, it drops the left side of an `and`, and reads before each row.
            return torch.zeros(size + 1, size + self.limits.max_kv_len)[1:, :size]
        return torch.zeros(size, size, device=self.device)

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        slots, kind = self.batch.slots[layer.pool], "fp8" if layer.cache_dtype else "auto"
        cache, mode = self.cache[layer.id], quant_mode(layer)
        with pretend_hopper():
            if layer.token_scales:
                scales = cache.k_scale_cache, cache.v_scale_cache
                triton_reshape_and_cache_flash_per_token_head_quant(
                    k, v, *cache, *scales, slots, mode
                )
            else:
                triton_reshape_and_cache_flash(k, v, *cache, slots, kind, *self.scales[layer.id])

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        batch = self.batch
        refuse_other_conventions(layer, batch)
        k_scale, v_scale = self.scales[layer.id]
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
            k_descale=k_scale.expand(len(batch.rows), layer.kv_heads),
            v_descale=v_scale.expand(len(batch.rows), layer.kv_heads),
            kv_quant_mode=quant_mode(layer),
            k_scale_cache=getattr(self.cache[layer.id], "k_scale_cache", None),
            v_scale_cache=getattr(self.cache[layer.id], "v_scale_cache", None),
            alibi_slopes=self.slopes.get(layer.id),
            sinks=self.sinks.get(layer.id),
            **self.mask_arguments,
            **self.split_arguments[layer.id],
        )
        return out
