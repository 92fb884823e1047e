"""A causal mask that is wrong for some queries."""

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import fault


@fault("key-past-query-tile", ["saw_masked_keys", "option_ignored"], q_len=65, kv_len=65)
class KeyPastQueryTile(Base):
    """The last query of each tile of 64 also sees the next key."""

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        seen = super().visible(row, keys)
        seen[63::64] |= keys == self.positions(row)[63::64] + 1
        return seen


@fault("two-queries-as-decode", ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=2)
class TwoQueriesAsDecode(Base):
    """A batch with at most two queries in a row takes the decode path, which has no causal mask."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        if self.batch.max_q_len <= 2:
            layer = msgspec.structs.replace(layer, causal=False)
        return super().prepare(layer, q, out)


@fault("mask-of-first-row", ["saw_masked_keys", "missed_keys", "option_ignored"], rows=2, q_len=2)
class MaskOfFirstRow(Base):
    """Rows with as many queries and pages as row 0 reuse its mask, whatever their length."""

    def positions(self, row: KernelRow) -> Tensor:
        first = next(self.rows(row.args))
        alike = row.q_len > 1 and (first.q_len, first.page_count) == (row.q_len, row.page_count)
        return super().positions(first if alike else row)


@fault("non-causal-stops-at-tile", ["missed_keys", "option_ignored"], q_len=33, kv_len=33)
class NonCausalStopsAtTile(Base):
    """Even without a causal mask, a tile of 32 queries stops at its own last key."""

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        tile_ends = row.kv_len - row.q_len + (row.arange(0, row.q_len)[:, None] | 31)
        return super().visible(row, keys) & (keys <= tile_ends)
