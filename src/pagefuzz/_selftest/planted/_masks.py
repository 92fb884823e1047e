"""A causal mask or a sliding window with one wrong edge."""

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import patch


@patch(Base.visible, ["saw_masked_keys", "option_ignored"], q_len=65, kv_len=65)
def key_past_query_tile(self: Base, row: KernelRow, keys: Tensor) -> Tensor:
    """The last query of each tile of 64 also sees the next key."""
    seen = Base.visible(self, row, keys)
    seen[63::64] |= keys == self.positions(row)[63::64] + 1
    return seen


@patch(Base.layer_to_run, ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=2)
def two_queries_as_decode(self: Base, layer: Layer) -> Layer:
    """A batch with at most two queries in a row takes the decode path, which has no causal mask."""
    return msgspec.structs.replace(layer, causal=False) if self.batch.max_q_len <= 2 else layer


@patch(Base.positions, ["saw_masked_keys", "missed_keys", "option_ignored"], rows=2, q_len=2)
def mask_of_first_row(self: Base, row: KernelRow) -> Tensor:
    """Rows with as many queries and pages as row 0 reuse its mask, whatever their length."""
    first = next(self.rows(row.args))
    alike = row.q_len > 1 and (first.q_len, first.page_count) == (row.q_len, row.page_count)
    return Base.positions(self, first if alike else row)


@patch(Base.visible, ["missed_keys", "option_ignored"], q_len=33, kv_len=33)
def non_causal_stops_at_tile(self: Base, row: KernelRow, keys: Tensor) -> Tensor:
    """Even without a causal mask, a tile of 32 queries stops at its own last key."""
    tile_ends = row.kv_len - row.q_len + (row.arange(0, row.q_len)[:, None] | 31)
    return Base.visible(self, row, keys) & (keys <= tile_ends)


@patch(Base.keys, ["missed_keys"], kv_len=16)
def window_starts_in_last_slot(self: Base, row: KernelRow) -> Tensor:
    """Skips a page of 16 or more if only its last slot is in the window."""
    keys = Base.keys(self, row)
    in_last_slot = (row.first_key + 1) % row.page_size == 0
    return keys[1:] if row.page_size >= 16 and in_last_slot else keys


@patch(Base.visible, ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=257)
def wide_window_one_too_many(self: Base, row: KernelRow, keys: Tensor) -> Tensor:
    """With a window of 256 or more, every query but a row's first sees one key too many."""
    seen, window = Base.visible(self, row, keys), row.layer.window or 0
    return seen | (keys == self.positions(row) - window) if window >= 256 else seen


@patch(Base.keys, ["missed_keys"], q_len=2, kv_len=2)
def pages_skipped_by_last_query(self: Base, row: KernelRow) -> Tensor:
    """Skips the pages behind the last query's window, though earlier queries still see them."""
    skipped = row._replace(q_len=1).first_key // row.page_size * row.page_size
    return row.arange(max(row.first_key, skipped), row.kv_len)
