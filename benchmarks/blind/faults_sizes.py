"""Faults that need several sizes to be large at once."""

import torch
from engine import Engine, Sequence, ceil_div
from kernel import Block
from torch import Tensor

from pagefuzz import Batch, Layer


class PartialsOutgrowWorkspace(Engine):
    """Split decodes have room for 8,192 partial results, one for each split, query and query head.

    The heuristic counts KV heads, so wide groups with long contexts need more. Those are lost.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        splits, kept, used = self.num_splits(layer, len(decodes)), [], 0
        for each in decodes:
            blocks = self.split(layer, each, splits)
            if len(blocks) > 1:
                size = each.q_len * layer.q_heads
                blocks = blocks[: max(1, (8192 - used) // size)]
                used += len(blocks) * size
            kept += blocks
        return kept


class TokenOffsetIn14Bits(Engine):
    """A block's descriptor has 14 bits for its first token.

    In a step of more than 16,384 tokens, the later blocks land on the step's first queries.
    """

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        blocks = super().schedule(layer, sequences)
        return [block._replace(token=block.token % 2**14) for block in blocks]


class ContextPassesRoundDown(Engine):
    """Prefills share a workspace of 65,536 context tokens, and take passes if they outgrow it.

    The count of passes rounds down, so the longer contexts of such a step lose their ends.
    """

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        blocks = super().schedule(layer, sequences)
        rows = {each.line: each for each in sequences if not each.is_decode and each.context}
        contexts = [each.context for each in rows.values()]
        if self.window(layer) or sum(contexts) <= 2**16:
            return blocks
        share = max(1, 2**16 // len(rows))
        reach, kept = max(contexts) // share * share, []
        for block in blocks:
            if block.line not in rows or block.start >= rows[block.line].context:
                kept.append(block)
            elif block.start < reach:
                kept.append(block._replace(end=min(block.end, reach)))
        return kept


class SlotBufferMovesUnderGraphs(Engine):
    """The slot buffer holds 8,192 tokens, and a larger eager step allocates a new one.

    Graphs keep the old address, so every later replay writes to stale slots.
    """

    def setup(self) -> None:
        self.reserve(max([8192, *(bucket.tokens for bucket in self.limits.buckets)]))

    def reserve(self, tokens: int) -> None:
        self.buffers = [torch.full((tokens,), -1, dtype=torch.int32) for _ in self.pools]

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        tokens = len(batch.slots[0])
        if tokens > len(self.buffers[0]):
            self.reserve(tokens)
        for buffer, slots in zip(self.buffers, batch.slots, strict=True):
            buffer[:tokens] = slots

    def slots(self, layer: Layer) -> Tensor:
        return self.buffers[layer.pool][: len(self.batch.slots[layer.pool])]


class PageOffsetsIn16Bits(Engine):
    """The rows' pages are uploaded as one flat list, with 16-bit offsets into it.

    When a batch names more than 65,535 pages, the later rows get pages from the list's start.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for table, pool in zip(self.tables, self.pools, strict=True):
            counts = {each.line: ceil_div(each.kv_len, pool.page_size) for each in self.sequences}
            if sum(counts.values()) < 2**16:
                continue
            flat, offset = torch.cat([table[line, :count] for line, count in counts.items()]), 0
            for line, count in counts.items():
                table[line, :count] = flat[offset % 2**16 :][:count]
                offset += count


class ScoresOutgrowScratch(Engine):
    """A decode row has scratch for 2**20 scores, which its query heads divide among them.

    A wide layer with a long context, as 64 heads past 16,384 keys, loses the keys that do not fit.
    """

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        blocks = super().split(layer, sequence, splits)
        end = blocks[0].start + 2**20 // layer.q_heads
        return [block._replace(end=min(block.end, end)) for block in blocks if block.start < end]


class SinglePassIgnoresLength(Engine):
    """Decode takes a single-pass kernel when rows times query heads pass 512.

    That kernel holds 8,192 keys, and the choice ignores length, so longer rows lose their oldest.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        if len(decodes) * layer.q_heads <= 512:
            return super().schedule_decodes(layer, decodes)
        blocks = [block for each in decodes for block in self.split(layer, each, 1)]
        return [block._replace(start=max(block.start, block.end - 8192)) for block in blocks]


class MergeGridIsClamped(Engine):
    """The merge of a prefill with its context has a grid of tokens times heads, cut at 65,535.

    In a large step of a wide layer, the tiles past that see their new tokens and no context.
    """

    def tile(self, layer: Layer, sequence: Sequence, size: int = 128) -> list[Block]:
        return [
            block
            for block in super().tile(layer, sequence, size)
            if block.start >= sequence.context or block.token * layer.q_heads <= 65535
        ]
