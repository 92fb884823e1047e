"""Scales for each KV head or block of channels, the packed latent cache, and 4-bit numbers."""

from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelRow, Pair
from pagefuzz._selftest.planted._catalog import fault, patch
from pagefuzz._selftest.planted._token_scales import Scaled
from pagefuzz.backends._common import head_scales, to_fp8
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._types import DType

_BLOCKS = {"token_scales": ["int8_block32", "fp8_block32", "fp8_block64"]}
_INT4 = {"token_scales": ["int4"]}
_PACKED = {"token_scales": ["fp8_ds_mla"]}


@fault("correct-head-scales")
class HeadScaled(Base):
    """Divides by each KV head's scale as it writes, and multiplies by it as it loads."""

    supports = replace(Base.supports, cache_dtypes=["float8_e4m3fn"], head_scales=True)

    def start(self) -> None:
        self.scales = head_scales(self.model)

    def scales_to_write(self, layer: Layer) -> Tensor:
        """`[2, kv_heads]`"""
        return self.scales[layer.id]

    def scales_to_read(self, row: KernelRow) -> Tensor:
        return self.scales[row.layer.id]

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if layer.cache_dtype:
            scales, dtype = self.scales_to_write(layer)[..., None], self.cache[layer.id].k.dtype
            k, v = to_fp8(k, scales[0], dtype), to_fp8(v, scales[1], dtype)
        super().append(layer, slots, k, v)

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
        k, v = super().load(row, pages, slots)
        if not row.layer.cache_dtype:
            return k, v
        scales = self.scales_to_read(row)[..., None, None]
        return k * scales[0], v * scales[1]


@patch(HeadScaled.scales_to_read, ["wrong_scale"])
def head_scales_of_head_0_in_decode(self: HeadScaled, row: KernelRow) -> Tensor:
    """Decode takes the scales as scalars, and so reads the first head's."""
    return self.scales[row.layer.id][:, : 1 if row.q_len == 1 else None]


@patch(HeadScaled.scales_to_write, ["wrong_write", "wrong_conversion"])
def head_scales_written_as_one(self: HeadScaled, layer: Layer) -> Tensor:
    """The write divides every head by the first head's scale."""
    return self.scales[layer.id][:, :1]


@fault("correct-formats")
class Unpacking(Scaled):
    """Unpacks each format from the tensors that a kernel is given, in float32."""

    supports = replace(
        Base.supports, dtypes=get_args(DType), token_scales=FORMATS, latent_dims=[(576, 512)]
    )

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
        layer, cache = row.layer, self.scaled_cache(row.layer)
        if not layer.token_scales:
            return Base.load(self, row, pages, slots)
        k_scales, v_scales = (x.view(*x.shape[:2], -1) for x in self.scales(row, pages, slots))
        v = self.unpacked(cache.v[pages, slots], v_scales)
        if layer.latent:
            k = torch.cat([v, self.rope(cache.k[pages, slots])], -1)
        else:
            k = self.unpacked(cache.k[pages, slots], k_scales)
        return k.transpose(0, 1), v.transpose(0, 1)

    def unpacked(self, numbers: Tensor, scales: Tensor) -> Tensor:
        if numbers.dtype == torch.uint8:
            numbers = torch.stack(self.nibbles(numbers), -1).flatten(-2) - self.zero_points(scales)
            scales = (scales.view(torch.int32) & -16).view(torch.float32)
        return numbers.float() * scales.repeat_interleave(numbers.shape[-1] // scales.shape[-1], -1)

    def nibbles(self, packed: Tensor) -> Pair:
        """The even channels and the odd."""
        return packed % 16, packed // 16

    def zero_points(self, scales: Tensor) -> Tensor:
        return scales.view(torch.int32) & 15

    def rope(self, packed: Tensor) -> Tensor:
        return packed[..., 528:].view(self.model.dtype)


@patch(Unpacking.scales, ["wrong_scale"], supports=_BLOCKS)
def block_scales_of_block_0(self: Unpacking, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """The loop over V's channels never moves on to the next block's scale."""
    k_scales, v_scales = Unpacking.scales(self, row, pages, slots)
    return k_scales, v_scales[..., :1]


@patch(Unpacking.scales, ["wrong_scale"], supports=_BLOCKS)
def block_scales_in_bfloat16(self: Unpacking, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Rounds the scales to bfloat16, even for a model in float32."""
    k_scales, v_scales = Unpacking.scales(self, row, pages, slots)
    return k_scales.bfloat16().float(), v_scales.bfloat16().float()


@patch(Unpacking.append, ["wrong_conversion"], supports=_PACKED)
def packed_rope_written_as_fp8(
    self: Unpacking, layer: Layer, slots: Tensor, k: Tensor, v: Tensor
) -> None:
    """The write rounds a packed token's RoPE channels to FP8 too."""
    if layer.token_scales:
        k = torch.cat([v, k[..., layer.value_dim :].to(torch.float8_e4m3fn).to(k.dtype)], -1)
    Unpacking.append(self, layer, slots, k, v)


@patch(Unpacking.scales, ["wrong_scale"], kv_len=2, supports=_PACKED)
def packed_scales_by_page(self: Unpacking, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Looks for a packed token's scales at their offset in the page, and not in the token."""
    return Unpacking.scales(self, row, pages, slots * 0)


@patch(Unpacking.nibbles, ["wrong_layout"], supports=_INT4)
def int4_high_nibble_first(self: Unpacking, packed: Tensor) -> Pair:
    """Takes the even channel from the high half of a byte."""
    return packed // 16, packed % 16


@patch(Unpacking.zero_points, ["wrong_scale"], supports=_INT4)
def int4_read_as_symmetric(self: Unpacking, scales: Tensor) -> Tensor:
    """Takes 8 as the zero point of every vector."""
    return torch.full_like(scales, 8)
