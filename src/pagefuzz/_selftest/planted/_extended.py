"""The base backend with the features that change a call's operands.

It stands apart from `Base`, so that the search spends nothing on them for a fault that needs none.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, Call, Part, Work


class Extended(Base):
    """Takes FP8, latent and shared caches, ALiBi and masks, with one softmax in float32."""

    supports = replace(
        Base.supports,
        latent_dims=[(576, 512)],
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
        alibi=True,
        masks=["tree", "custom"],
        shared_cache=True,
    )

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> Call:
        return replace(super().prepare(layer, q, out), mask=self.batch.masks.get(layer.id))

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if layer.cache_dtype:
            dtype = self.cache[layer.id].k.dtype
            k, v = quantized(k, layer.k_scale, dtype), quantized(v, layer.v_scale, dtype)
        super().append(layer, slots, k, v)

    def part(self, row: Work, q: Tensor, keys: Tensor) -> Part:
        k, v = self.load(row, *self.locate(row, keys))
        logits = self.cap(row, self.logits(row, q, k))
        if row.layer.alibi:
            logits -= self.slopes(row)[:, None, None] * self.distances(row, keys)
        return self.softmax(row, self.mask(row, logits, self.visible(row, keys)), v)

    def load(self, row: Work, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        (k, v), (k_scale, v_scale) = super().load(row, pages, slots), self.cache_scales(row)
        return (k, v) if k_scale == v_scale == 1 else (k.mul_(k_scale), v.mul_(v_scale))

    def cache_scales(self, row: Work) -> tuple[float, float]:
        layer = row.layer
        return (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1, 1)

    def slopes(self, row: Work) -> Tensor:
        return row.call.lse.new_tensor(row.layer.alibi)

    def distances(self, row: Work, keys: Tensor) -> Tensor:
        """`[q_len, keys]`"""
        return (keys - self.positions(row)).abs_()

    def visible(self, row: Work, keys: Tensor) -> Tensor:
        if row.call.mask is None:
            return super().visible(row, keys)
        return self.given_mask(row, row.call.mask[row.tokens, : row.kv_len])[:, keys]

    def given_mask(self, row: Work, lines: Tensor) -> Tensor:
        """`[q_len, kv_len]`. `lines` is a view of the caller's mask."""
        return lines


class PackedMasks(Extended):
    """Reads masks from one buffer of bits, in which each row starts at a byte."""

    def kernel(self, call: Call) -> None:
        if call.mask is not None:
            rows = (call.mask[row.tokens, : row.kv_len].flatten() for row in self.rows(call))
            segments = list(map(_packed, rows))
            self.packed = torch.cat(segments)
            self.byte_offsets = torch.tensor([0, *map(len, segments)]).cumsum(0)
        super().kernel(call)

    def first_bit(self, row: Work) -> int:
        return 8 * int(self.byte_offsets[row.number])

    def given_mask(self, row: Work, lines: Tensor) -> Tensor:
        bits = self.first_bit(row) + row.arange(0, lines.numel()).view(lines.shape)
        return self.packed[bits >> 3] >> (bits & 7) & 1 > 0


def quantized(tokens: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (tokens.float() / scale).clamp_(-largest, largest).to(dtype)


def _packed(flags: Tensor) -> Tensor:
    octets = torch.nn.functional.pad(flags, (0, -len(flags) % 8)).view(-1, 8)
    return (octets << torch.arange(8)).sum(1).to(torch.uint8)
