"""Bidirectional spans inside a causal prompt, taken as ranges and not as a mask."""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import fault, patch

_CAUSAL_ONLY = ("missed_keys", "option_ignored")


@fault("correct-spans")
class Spanned(Base):
    """Gives each query the last key of its span, in a buffer that graphs read too."""

    supports = replace(Base.supports, masks=["span"], non_causal=False)

    def start(self) -> None:
        self.last_keys = torch.zeros(self.limits.max_tokens, dtype=torch.int64)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self.last_keys.zero_()
        end = 0
        for number, row in enumerate(batch.rows):
            end += row.q_len
            for span in self.spans(batch, number):
                shift = end - row.kv_len
                self.last_keys[span.start + shift : span.stop + shift] = span[-1]

    def spans(self, batch: Batch, number: int) -> list[range]:
        return list(batch.rows[number].spans)

    def last_key(self, row: KernelRow) -> Tensor:
        """`[q_len, 1]`"""
        return self.positions(row).maximum(self.last_keys[row.tokens, None])

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        later = (keys > self.positions(row)) & (keys <= self.last_key(row))
        return super().visible(row, keys) | later


@patch(Spanned.spans, ["saw_masked_keys", "option_ignored"], q_len=4, kv_len=4)
def touching_spans_merge(self: Spanned, batch: Batch, number: int) -> list[range]:
    """Finds spans as runs of image tokens, so two images with no text between them are one."""
    runs: list[range] = []
    for span in batch.rows[number].spans:
        touches = runs and runs[-1].stop == span.start
        runs.append(range(runs.pop().start if touches else span.start, span.stop))
    return runs


@patch(Spanned.spans, _CAUSAL_ONLY, q_len=10, kv_len=10)
def only_4_spans(self: Spanned, batch: Batch, number: int) -> list[range]:
    """Has room for four spans a row, and drops the rest."""
    return list(batch.rows[number].spans[:4])


@patch(Spanned.last_key, _CAUSAL_ONLY, q_len=3, kv_len=3)
def span_cut_by_window(self: Spanned, row: KernelRow) -> Tensor:
    """Applies a window on both sides within a span."""
    last, window = Spanned.last_key(self, row), row.layer.window or 0
    return last.minimum(self.positions(row) + window - 1) if window > 1 else last
