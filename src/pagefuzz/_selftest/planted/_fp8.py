"""FP8 caches that are written or read with the wrong scales, or as the wrong type."""

import msgspec
import torch
from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import KernelRow
from pagefuzz._selftest.planted._catalog import fault
from pagefuzz._selftest.planted._extended import Extended


@fault("fp8-v-scale-lost-in-splits", ["option_ignored"], kv_len=513)
class Fp8VScaleLostInSplits(Extended):
    """Only the path for a single split of 512 multiplies by the V scale."""

    split = 512

    def cache_scales(self, row: KernelRow) -> tuple[float, float]:
        k_scale, v_scale = super().cache_scales(row)
        return k_scale, 1 if row.kv_len - row.first_key > self.split else v_scale


@fault("fp8-k-scale-twice-with-softcap", ["wrong_scale"])
class Fp8KScaleTwiceWithSoftcap(Extended):
    """The path with a soft cap folds the K scale into the logits, though the keys have it."""

    def cap(self, row: KernelRow, logits: Tensor) -> Tensor:
        k_scale = self.cache_scales(row)[0]
        return super().cap(row, logits.mul_(k_scale) if row.layer.softcap else logits)


@fault("fp8-scales-swapped-in-hnd-write", ["wrong_write"])
class Fp8ScalesSwappedInHndWrite(Extended):
    """The append for the HND layout divides K by the V scale, and V by the K scale."""

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if self.model.pools[layer.pool].layout == "HND":
            layer = msgspec.structs.replace(layer, k_scale=layer.v_scale, v_scale=layer.k_scale)
        super().append(layer, slots, k, v)


@fault("fp8-e5m2-as-e4m3-in-graphs", ["wrong_layout"])
class Fp8E5m2AsE4m3InGraphs(Extended):
    """Graphs are planned for one type of FP8, and read an e5m2 cache as e4m3."""

    def cache_to_read(self, layer: Layer) -> KVCache:
        if self.batch.bucket and layer.cache_dtype:
            return KVCache(*(k_or_v.view(torch.float8_e4m3fn) for k_or_v in self.cache[layer.id]))
        return self.cache[layer.id]


@fault("fp8-scales-on-16-bit-cache", ["wrong_scale"])
class Fp8ScalesOn16BitCache(Extended):
    """Decode applies a checkpoint's scales even to a cache that is not quantized."""

    def cache_scales(self, row: KernelRow) -> tuple[float, float]:
        layer = row.layer
        return (layer.k_scale, layer.v_scale) if row.q_len == 1 else super().cache_scales(row)
