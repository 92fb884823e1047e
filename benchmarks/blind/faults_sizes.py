"""Faults that need several sizes to be large together."""

from collections.abc import Hashable

import torch
from engine import QUERY_TILE, Engine, Sequence, ceil_div
from kernel import Block
from torch import Tensor

from pagefuzz import Batch, Layer


class GatherWorkspaceFull(Engine):
    """Prefills gather their earlier K and V into one 128 MiB workspace, and drop what does not fit.

    Shows when the visible contexts of a step's prefills pass 128 MiB in 16 bits: 32,768 tokens in
    all, at 8 KV heads of 128.
    """

    def group_of(self, layer: Layer) -> Hashable:
        return super().group_of(layer), layer.head_dim + layer.value_dim

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        self.room = 2**27 // (2 * layer.kv_heads * (layer.head_dim + layer.value_dim))
        return super().schedule(layer, sequences)

    def tile(self, layer: Layer, sequence: Sequence, size: int = QUERY_TILE) -> list[Block]:
        first = self.first_key(layer, sequence.context)
        stop = min(sequence.context, first + self.room)
        self.room -= stop - first
        return [
            block if block.start >= sequence.context else block._replace(end=min(block.end, stop))
            for block in super().tile(layer, sequence, size)
            if not stop <= block.start < sequence.context
        ]


class PageListTruncated(Engine):
    """All rows' page ids are uploaded as one flat list, through a buffer of 32,768 entries.

    Shows when a step's rows name more pages than that, as 128 rows of 4,100 tokens do in pages of
    16. The entries past the end read as page 0.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for table, pool in zip(self.tables, self.pools, strict=True):
            room = 2**15
            for each in self.sequences:
                pages = ceil_div(each.kv_len, pool.page_size)
                if pages > room:
                    table[each.line, room:pages] = 0
                room = max(0, room - pages)


class PartitionsCappedByWorkspace(Engine):
    """Decodes are cut into partitions of 512 keys, and the workspace holds 65,536 partial results.

    The count of partitions is capped to fit, but their size is not raised. Shows when decode rows
    times query heads times the longest row's partitions passes 65,536: 64 rows of 32 heads, one of
    them longer than 16,384. The long rows lose their newest keys.
    """

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        stop = self.first_key(layer, sequence.context) + 512 * self.partitions
        blocks = super().split(layer, sequence, splits)
        return [each._replace(end=min(each.end, stop)) for each in blocks if each.start < stop]

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        self.partitions = max(1, 2**16 // (len(decodes) * layer.q_heads))
        return super().schedule_decodes(layer, decodes)


class SlotBufferOf16k(Engine):
    """The slot mapping is staged in a buffer made for the default budget of 16,384 tokens.

    Shows in a step with more tokens than that: the rest are never written to the cache.
    """

    def slots(self, layer: Layer) -> Tensor:
        slots = super().slots(layer)
        return torch.where(torch.arange(len(slots)) < 2**14, slots, -1)


class ArenaMovesUnderGraphs(Engine):
    """The metadata arena, page tables included, is reallocated when a step has too many tokens.

    It starts with room for 8,192. Graphs keep the old address, so this shows in a replay after a
    larger eager step, once a row has a page that the old table lacks.
    """

    def setup(self) -> None:
        self.arena_tokens = max([8192, *(bucket.tokens for bucket in self.limits.buckets)])

    def plan(self, batch: Batch) -> None:
        tokens = sum(row.q_len for row in batch.rows)
        if tokens > self.arena_tokens:
            self.arena_tokens = 2 * tokens
            self.tables = [table.clone() for table in self.tables]
        super().plan(batch)


class MergeSkippedByOtherHeuristic(Engine):
    """The scheduler splits by KV heads, but the launcher decides by query heads whether to merge.

    Shows when decode rows times query heads passes 512 while rows times KV heads is under 132, as
    with 9 to 16 rows of 64 and 8 heads. A row of more than 256 keys then gets only its last split.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        blocks = super().schedule_decodes(layer, decodes)
        if len(decodes) * layer.q_heads > 512:
            return list({block.line: block for block in blocks}.values())
        return blocks


class MergeGridClamped(Engine):
    """The merge of context and new tokens has a block for each token and head, up to 65,535.

    The grid is clamped to that limit, with no loop for the rest. Shows when a prefill with earlier
    context has tokens past that point of the step: from the 2,048th, at 32 query heads. They attend
    only to the new tokens.
    """

    def tile(self, layer: Layer, sequence: Sequence, size: int = QUERY_TILE) -> list[Block]:
        merged, blocks = 65535 // layer.q_heads, []
        for block in super().tile(layer, sequence, size):
            if block.start >= sequence.context:
                blocks.append(block)
            elif block.token < merged:
                blocks.append(block._replace(queries=min(block.queries, merged - block.token)))
        return blocks


class LogitsOutgrowSharedMemory(Engine):
    """A decode block keeps its logits in 64 KiB of shared memory, which holds 16,384 keys.

    Splits keep a small batch's blocks shorter than that. Shows when the batch is too full to split
    enough: a row of more than 16,384 keys among 17 or more, at 8 KV heads.
    """

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        blocks = super().split(layer, sequence, splits)
        return [each._replace(end=min(each.end, each.start + 2**14)) for each in blocks]
