"""vLLM's Triton kernels for a 4-bit cache, without the Hadamard rotation around them.

vLLM rotates queries, keys, values and outputs, and rounds each to 16 bits. That spreads a large
channel's rounding over the small ones, so neither the cache nor an element could be judged.
"""

from dataclasses import replace
from unittest import mock

from torch import Tensor

from pagefuzz import Layer
from pagefuzz.backends.vllm.triton_kernels import UnifiedAttention

_ROTATION = "vllm.v1.attention.ops.int4_per_token_head.single_rht"
_NORM = "vllm.v1.attention.ops.int4_per_token_head.largest_power_of_2_divisor"


def unrotated(vectors: Tensor, inverse: bool = False) -> Tensor:
    return vectors


class Int4(UnifiedAttention):
    supports = replace(
        UnifiedAttention.supports,
        cache_dtypes=[],
        token_scales=["int4"],
        non_causal=False,
        compiles_on={*UnifiedAttention.supports.compiles_on} - {"token_scales"},
    )

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        with mock.patch(_ROTATION, unrotated):
            super().write(layer, k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        with mock.patch(_ROTATION, unrotated), mock.patch(_NORM, return_value=1):
            return super().attend(layer, q, out)
