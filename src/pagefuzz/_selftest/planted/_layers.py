"""One plan for layers that are not the same."""

import msgspec
from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import MISPLACED, fault


@fault("window-of-first-layer", ["option_ignored", "saw_masked_keys", "missed_keys"], kv_len=2)
class WindowOfFirstLayer(Base):
    """Plans once for each pool, with the window of the pool's first layer."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        first = next(each for each in self.layers if each.pool == layer.pool)
        return super().prepare(msgspec.structs.replace(layer, window=first.window), q, out)


@fault("group-of-first-layer", ["wrong_kv_head"])
class GroupOfFirstLayer(Base):
    """Maps query heads to KV heads by the first layer's group."""

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        (k, v), layer, group = super().load(row, pages, slots), row.layer, self.layers[0].group
        if layer.group == group or layer.kv_heads == 1:
            return k, v
        heads = row.arange(0, layer.q_heads) // group % layer.kv_heads
        return k[heads], v[heads]


@fault("layer-id-as-index", ["wrong_layout", *MISPLACED])
class LayerIdAsIndex(Base):
    """Indexes the list of caches by layer id, though ids are sparse, if the shapes match."""

    def cache_to_read(self, layer: Layer) -> KVCache:
        own, caches = self.cache[layer.id], list(self.cache.values())
        other = caches[layer.id] if layer.id < len(caches) else own
        return other if (other.k.shape, other.v.shape) == (own.k.shape, own.v.shape) else own
