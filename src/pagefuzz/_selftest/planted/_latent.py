"""MLA: a latent cache of 576 channels whose first 512 are V, and prefill with QK 192 and V 128.

In both, the last 64 channels of q and K hold the rotary part.
"""

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import KernelArgs, KernelRow, State
from pagefuzz._selftest.planted._catalog import fault
from pagefuzz._selftest.planted._extended import Extended


@fault("latent-scale-of-cache-width", ["wrong_scale"])
class LatentScaleOfCacheWidth(Extended):
    """Absorbed decode takes its scale from the width of the cache, not from the model."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        if layer.latent and self.batch.max_q_len == 1:
            layer = msgspec.structs.replace(layer, scale=layer.head_dim**-0.5)
        return super().prepare(layer, q, out)


@fault("latent-rope-lost-past-64-heads", ["wrong_layout"])
class LatentRopeLostPast64Heads(Extended):
    """With a latent cache, only the first tile of 64 query heads loads its rotary part."""

    def queries(self, row: KernelRow) -> Tensor:
        q = super().queries(row)
        if row.layer.latent:
            q[64:, :, row.layer.value_dim :] = 0
        return q


@fault("latent-values-from-the-end", ["wrong_layout"], q_len=2, kv_len=2)
class LatentValuesFromTheEnd(Extended):
    """The path that verifies up to 4 drafts takes V from a latent's last channels."""

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        (k, v), layer = super().load(row, pages, slots), row.layer
        return k, k[..., -layer.value_dim :] if layer.latent and 1 < row.q_len <= 4 else v


@fault("qk-192-rope-lost-in-context", ["wrong_layout"], q_len=2, kv_len=3)
class Qk192RopeLostInContext(Extended):
    """Prefill with QK 192 and V 128 gathers its cached keys at V's width, without the rest."""

    def attend_keys(self, row: KernelRow, q: Tensor, keys: Tensor) -> State:
        self.is_cached = keys < row.kv_len - row.q_len
        return super().attend_keys(row, q, keys)

    def logits(self, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
        if row.q_len > 1 and (row.layer.head_dim, row.layer.value_dim) == (192, 128):
            k[:, self.is_cached, 128:] = 0
        return super().logits(row, q, k)
