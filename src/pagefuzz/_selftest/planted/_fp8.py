"""FP8 caches that are written or read with the wrong scales, or as the wrong type."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import fault, patch
from pagefuzz._selftest.planted._extended import Extended


@patch(Extended.cache_scales, ["option_ignored"], kv_len=513, split=512)
def fp8_v_scale_lost_in_splits(self: Extended, row: KernelRow) -> tuple[float, float]:
    """Only the path for a single split of 512 multiplies by the V scale."""
    k_scale, v_scale = Extended.cache_scales(self, row)
    return k_scale, 1 if row.kv_len - row.first_key > 512 else v_scale


@patch(Extended.cap, ["wrong_scale"])
def fp8_k_scale_twice_with_softcap(self: Extended, row: KernelRow, logits: Tensor) -> Tensor:
    """The path with a soft cap folds the K scale into the logits, though the keys have it."""
    k_scale = self.cache_scales(row)[0]
    return Extended.cap(self, row, logits.mul_(k_scale) if row.layer.softcap else logits)


@patch(Extended.append, ["wrong_write"])
def fp8_scales_swapped_in_hnd_write(
    self: Extended, layer: Layer, slots: Tensor, k: Tensor, v: Tensor
) -> None:
    """The append for the HND layout divides K by the V scale, and V by the K scale."""
    if self.model.pools[layer.pool].layout == "HND":
        layer = msgspec.structs.replace(layer, k_scale=layer.v_scale, v_scale=layer.k_scale)
    Extended.append(self, layer, slots, k, v)


@patch(Extended.cache_to_read, ["wrong_layout"])
def fp8_e5m2_as_e4m3_in_graphs(self: Extended, layer: Layer) -> KVCache:
    """Graphs are planned for one type of FP8, and read an e5m2 cache as e4m3."""
    if self.batch.bucket and layer.cache_dtype:
        return KVCache(*(k_or_v.view(torch.float8_e4m3fn) for k_or_v in self.cache[layer.id]))
    return self.cache[layer.id]


@patch(Extended.cache_scales, ["wrong_scale"])
def fp8_scales_on_16_bit_cache(self: Extended, row: KernelRow) -> tuple[float, float]:
    """Decode applies a checkpoint's scales even to a cache that is not quantized."""
    layer = row.layer
    return (layer.k_scale, layer.v_scale) if row.q_len == 1 else Extended.cache_scales(self, row)


@fault("correct-fnuz")
class Fnuz(Extended):
    """Has AMD's e4m3, whose largest number is 240 and whose negative zero is NaN."""

    supports = replace(Base.supports, cache_dtypes=["float8_e4m3fnuz"])


@patch(Fnuz.append, ["wrong_conversion"])
def fnuz_saturates_at_448(self: Fnuz, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """The write clamps to the range of the other e4m3."""
    if layer.cache_dtype:
        k, v = (k.float() / layer.k_scale, v.float() / layer.v_scale)
        k, v = (each.clamp(-448, 448).to(torch.float8_e4m3fnuz) for each in (k, v))
    Base.append(self, layer, slots, k, v)
