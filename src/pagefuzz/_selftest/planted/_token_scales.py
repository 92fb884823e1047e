"""Caches of 8 bits with a scale for each token and head."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelRow, Pair
from pagefuzz._selftest.planted._catalog import fault, patch
from pagefuzz.backends._scaled import ScaledKVCache
from pagefuzz.scenario._formats import LARGEST


@fault("correct-token-scales")
class Scaled(Base):
    """Multiplies each token's numbers by its scale as it loads them, in float32."""

    supports = replace(Base.supports, token_scales=["int8", "float8_e4m3fn"])

    def scaled_cache(self, layer: Layer) -> ScaledKVCache:
        return cast(ScaledKVCache, self.cache[layer.id])

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        live, size = slots >= 0, self.model.pools[layer.pool].page_size
        self.cache[layer.id].load(slots[live] // size, slots[live] % size, k[live], v[live])

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
        k, v = super().load(row, pages, slots)
        if not row.layer.token_scales:
            return k, v
        k_scales, v_scales = self.scales(row, pages, slots)
        return k * k_scales.T[..., None], v * v_scales.T[..., None]

    def scales(self, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
        """Of K and of V, `[keys, kv_heads]`."""
        cache = self.scaled_cache(row.layer)
        return cache.k_scale_cache[pages, slots], cache.v_scale_cache[pages, slots]


@patch(Scaled.scales, ["wrong_scale"])
def token_scales_of_head_0(self: Scaled, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Leaves the head out of the address of a V scale."""
    k_scales, v_scales = Scaled.scales(self, row, pages, slots)
    return k_scales, v_scales[:, :1].expand_as(v_scales)


@patch(Scaled.scales, ["wrong_scale"], kv_len=2)
def token_scales_by_page(self: Scaled, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Decode loads one scale for a page, that of its first slot."""
    return Scaled.scales(self, row, pages, slots * (row.q_len > 1))


@patch(Scaled.scales, ["wrong_scale"])
def token_scales_as_exponents(self: Scaled, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Reads only the exponent of a V scale, as for a format whose scales are powers of two."""
    k_scales, v_scales = Scaled.scales(self, row, pages, slots)
    return k_scales, v_scales.log2().floor().exp2()


@patch(Scaled.append, ["wrong_conversion"])
def int8_write_truncates(self: Scaled, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """The cast to int8 has no rounding before it."""
    if layer.token_scales == "int8":
        scale = k.float().abs().amax(-1, keepdim=True) / LARGEST["int8"]
        k = ((k / scale).trunc() * scale).to(k.dtype)
    Scaled.append(self, layer, slots, k, v)


@patch(Scaled.append, ["wrong_write", "wrong_conversion"])
def token_scale_stale_in_decode(
    self: Scaled, layer: Layer, slots: Tensor, k: Tensor, v: Tensor
) -> None:
    """The append for one token stores V's numbers, and leaves the slot's old scale."""
    if not layer.token_scales or torch.count_nonzero(slots >= 0) > 1:
        return Scaled.append(self, layer, slots, k, v)
    scales = self.scaled_cache(layer).v_scale_cache
    old = scales.clone()
    Scaled.append(self, layer, slots, k, v)
    scales.copy_(old)
    return None
