"""Tensors that are taken to be laid out otherwise than they are."""

from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs
from pagefuzz._selftest.planted._catalog import MISPLACED, fault


@fault("decode-q-taken-as-dense", ["wrong_query", "wrong_layout"], rows=2)
class DecodeQTakenAsDense(Base):
    """Decode ignores the token stride of a Q that is sliced from a fused QKV."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        if self.batch.max_q_len == 1:
            q = q.as_strided(q.shape, (layer.q_heads * layer.head_dim, layer.head_dim, 1))
        return super().prepare(layer, q, out)


@fault("new-v-taken-as-dense", ["wrong_write"])
class NewVTakenAsDense(Base):
    """The append ignores the token stride of a V that is sliced from a fused QKV."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        dense = (layer.kv_heads * layer.value_dim, layer.value_dim, 1)
        super().write(layer, k, v.as_strided(v.shape, dense))


@fault("interleaved-v-stride", ["wrong_layout", *MISPLACED])
class InterleavedVStride(Base):
    """Where each page holds its K and then its V, it steps through V as if K were not between."""

    def cache_to_read(self, layer: Layer) -> KVCache:
        k, v = self.cache[layer.id]
        if self.model.pools[layer.pool].storage == "interleaved":
            v = v.as_strided(v.shape, (v[0].numel(), *v.stride()[1:]))
        return KVCache(k, v)


@fault("layout-told-from-shape", ["wrong_layout", "wrong_kv_head", *MISPLACED])
class LayoutToldFromShape(Base):
    """Tells HND from NHD by shape, which fails with as many KV heads as slots in a page."""

    def cache_to_read(self, layer: Layer) -> KVCache:
        (k, v), pool = self.cache[layer.id], self.model.pools[layer.pool]
        is_square = pool.layout == "HND" and pool.page_size == layer.kv_heads
        return KVCache(k.transpose(1, 2), v.transpose(1, 2)) if is_square else KVCache(k, v)
