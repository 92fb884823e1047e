"""What the builds of FlashAttention share. It imports none of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from pagefuzz import KVCache, Layer, Supports

COMMON = Supports(
    devices=["cuda"],
    head_dims=range(8, 257, 8),
    graphs=True,
    window=True,
    non_causal=True,
    window_right=True,
    softcap=True,
    shared_cache=True,
    tanh_error=2**-11,  # the hardware's tanh.approx
)
FA3 = replace(
    COMMON,
    # It takes QK 136-192 with V 104-128, and QK up to 64 with V up to 512.
    head_dim_pairs=[(192, 128), (160, 112), (64, 32), (64, 128), (64, 256), (64, 512)],
    latent_dims=[(576, 512), (320, 256)],
)
SPLITS = (0, 1, 2, 3, 7, 32)


def with_fp8(supports: Supports, *cache_dtypes: str) -> Supports:
    knobs = {**supports.knobs, "q_descale": (1, 4)}
    return replace(supports, cache_dtypes=cache_dtypes, fp8_queries=True, knobs=knobs)


def fa3_with_fp8(supports: Supports) -> Supports:
    """In FP8 its output is bfloat16, and it has fewer kernels."""
    return replace(
        with_fp8(supports, "float8_e4m3fn"),
        dtypes=["bfloat16"],
        head_scales=True,
        head_dims=range(16, 257, 16),
        head_dim_pairs=[(192, 128), (160, 112)],
        latent_dims=[],
    )


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    q_v: Tensor | None
    scale: float
    # Empty, or q_descale, k_descale and v_descale, each `[rows, kv_heads]`.
    descales: dict[str, Tensor]


def operands(
    layer: Layer,
    q: Tensor,
    cache: KVCache,
    by_layer: Mapping[int, Tensor],
    rows: int,
    knobs: Mapping[str, int],
) -> Operands:
    """`by_layer` is the model's `head_scales`."""
    (k, v), q_v, scale, descales = cache, None, layer.scale, {}
    if layer.cache_dtype:
        # Queries are exact in FP8 only unscaled, so the softmax's scale undoes their descale.
        q, scale = q.to(k.dtype), scale / knobs["q_descale"]
        scales = by_layer[layer.id]
        descales = {
            "q_descale": scales.new_full((rows, layer.kv_heads), knobs["q_descale"]),
            "k_descale": scales[0].repeat(rows, 1),
            "v_descale": scales[1].repeat(rows, 1),
        }
    if layer.latent:
        # It adds q_v·v to q·k, so q and k keep only the channels that V lacks.
        q_v, q, k = q[..., : layer.value_dim], *(x[..., layer.value_dim :] for x in (q, k))
    return Operands(q, k, v, q_v, scale, descales)
