"""FlashAttention 4, whose kernels are written in the CuTe DSL and compiled on first use."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cutlass
import torch
from flash_attn.cute import TensorwiseScales, flash_attn_varlen_func
from flash_attn.cute.utils import scalar_to_ssa
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports
from pagefuzz.backends._common import head_scales, per_head
from pagefuzz.backends._gpu import capability_at_least
from pagefuzz.backends.flash_attn.common import COMMON, SPLITS, operands, with_fp8

FP8 = ("float8_e4m3fn", "float8_e5m2")
ON_HOPPER = replace(
    COMMON,
    # Its loader for pages that are not the size of a tile takes only multiples of 16.
    head_dims=range(16, 257, 16),
    # A sample, since it takes any two of those.
    head_dim_pairs=[(192, 128), (128, 64), (64, 128), (64, 256)],
    sinks=True,
    alibi=True,
    masks=["tree", "span", "custom"],
    # Each is a score_mod, and a call has one.
    limits_with={"alibi": {"softcap": False}},
    compiles_on=["dtype", "head_dim", "group", "window", "softcap", "sinks", "alibi", "masks"],
)
ON_BLACKWELL = replace(
    ON_HOPPER,
    head_dims=[*range(16, 129, 16), 256],
    head_dim_pairs=[(192, 128), (128, 64), (64, 128)],
    knobs={"num_splits": SPLITS},
    compiles_on=[*ON_HOPPER.compiles_on, "fp8"],
)


# The kernel traces these two, and passes the last four arguments by name.
def mask_mod(
    row: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    (mask,) = aux_tensors
    # A tile reaches past its row's queries and keys, and the kernel discards what it gets there.
    token = cutlass.max(cutlass.min(seqlen_info.offset_q + q_idx[0], mask.shape[0] - 1), 0)
    position = cutlass.max(cutlass.min(kv_idx[0], mask.shape[1] - 1), 0)
    return scalar_to_ssa(mask[token, position] != 0, cutlass.Boolean)


def alibi_mod(
    score: Any, row: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    (slopes,) = aux_tensors
    back = seqlen_info.seqlen_k - seqlen_info.seqlen_q + q_idx[0] - kv_idx[0]
    bias = slopes[head[0]] * cutlass.Float32(cutlass.max(back, -back))
    return score - scalar_to_ssa(bias, cutlass.Float32)


class FlashAttention4:
    supports = with_fp8(ON_BLACKWELL, *FP8) if capability_at_least(10, 0) else ON_HOPPER

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs, self.scales = cache, model.knobs, head_scales(model)
        self.sinks, self.slopes = per_head(model, "sinks"), per_head(model, "alibi")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, scales = self.batch, None
        q, k, v, q_v, scale, descales = operands(
            layer, q, self.cache[layer.id], self.scales, len(batch.rows), self.knobs
        )
        if descales:
            of_q, of_k, of_v = descales.values()
            # For a latent cache it wants one tensor, not two equal ones.
            scales = TensorwiseScales(of_q, of_k, of_k if layer.latent else of_v)
        result, lse = flash_attn_varlen_func(
            q,
            k,
            v,
            qv=q_v,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_q=batch.max_q_len,
            max_seqlen_k=batch.max_kv_len,
            seqused_k=batch.kv_lens,
            page_table=batch.page_tables[layer.pool],
            softmax_scale=scale,
            learnable_sink=self.sinks.get(layer.id),
            softcap=layer.softcap or 0.0,
            num_splits=self.knobs.get("num_splits", 1),
            return_lse=True,
            scales=scales,
            **self._mask_and_bias(layer),
        )
        # From FP8 the output is bfloat16, whatever the model's dtype.
        return result.to(out.dtype) if scales else result, lse if layer.latent else lse.T

    def _mask_and_bias(self, layer: Layer) -> dict[str, Any]:
        if self.batch.masks:
            mask = self.batch.masks[layer.id].view(torch.uint8)
            # It cannot tell by the strides when there is one query and one key.
            vars(mask)["__leading_dim__"] = 1
            return {"mask_mod": mask_mod, "aux_tensors": [mask]}
        left = layer.window - 1 if layer.window else None
        by_position = {"causal": layer.causal, "window_size": (left, layer.window_right)}
        if layer.alibi:
            return by_position | {"score_mod": alibi_mod, "aux_tensors": [self.slopes[layer.id]]}
        return by_position


class Latent(FlashAttention4):
    """Its kernels for absorbed MLA take no window, soft cap, bias or mask."""

    supports = with_fp8(
        Supports(
            devices=["cuda"],
            head_dims=(),
            latent_dims=[(576, 512)],
            q_heads=range(1, 129),
            graphs=True,
            non_causal=True,
            sinks=True,
            shared_cache=True,
            knobs={"num_splits": SPLITS},
            compiles_on=["dtype", "group", "sinks", "fp8"],
        ),
        *FP8,
    )
