"""Faults that need several sizes to be large together."""

import torch
from engine import SMS, Engine, Sequence, ceil_div
from kernel import Block
from torch import Tensor

from pagefuzz import Batch, Layer


class PartialsOutgrowWorkspace(Engine):
    """The workspace holds 8,192 partial outputs, one for each split, query and head.

    Splits that do not fit are left out of the merge. It takes a wide layer and long decode rows.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        splits, room, blocks = self.num_splits(layer, len(decodes)), 8192, []
        for sequence in decodes:
            first, *rest = self.split(layer, sequence, splits)
            size = sequence.q_len * layer.q_heads
            kept = rest[: room // size]
            room -= len(kept) * size
            blocks += [first, *kept]
        return blocks


class DecodeIndicesFillUp(Engine):
    """The decode rows' slots are listed in one buffer of 2^19 entries, one for each visible key.

    Once many long rows have filled it, the remaining rows see only their new tokens.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        splits, room, blocks = self.num_splits(layer, len(decodes)), 2**19, []
        for sequence in decodes:
            room -= sequence.kv_len - self.first_key(layer, sequence.context)
            own = self.split(layer, sequence, splits)
            if room < 0:
                own = [own[0]._replace(start=sequence.context, end=sequence.kv_len)]
            blocks += own
        return blocks


class TokenOffsetHas14Bits(Engine):
    """A packed work item has 14 bits for its first token.

    In a step of more than 16,384 tokens, later blocks land on the step's first tokens.
    """

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        blocks = super().schedule(layer, sequences)
        return [block._replace(token=block.token % 2**14) for block in blocks]


class WriteGridIsCapped(Engine):
    """The cache write has a block for each token and KV head, and its grid stops at 65,535.

    The last tokens of a large step of a wide layer are never written.
    """

    def slots(self, layer: Layer) -> Tensor:
        slots = super().slots(layer)
        is_launched = torch.arange(len(slots)) < 65535 // layer.kv_heads
        return torch.where(is_launched, slots, -1)


class PrefillMovesMetadata(Engine):
    """An eager step of more than 8,192 tokens regrows the arena that holds the page tables.

    Graphs keep the old address, so later replays miss every page that was added since.
    """

    def setup(self) -> None:
        self.arena_tokens = 8192

    def plan(self, batch: Batch) -> None:
        tokens = sum(row.q_len for row in batch.rows)
        if batch.bucket is None and tokens > self.arena_tokens:
            self.arena_tokens = 2 * tokens
            self.tables = [table.clone() for table in self.tables]
        super().plan(batch)


class LastWaveDropsRemainder(Engine):
    """If rows times KV heads leave the last wave under a quarter full, its long rows are split.

    Rows of 2,048 keys or more are cut in four by floor division, which loses the newest keys.
    """

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        blocks = super().schedule_decodes(layer, decodes)
        waves, rest = divmod(len(decodes) * layer.kv_heads, SMS)
        if not waves or not 0 < rest < SMS // 4:
            return blocks
        for index in range(len(blocks) - ceil_div(rest, layer.kv_heads), len(blocks)):
            block = blocks[index]
            if block.keys >= 2048:
                size = block.keys // 4
                starts = range(block.start, block.start + 4 * size, size)
                blocks[index], *others = (block._replace(start=at, end=at + size) for at in starts)
                blocks += others
        return blocks


class ContextChunksStartMidPage(Engine):
    """Prefills with a context share a gather workspace of 65,536 tokens in equal chunks.

    The gather starts each chunk at a page's edge. When many prefills make the chunk shorter than
    a context, and not a whole number of pages, the keys before each later chunk count twice.
    """

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        extends = [each for each in sequences if not each.is_decode and each.context]
        blocks = super().schedule(layer, sequences)
        if not extends:
            return blocks
        page_size = self.pools[layer.pool].page_size
        chunk = max(page_size, 65536 // len(extends))
        contexts = {each.line: each.context for each in extends}
        repeats = []
        for block in blocks:
            end = min(block.end, contexts.get(block.line, 0))
            for edge in range(ceil_div(block.start, chunk) * chunk, end, chunk):
                start = max(edge - edge % page_size, self.first_key(layer, block.position))
                if start < edge:
                    repeats.append(block._replace(start=start, end=edge))
        return (blocks + repeats)[: len(self.work[self.group_of(layer)])]


class HeadSectionsDropRemainder(Engine):
    """A prefill takes its KV heads in sections of 65,536 keys in all, to stay in the L2 cache.

    The count of sections is rounded down. When a wide layer has a long context, the heads past the
    last whole section return zeros.
    """

    def setup(self) -> None:
        self.heads_done = {group: torch.zeros(self.limits.max_tokens) for group in self.groups}

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        done = self.heads_done[self.group_of(layer)].fill_(layer.q_heads)
        for each in sequences:
            if not each.is_decode:
                keys = each.kv_len - self.first_key(layer, each.context)
                section = min(layer.kv_heads, max(1, 65536 // keys))
                heads = layer.kv_heads // section * section
                done[each.token : each.token + each.q_len] = heads * layer.group
        return super().schedule(layer, sequences)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().attend(layer, q, out)
        done = self.heads_done[self.group_of(layer)][: len(q), None]
        return out.masked_fill_((torch.arange(layer.q_heads) >= done)[..., None], 0), lse
