"""Trees of drafts and other masks that come with a batch."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch
from pagefuzz._selftest.planted._base import KernelRow
from pagefuzz._selftest.planted._catalog import FOREIGN, fault
from pagefuzz._selftest.planted._extended import Extended, PackedMasks

_OTHER_KEYS = ("saw_masked_keys", "missed_keys")


@fault("tree-window-by-index", ["missed_keys"], q_len=2, kv_len=3)
class TreeWindowByIndex(Extended):
    """Counts a window back from a node's index in its tree, not from its depth."""

    def given_mask(self, row: KernelRow, row_mask: Tensor) -> Tensor:
        window = row.layer.window or row.kv_len
        return row_mask & (row.arange(0, row.kv_len) > self.positions(row) - window)


@fault("tree-in-32-bits", _OTHER_KEYS, q_len=33, kv_len=33)
class TreeIn32Bits(Extended):
    """Keeps a node's ancestors in one 32-bit word, so in a tree of up to 64 its shifts wrap."""

    def given_mask(self, row: KernelRow, row_mask: Tensor) -> Tensor:
        if not 32 < row.q_len <= 64:
            return row_mask
        context, nodes = row_mask.split([row.kv_len - row.q_len, row.q_len], 1)
        return torch.cat([context, nodes[:, row.arange(0, row.q_len) % 32]], 1)


@fault("tree-cached-by-shape", ["stale_metadata", *_OTHER_KEYS], steps=2, q_len=2)
class TreeCachedByShape(Extended):
    """An eager step keeps the trees of the one before it, if its rows have as many drafts."""

    def start(self) -> None:
        self.last: Batch | None = None

    def plan(self, batch: Batch) -> None:
        last, self.last = self.last, None
        if batch.masks and not batch.bucket:
            masks = {layer: mask.clone() for layer, mask in batch.masks.items()}
            batch = self.last = replace(batch, masks=masks)
            if last and _drafts(last) == _drafts(batch):
                for old, new in zip(_trees(last), _trees(batch), strict=True):
                    new.copy_(old)
        super().plan(batch)


def _drafts(batch: Batch) -> list[int]:
    return [-row.q_len if row.is_padding else row.q_len for row in batch.rows]


def _trees(batch: Batch) -> list[Tensor]:
    """Views of what each request's new tokens see of each other, in every layer."""
    return [
        row_mask[:, row.kv_len - row.q_len : row.kv_len]
        for mask in batch.masks.values()
        for row, row_mask in zip(batch.rows, mask.split([r.q_len for r in batch.rows]), strict=True)
        if not row.is_padding
    ]


@fault("tree-rejects-still-seen", ["stale_metadata", *FOREIGN], steps=2)
class TreeRejectsStillSeen(Extended):
    """A decode that follows a tree still sees the rejected nodes in its last page."""

    def start(self) -> None:
        self.tree_ends: Mapping[int | None, int] = {}
        self.old_ends = torch.zeros(self.limits.max_rows, dtype=torch.int32)

    def plan(self, batch: Batch) -> None:
        ends = [self.tree_ends.get(row.request, 0) for row in batch.rows]
        self.old_ends[: len(ends)] = torch.tensor(ends)
        self.tree_ends = {row.request: row.kv_len for row in batch.rows if row.mask}
        super().plan(batch)

    def keys(self, row: KernelRow) -> Tensor:
        end = min(int(self.old_ends[row.number]), row.page_count * row.page_size)
        return row.arange(row.first_key, max(row.kv_len, end * (row.q_len == 1)))

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        return super().visible(row, keys.clamp(max=row.kv_len - 1))


@fault("packed-mask-offset-in-bits", _OTHER_KEYS, rows=2)
class PackedMaskOffsetInBits(PackedMasks):
    """Finds a row's packed mask by the bits before it, though every row starts at a byte."""

    def first_bit(self, row: KernelRow) -> int:
        return int((row.args.q_indptr.diff() * row.args.kv_lens)[: row.number].sum())


@fault("custom-mask-skips-later-tiles", ["missed_keys", "option_ignored"], q_len=17, kv_len=17)
class CustomMaskSkipsLaterTiles(Extended):
    """Under a mask, a causal layer's tile of 16 queries still stops at its own last key."""

    def given_mask(self, row: KernelRow, row_mask: Tensor) -> Tensor:
        tile_ends = row.kv_len - row.q_len + (row.arange(0, row.q_len)[:, None] | 15)
        return row_mask & (row.arange(0, row.kv_len) <= tile_ends) if row.layer.causal else row_mask
