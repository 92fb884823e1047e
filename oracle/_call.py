"""One attention call: its tensors, and the rules that its layer's options turn on."""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz.oracle._logits import modify_logits
from pagefuzz.oracle._quantization import dequantized
from pagefuzz.oracle._visibility import Positions, key_range
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import PER_HEAD

Ints = NDArray[Any]


class Queries(NamedTuple, Generic[Positions]):
    """Each one's index in `q`, its position, its row's length, and its first and last key."""

    token: Positions
    position: Positions
    kv_len: Positions
    first: Positions
    last: Positions

    @staticmethod
    def of(
        layer: Layer, token: Ints, position: Ints, kv_len: Ints, row_start: Ints | None = None
    ) -> "Queries[Ints]":
        """Give `row_start` with a mask: in a tree, a query may lie as early as its row's first."""
        if row_start is None:
            return Queries(token, position, kv_len, *key_range(layer, position, kv_len))
        return Queries(token, position, kv_len, key_range(layer, row_start, kv_len)[0], kv_len - 1)


@dataclass(frozen=True)
class Call:
    layer: Layer
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    # On the host, so that planning the work never waits for the device.
    # Row `r` of the table has the queries from `q_indptr[r]` on.
    q_indptr: Ints
    queries: Queries[Ints]
    mask: Tensor | None = None
    # A number, or float64 `[kv_heads, 1, 1]`.
    k_scale: float | Tensor = 1.0
    v_scale: float | Tensor = 1.0
    selected: Tensor | None = None

    def visible(self, q: Queries[Tensor], k: Tensor) -> Tensor:
        """Whether each of some `queries` sees the key at each position `k`."""
        seen = k <= q.last
        if np.count_nonzero(self.queries.first):
            seen &= k >= q.first
        if self.mask is not None:
            seen &= self.mask[q.token, k.minimum(q.last)]
        if self.selected is not None:
            listed = self.selected[q.token[..., 0]].long().sort().values
            keys = k.expand_as(seen).contiguous()
            places = torch.searchsorted(listed, keys).clamp_(max=listed.shape[-1] - 1)
            seen &= listed.gather(-1, places) == keys
        return seen

    def logits(self, products: Tensor, q: Queries[Tensor], k: Tensor) -> Tensor:
        """From scale·q·k, which is `[..., q_heads, queries, keys]`."""
        return modify_logits(self.layer, products, q.position, k)

    def gather(self, rows: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """K and V at positions `[rows, keys]`, dequantized, as `[rows, heads, keys, dim]`."""
        page_size = self.k_cache.shape[1]
        pages, slots = self.page_table[rows, k.floor_divide(page_size)], k.remainder(page_size)
        return (
            dequantized(self.k_cache[pages, slots].transpose(1, 2), self.k_scale),
            dequantized(self.v_cache[pages, slots].transpose(1, 2), self.v_scale),
        )

    def of_heads(self, heads: slice) -> "Call":
        """Some query heads that share a KV head."""
        kv = slice(heads.start // self.layer.group, heads.start // self.layer.group + 1)
        return replace(
            self,
            layer=head_group(self.layer, heads),
            q=self.q[:, heads],
            k_cache=self.k_cache[:, :, kv],
            v_cache=self.v_cache[:, :, kv],
            k_scale=self.k_scale[kv] if isinstance(self.k_scale, Tensor) else self.k_scale,
            v_scale=self.v_scale[kv] if isinstance(self.v_scale, Tensor) else self.v_scale,
        )


def by_head(scale: float | Tensor) -> float | Tensor:
    """A scale as `Call` holds it."""
    return scale.double().reshape(-1, 1, 1) if isinstance(scale, Tensor) else scale


def head_group(layer: Layer, heads: slice) -> Layer:
    """The layer cut down to some query heads that share a KV head."""
    own = {field: values[heads] for field in PER_HEAD if (values := getattr(layer, field))}
    return msgspec.structs.replace(layer, q_heads=heads.stop - heads.start, kv_heads=1, **own)
