"""Tensors that are taken to be laid out otherwise than they are."""

from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs
from pagefuzz._selftest.planted._catalog import MISPLACED, patch


@patch(Base.prepare, ["wrong_query", "wrong_layout"], rows=2)
def decode_q_taken_as_dense(self: Base, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
    """Decode ignores the token stride of a Q that is sliced from a fused QKV."""
    if self.batch.max_q_len == 1:
        q = q.as_strided(q.shape, (layer.q_heads * layer.head_dim, layer.head_dim, 1))
    return Base.prepare(self, layer, q, out)


@patch(Base.write, ["wrong_write"])
def new_v_taken_as_dense(self: Base, layer: Layer, k: Tensor, v: Tensor) -> None:
    """The append ignores the token stride of a V that is sliced from a fused QKV."""
    dense = (layer.kv_heads * layer.value_dim, layer.value_dim, 1)
    Base.write(self, layer, k, v.as_strided(v.shape, dense))


@patch(Base.cache_to_read, ["wrong_layout", *MISPLACED])
def interleaved_v_stride(self: Base, layer: Layer) -> KVCache:
    """Where each page holds its K and then its V, it steps through V as if K were not between."""
    k, v = self.cache[layer.id]
    if self.model.pools[layer.pool].storage == "interleaved":
        v = v.as_strided(v.shape, (v[0].numel(), *v.stride()[1:]))
    return KVCache(k, v)


@patch(Base.cache_to_read, ["wrong_layout", "wrong_kv_head", *MISPLACED])
def layout_told_from_shape(self: Base, layer: Layer) -> KVCache:
    """Tells HND from NHD by shape, which fails with as many KV heads as slots in a page."""
    (k, v), pool = self.cache[layer.id], self.model.pools[layer.pool]
    is_square = pool.layout == "HND" and pool.page_size == layer.kv_heads
    return KVCache(k.transpose(1, 2), v.transpose(1, 2)) if is_square else KVCache(k, v)
