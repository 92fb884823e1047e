"""Layers that read another layer's cache."""

from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._catalog import fault
from pagefuzz._selftest.planted._extended import Extended

_CACHE_SHAPE = ("pool", "kv_heads", "head_dim", "value_dim", "latent", "cache_dtype")


class _Readers(Extended):
    def nearest_like(self, reader: Layer) -> int:
        """The last layer before it with a cache of the same shape, which may be the right one."""
        return max(
            layer.id
            for layer in self.layers
            if layer.id < reader.id and layer.shares_cache is None
            if all(getattr(layer, name) == getattr(reader, name) for name in _CACHE_SHAPE)
        )


@fault("shared-cache-of-nearest-layer", ["wrong_layout"])
class SharedCacheOfNearestLayer(_Readers):
    """A layer without a cache of its own reads the nearest of that shape, not the named one."""

    def cache_to_read(self, layer: Layer) -> KVCache:
        return self.cache[layer.id if layer.shares_cache is None else self.nearest_like(layer)]


@fault("shared-cache-written-twice", ["wrong_write"])
class SharedCacheWrittenTwice(_Readers):
    """A layer that reads another's cache appends to it too, from the last K and V of that shape."""

    def start(self) -> None:
        self.new: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new[layer.id] = (k, v)
        super().write(layer, k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        if layer.shares_cache is not None:
            super().write(layer, *self.new[self.nearest_like(layer)])
        return super().attend(layer, q, out)
