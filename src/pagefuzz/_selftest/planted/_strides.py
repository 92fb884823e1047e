"""Tensors that are taken to be laid out otherwise than they are."""

from dataclasses import replace

from torch import Tensor

from pagefuzz import KVCache, Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs
from pagefuzz._selftest.planted._catalog import MISPLACED, Family, fault


@fault("decode-q-taken-as-dense", Family.STRIDES, ["wrong_query", "wrong_layout"], rows=2)
class DecodeQTakenAsDense(Base):
    """Decode ignores the token stride of a Q that is sliced from a fused QKV."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        if self.batch.max_q_len == 1:
            q = q.as_strided(q.shape, (layer.q_heads * layer.head_dim, layer.head_dim, 1))
        return super().prepare(layer, q, out)


@fault("new-v-taken-as-dense", Family.STRIDES, ["wrong_write"])
class NewVTakenAsDense(Base):
    """The append ignores the token stride of a V that is sliced from a fused QKV."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        dense = (layer.kv_heads * layer.value_dim, layer.value_dim, 1)
        super().write(layer, k, v.as_strided(v.shape, dense))


@fault("interleaved-v-stride", Family.STRIDES, ["wrong_layout", *MISPLACED])
class InterleavedVStride(Base):
    """Where each page holds its K and then its V, it steps through V as if K were not between."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        args = super().prepare(layer, q, out)
        if self.model.pools[layer.pool].storage != "interleaved":
            return args
        k, v = args.cache
        return replace(
            args, cache=KVCache(k, v.as_strided(v.shape, (v[0].numel(), *v.stride()[1:])))
        )


@fault("layout-told-from-shape", Family.STRIDES, ["wrong_layout", "wrong_kv_head", *MISPLACED])
class LayoutToldFromShape(Base):
    """Tells HND from NHD by shape, which fails with as many KV heads as slots in a page."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        args, pool = super().prepare(layer, q, out), self.model.pools[layer.pool]
        if pool.layout != "HND" or pool.page_size != layer.kv_heads:
            return args
        return replace(args, cache=KVCache(*(k_or_v.transpose(1, 2) for k_or_v in args.cache)))
