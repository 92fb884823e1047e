"""Selections of keys, and windows with a right edge."""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import WIDER_MASK, fault, patch


@fault("correct-sparse")
class Sparse(Base):
    """Takes selections and right edges, with one softmax in float32."""

    supports = replace(Base.supports, latent_dims=[(576, 512)], window_right=True, sparse=True)

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        return replace(super().prepare(layer, q, out), selected=self.batch.selected.get(layer.id))

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        if row.args.selected is not None:
            lists = self.listed(row, row.args.selected[row.tokens]).long()
            seen = keys.new_zeros((row.q_len, row.kv_len + 1), dtype=torch.bool)
            return seen.scatter_(1, lists % (row.kv_len + 1), True)[:, keys]
        if (edge := self.right_edge(row)) is not None:
            return super().visible(row, keys) & (keys <= self.positions(row) + edge)
        return super().visible(row, keys)

    def listed(self, row: KernelRow, lists: Tensor) -> Tensor:
        """`[q_len, topk]`. `lists` is a view of the caller's."""
        return lists

    def right_edge(self, row: KernelRow) -> int | None:
        return row.layer.window_right


@patch(Sparse.listed, ["missed_keys"])
def selection_ends_at_first_hole(self: Sparse, row: KernelRow, lists: Tensor) -> Tensor:
    """Takes the first -1 for the end of a query's list."""
    return lists.masked_fill((lists < 0).cumsum(1) > 0, -1)


@patch(Sparse.listed, WIDER_MASK, kv_len=2)
def hole_reads_position_0(self: Sparse, row: KernelRow, lists: Tensor) -> Tensor:
    """Clamps each entry to 0 before it asks whether that is -1."""
    return lists.clamp(min=0)


@patch(Sparse.listed, ["missed_keys", *WIDER_MASK], q_len=2, kv_len=2)
def drafts_share_a_selection(self: Sparse, row: KernelRow, lists: Tensor) -> Tensor:
    """The path that verifies up to 4 drafts gives them all the first one's list."""
    return lists[:1].expand_as(lists) if row.q_len <= 4 else lists


@patch(Sparse.listed, ["missed_keys"])
def selection_in_whole_tiles(self: Sparse, row: KernelRow, lists: Tensor) -> Tensor:
    """Reads a list of over 64 entries in tiles of 64, and drops the rest."""
    return lists[:, : max(64, lists.shape[1] // 64 * 64)]


@patch(Sparse.right_edge, WIDER_MASK, q_len=2, kv_len=2)
def right_edge_of_0_is_off(self: Sparse, row: KernelRow) -> int | None:
    """Reads a right edge of 0 as none."""
    return row.layer.window_right or None


@patch(Sparse.right_edge, ["missed_keys"], q_len=3, kv_len=3)
def right_edge_cut_to_window(self: Sparse, row: KernelRow) -> int | None:
    """Takes a window to be symmetric, and so cuts the right edge to the left one."""
    edge, window = row.layer.window_right, row.layer.window
    return min(edge, max(1, window - 1)) if edge and window else edge
