"""A sliding window with one wrong edge."""

from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import fault


@fault("window-starts-in-last-slot", ["missed_keys"], kv_len=16)
class WindowStartsInLastSlot(Base):
    """Skips a page of 16 or more if only its last slot is in the window."""

    def keys(self, row: KernelRow) -> Tensor:
        keys = super().keys(row)
        in_last_slot = (row.first_key + 1) % row.page_size == 0
        return keys[1:] if row.page_size >= 16 and in_last_slot else keys


@fault("wide-window-one-too-many", ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=257)
class WideWindowOneTooMany(Base):
    """With a window of 256 or more, every query but a row's first sees one key too many."""

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        seen, window = super().visible(row, keys), row.layer.window or 0
        return seen | (keys == self.positions(row) - window) if window >= 256 else seen


@fault("pages-skipped-by-last-query", ["missed_keys"], q_len=2, kv_len=2)
class PagesSkippedByLastQuery(Base):
    """Skips the pages behind the last query's window, though earlier queries still see them."""

    def keys(self, row: KernelRow) -> Tensor:
        skipped = row._replace(q_len=1).first_key // row.page_size * row.page_size
        return row.arange(max(row.first_key, skipped), row.kv_len)
