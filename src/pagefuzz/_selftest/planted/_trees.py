"""Trees of drafts and other masks that come with a batch."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch
from pagefuzz._selftest.planted._base import KernelRow
from pagefuzz._selftest.planted._catalog import FOREIGN, fault, patch
from pagefuzz._selftest.planted._extended import Extended, PackedMasks

_OTHER_KEYS = ("saw_masked_keys", "missed_keys")


@patch(Extended.given_mask, ["missed_keys"], q_len=2, kv_len=3)
def tree_window_by_index(self: Extended, row: KernelRow, row_mask: Tensor) -> Tensor:
    """Counts a window back from a node's index in its tree, not from its depth."""
    window = row.layer.window or row.kv_len
    return row_mask & (row.arange(0, row.kv_len) > self.positions(row) - window)


@patch(Extended.given_mask, _OTHER_KEYS, q_len=33, kv_len=33)
def tree_in_32_bits(self: Extended, row: KernelRow, row_mask: Tensor) -> Tensor:
    """Keeps a node's ancestors in one 32-bit word, so in a tree of up to 64 its shifts wrap."""
    if not 32 < row.q_len <= 64:
        return row_mask
    context, nodes = row_mask.split([row.kv_len - row.q_len, row.q_len], 1)
    return torch.cat([context, nodes[:, row.arange(0, row.q_len) % 32]], 1)


@patch(Extended.plan, ["stale_metadata", *_OTHER_KEYS], steps=2, q_len=2)
def tree_cached_by_shape(self: Extended, batch: Batch) -> None:
    """An eager step keeps the trees of the one before it, if its rows have as many drafts."""
    last, self.kept = self.kept, {}
    if batch.masks and not batch.bucket:
        drafts = tuple((row.is_padding, row.q_len) for row in batch.rows)
        batch = replace(batch, masks={layer: mask.clone() for layer, mask in batch.masks.items()})
        self.kept[drafts] = _trees(batch)
        for old, new in zip(last.get(drafts, ()), self.kept[drafts], strict=False):
            new.copy_(old)
    Extended.plan(self, batch)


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


@patch(PackedMasks.first_bit, _OTHER_KEYS, rows=2)
def packed_mask_offset_in_bits(self: PackedMasks, row: KernelRow) -> int:
    """Finds a row's packed mask by the bits before it, though every row starts at a byte."""
    return int((row.args.q_indptr.diff() * row.args.kv_lens)[: row.number].sum())


@patch(Extended.given_mask, ["missed_keys", "option_ignored"], q_len=17, kv_len=17)
def custom_mask_skips_later_tiles(self: Extended, row: KernelRow, row_mask: Tensor) -> Tensor:
    """Under a mask, a causal layer's tile of 16 queries still stops at its own last key."""
    tile_ends = row.kv_len - row.q_len + (row.arange(0, row.q_len)[:, None] | 15)
    return row_mask & (row.arange(0, row.kv_len) <= tile_ends) if row.layer.causal else row_mask
