"""Faults that need several sizes to be large together."""

import torch
from engine import QUERY_TILE, SMS, Engine, Sequence
from kernel import Block
from torch import Tensor

from pagefuzz import Batch, Layer


class MergeScratch(Engine):
    """The merge stages a row's LSEs in 512 floats, heads times splits, and loses later splits."""

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        return super().split(layer, sequence, splits)[: max(1, 512 // layer.q_heads)]


class OnePassKernel(Engine):
    """Over 512 rows times heads pick the one-pass kernel, though it holds only 8,192 logits."""

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        if len(decodes) * layer.q_heads <= 512:
            return super().schedule_decodes(layer, decodes)
        blocks = [block for each in decodes for block in self.split(layer, each, 1)]
        return [block._replace(end=min(block.end, block.start + 8192)) for block in blocks]


class KeyIndex(Engine):
    """The flat index of all decode rows' keys is sized for one longest context, 128k or more."""

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        blocks, room = [], max(2**17, self.limits.max_kv_len)
        for block in super().schedule_decodes(layer, decodes):
            if room > 0:
                blocks.append(block._replace(end=min(block.end, block.start + room)))
            room -= block.keys
        return blocks


class MergeGrid(Engine):
    """The grid that merges in a prefill's context, tokens times heads, is capped at 65,535."""

    def tile(self, layer: Layer, sequence: Sequence, size: int = QUERY_TILE) -> list[Block]:
        merged_tokens, blocks = 65535 // layer.q_heads, []
        for block in super().tile(layer, sequence, size):
            if block.start >= sequence.context:
                blocks.append(block)
            elif block.token < merged_tokens:
                queries = min(block.queries, merged_tokens - block.token)
                blocks.append(block._replace(queries=queries))
        return blocks


class SlicedWrite(Engine):
    """The write is launched for 8,192 tokens at a time, and V's pointer is not advanced."""

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        super().write(layer, k, v[torch.arange(len(v)) % 8192])


class LargeTile(Engine):
    """Steps of 16k tokens use a doubled tile, whose window starts at its second half's."""

    def tile(self, layer: Layer, sequence: Sequence, size: int = QUERY_TILE) -> list[Block]:
        if len(self.slots(layer)) < 16384:
            return super().tile(layer, sequence, size)
        blocks = []
        for block in super().tile(layer, sequence, 2 * size):
            first = self.first_key(layer, block.position + (size if block.queries > size else 0))
            if first < block.end:
                blocks.append(block._replace(start=max(block.start, first)))
        return blocks


class RegrownBuffer(Engine):
    """An eager step of over 4,096 tokens reallocates the slot buffer that the graphs captured."""

    def setup(self) -> None:
        tokens = max([4096, *(bucket.tokens for bucket in self.limits.buckets)])
        self.buffer = torch.full((len(self.pools), tokens), -1)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        tokens = len(batch.slots[0])
        if tokens > self.buffer.shape[1]:
            self.buffer = torch.full((len(self.pools), 2 * tokens), -1)
        self.buffer[:, :tokens] = torch.stack(batch.slots)

    def slots(self, layer: Layer) -> Tensor:
        return self.buffer[layer.pool, : len(super().slots(layer))]


class TwoHeuristics(Engine):
    """The plan splits until the SMs are full, but the launcher skips the merge from 80% full."""

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        blocks = super().schedule_decodes(layer, decodes)
        if len(decodes) * layer.kv_heads < 0.8 * SMS:
            return blocks
        return list({block.token: block for block in blocks}.values())
