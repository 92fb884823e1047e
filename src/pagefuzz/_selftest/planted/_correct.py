"""Correct backends that round differently. None may raise an alarm."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, by_group
from pagefuzz._selftest.planted._catalog import fault, patch
from pagefuzz._selftest.planted._chunked import CHUNKED, CHUNKED_MLA, ChunkedContext
from pagefuzz._selftest.planted._extended import Extended, PackedMasks
from pagefuzz._selftest.planted._glue import FA3, FLASHINFER

fault("correct-base")(Base)
fault("correct-extended")(Extended)
fault("correct-chunked-merge", supports=CHUNKED)(ChunkedContext)
fault("correct-chunked-merge-fa3", wraps=FA3, supports=CHUNKED_MLA)(ChunkedContext)
fault("correct-chunked-merge-flashinfer", wraps=FLASHINFER, supports=CHUNKED | {"window": True})(
    ChunkedContext
)


@fault("correct-split-kv")
class SplitKV(Base):
    """Cuts each context into equal splits, and merges them by LSE."""

    supports = replace(Base.supports, knobs={"splits": (2, 3, 7, 32)})

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return list(keys.split(max(16, -(-len(keys) // self.model.knobs["splits"]))))

    def merge(self, row: KernelRow, states: list[State]) -> State:
        # As split kernels do. The LSE is rounded, so these weights do not quite sum to 1.
        outs, lses = map(torch.stack, zip(*states, strict=True))
        lse = lses.logsumexp(0)
        return State(((lses - lse).exp()[..., None] * outs).sum(0), lse)


@patch(Base.softmax)
def correct_online_softmax(self: Base, row: KernelRow, logits: Tensor, v: Tensor) -> State:
    """Rescales a running sum tile by tile, from the last key to the first, in base 2."""
    acc, row_max = self.empty_state(row)
    row_sum = torch.zeros_like(row_max)
    tile = max(16, -(-logits.shape[-1] // 16))
    tiles = zip(logits.split(tile, -1), v.split(tile, 1), strict=True)
    for scores, values in reversed(list(tiles)):
        scores = scores * math.log2(math.e)
        previous, row_max = row_max, row_max.maximum(scores.amax(-1))
        shift = row_max.nan_to_num(neginf=0)
        weights, rescale = (scores - shift[..., None]).exp2(), (previous - shift).exp2()
        row_sum = row_sum * rescale + weights.sum(-1)
        acc = acc * rescale[..., None] + by_group(weights, values)
    return State(acc / row_sum[..., None], (row_max + row_sum.log2()) * math.log(2))


@fault("correct-low-precision-weights")
class LowPrecisionWeights(Base):
    """Rounds the weights to the cache's type before it multiplies by V, as tensor cores need."""

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        row_max = logits.amax(-1, keepdim=True)
        weights = (logits - row_max).exp()
        row_sum = weights.sum(-1, keepdim=True)
        out = by_group(weights.to(self.model.dtype).float(), v) / row_sum
        return State(out, (row_max + row_sum.log())[..., 0])


@fault("correct-late-scales")
class LateScales(PackedMasks, LowPrecisionWeights):
    """Scales logits and output in place of an FP8 cache, and counts ALiBi from the row's start."""

    split = 256

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return Base.load(self, row, pages, slots)

    def logits(self, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
        return super().logits(row, q, k).mul_(self.cache_scales(row)[0])

    def distances(self, row: KernelRow, keys: Tensor) -> Tensor:
        # Under a causal mask, the query's position shifts all its logits alike.
        return -keys if row.layer.causal else super().distances(row, keys)

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        # A split may be hidden from a query altogether, and then weighs nothing.
        out, lse = super().softmax(row, logits, v)
        is_hidden = logits.amax(-1) == -torch.inf
        out = out.masked_fill_(is_hidden[..., None], 0) * self.cache_scales(row)[1]
        return State(out, lse.masked_fill_(is_hidden, -torch.inf))
