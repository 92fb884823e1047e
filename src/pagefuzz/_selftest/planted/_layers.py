"""One plan for layers that are not the same, and layers that read another's cache."""

import msgspec
from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelRow, Pair
from pagefuzz._selftest.planted._catalog import MISPLACED, fault, patch
from pagefuzz._selftest.planted._extended import Extended

_CACHE_SHAPE = ("pool", "kv_heads", "head_dim", "value_dim", "latent", "cache_dtype")


@patch(Base.layer_to_run, ["option_ignored", "saw_masked_keys", "missed_keys"], kv_len=2)
def window_of_first_layer(self: Base, layer: Layer) -> Layer:
    """Plans once for each pool, with the window of the pool's first layer."""
    first = next(each for each in self.layers if each.pool == layer.pool)
    return msgspec.structs.replace(layer, window=first.window)


@patch(Base.load, ["wrong_kv_head"])
def group_of_first_layer(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Maps query heads to KV heads by the first layer's group."""
    (k, v), layer, group = Base.load(self, row, pages, slots), row.layer, self.layers[0].group
    if layer.group == group or layer.kv_heads == 1:
        return k, v
    heads = row.arange(0, layer.q_heads) // group % layer.kv_heads
    return k[heads], v[heads]


@patch(Base.cache_to_read, ["wrong_layout", *MISPLACED])
def layer_id_as_index(self: Base, layer: Layer) -> KVCache:
    """Indexes the list of caches by layer id, though ids are sparse, if the shapes match."""
    own, caches = self.cache[layer.id], list(self.cache.values())
    other = caches[layer.id] if layer.id < len(caches) else own
    return other if (other.k.shape, other.v.shape) == (own.k.shape, own.v.shape) else own


def _nearest_like(reader: Layer, layers: list[Layer]) -> int:
    """The last layer before it with a cache of the same shape, which may be the right one."""
    return max(
        layer.id
        for layer in layers
        if layer.id < reader.id and layer.shares_cache is None
        if all(getattr(layer, name) == getattr(reader, name) for name in _CACHE_SHAPE)
    )


@patch(Extended.cache_to_read, ["wrong_layout"])
def shared_cache_of_nearest_layer(self: Extended, layer: Layer) -> KVCache:
    """A layer without a cache of its own reads the nearest of that shape, not the named one."""
    return self.cache[layer.id if layer.shares_cache is None else _nearest_like(layer, self.layers)]


@fault("shared-cache-written-twice", ["wrong_write"])
class SharedCacheWrittenTwice(Extended):
    """A layer that reads another's cache appends to it too, from the last K and V of that shape."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.kept[layer.id] = (k, v)
        super().write(layer, k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        if layer.shares_cache is not None:
            super().write(layer, *self.kept[_nearest_like(layer, self.layers)])
        return super().attend(layer, q, out)
