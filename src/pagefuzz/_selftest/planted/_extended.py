"""The base backend with the features that change a call's operands.

It is separate from `Base`, so that a search draws them only for faults that need them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz.backends._common import to_fp8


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

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        return replace(super().prepare(layer, q, out), mask=self.batch.masks.get(layer.id))

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if layer.cache_dtype:
            dtype = self.cache[layer.id].k.dtype
            k, v = to_fp8(k, layer.k_scale, dtype), to_fp8(v, layer.v_scale, dtype)
        super().append(layer, slots, k, v)

    def bias(self, row: KernelRow, logits: Tensor, keys: Tensor) -> Tensor:
        if row.layer.alibi:
            logits -= self.slopes(row)[:, None, None] * self.distances(row, keys)
        return logits

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        (k, v), (k_scale, v_scale) = super().load(row, pages, slots), self.cache_scales(row)
        return (k, v) if k_scale == v_scale == 1 else (k.mul_(k_scale), v.mul_(v_scale))

    def cache_scales(self, row: KernelRow) -> tuple[float, float]:
        layer = row.layer
        return (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1, 1)

    def slopes(self, row: KernelRow) -> Tensor:
        return row.args.lse.new_tensor(row.layer.alibi)

    def distances(self, row: KernelRow, keys: Tensor) -> Tensor:
        """`[q_len, keys]`"""
        return (keys - self.positions(row)).abs_()

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        if row.args.mask is None:
            return super().visible(row, keys)
        return self.given_mask(row, row.args.mask[row.tokens, : row.kv_len])[:, keys]

    def given_mask(self, row: KernelRow, row_mask: Tensor) -> Tensor:
        """`[q_len, kv_len]`. `row_mask` is a view of the caller's mask."""
        return row_mask


class PackedMasks(Extended):
    """Reads masks from one buffer of bits, in which each row starts at a byte."""

    def kernel(self, args: KernelArgs) -> None:
        if args.mask is not None:
            rows = (args.mask[row.tokens, : row.kv_len].flatten() for row in self.rows(args))
            segments = list(map(_packed, rows))
            self.packed = torch.cat(segments)
            self.byte_offsets = torch.tensor([0, *map(len, segments)]).cumsum(0)
        super().kernel(args)

    def first_bit(self, row: KernelRow) -> int:
        return 8 * int(self.byte_offsets[row.number])

    def given_mask(self, row: KernelRow, row_mask: Tensor) -> Tensor:
        bits = self.first_bit(row) + row.arange(0, row_mask.numel()).view(row_mask.shape)
        return self.packed[bits >> 3] >> (bits & 7) & 1 > 0


def _packed(flags: Tensor) -> Tensor:
    octets = torch.nn.functional.pad(flags, (0, -len(flags) % 8)).view(-1, 8)
    return (octets << torch.arange(8)).sum(1).to(torch.uint8)
