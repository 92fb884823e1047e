"""MLA: a latent cache of 576 channels whose first 512 are V, and prefill with QK 192 and V 128.

In both, the last 64 channels of q and K hold the rotary part.
"""

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import KernelRow, Pair
from pagefuzz._selftest.planted._catalog import patch
from pagefuzz._selftest.planted._extended import Extended


@patch(Extended.layer_to_run, ["wrong_scale"])
def latent_scale_of_cache_width(self: Extended, layer: Layer) -> Layer:
    """Absorbed decode takes its scale from the width of the cache, not from the model."""
    is_absorbed = layer.latent and self.batch.max_q_len == 1
    return msgspec.structs.replace(layer, scale=layer.head_dim**-0.5) if is_absorbed else layer


@patch(Extended.queries, ["wrong_layout"])
def latent_rope_lost_past_64_heads(self: Extended, row: KernelRow) -> Tensor:
    """With a latent cache, only the first tile of 64 query heads loads its rotary part."""
    q = Extended.queries(self, row)
    if row.layer.latent:
        q[64:, :, row.layer.value_dim :] = 0
    return q


@patch(Extended.load, ["wrong_layout"], q_len=2, kv_len=2)
def latent_values_from_the_end(
    self: Extended, row: KernelRow, pages: Tensor, slots: Tensor
) -> Pair:
    """The path that verifies up to 4 drafts takes V from a latent's last channels."""
    (k, v), layer = Extended.load(self, row, pages, slots), row.layer
    return k, k[..., -layer.value_dim :] if layer.latent and 1 < row.q_len <= 4 else v


@patch(Extended.logits, ["wrong_layout"], q_len=2, kv_len=3)
def qk_192_rope_lost_in_context(self: Extended, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
    """Prefill with QK 192 and V 128 gathers its cached keys at V's width, without the rest."""
    if row.q_len > 1 and (row.layer.head_dim, row.layer.value_dim) == (192, 128):
        k[:, self.keys(row) < row.kv_len - row.q_len, 128:] = 0
    return Extended.logits(self, row, q, k)
