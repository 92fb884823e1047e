"""A page table as FlashInfer takes it: lists in CSR form.

They are built from the host's rows, since reading the batch's tensors would wait for the device.
But each has the dtype, stride and width of the tensor that it stands for, so that the flaws of the
check `invalid` reach the library. A flaw is left out of a step where it could make a kernel spin.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz import Batch
from pagefuzz.backends._common import host_ints, offsets

# qo_indptr, indptr, indices and last_page_len.
Lists = tuple[Tensor, Tensor, Tensor, Tensor]


class Span(NamedTuple):
    """Some queries and the keys that they attend to: what FlashInfer calls a request."""

    q_len: int
    kv_len: int
    pages: tuple[int, ...]

    def context_pages(self, page_size: int) -> tuple[int, ...]:
        """The full pages before the first query."""
        return self.pages[: max(0, self.kv_len - self.q_len) // page_size]

    def last_page_len(self, page_size: int) -> int:
        return self.kv_len - max(0, len(self.pages) - 1) * page_size


def row_spans(batch: Batch, pool: int) -> list[Span]:
    return [Span(row.q_len, row.kv_len, row.pages[pool]) for row in batch.rows]


def span_lists(spans: Sequence[Span], page_size: int) -> Lists:
    """As int32, on the host."""
    return (
        offsets(span.q_len for span in spans),
        offsets(len(span.pages) for span in spans),
        host_ints(chain.from_iterable(span.pages for span in spans)),
        host_ints(span.last_page_len(page_size) for span in spans),
    )


def plan_lists(batch: Batch, pool: int, spans: Sequence[Span], page_size: int) -> Lists:
    """`span_lists` in the form of the batch's tensors."""
    table = batch.page_tables[pool]
    listed = [span._replace(pages=span.pages[: table.shape[1]]) for span in spans]
    # indptr stays int32. Its dtype picks the kernel, which would read two lengths as a huge one.
    qo_indptr, indptr, indices, last_page_len = span_lists(listed, page_size)
    return (
        _query_offsets(batch, qo_indptr),
        indptr,
        like(table, indices),
        lengths(batch, spans, last_page_len),
    )


def like(given: Tensor, values: Tensor) -> Tensor:
    if given.stride(-1) == 1:
        return values.to(given.dtype)
    # On the device, since a copy to it closes the gaps. 1 is a valid page id and length.
    spread = given.new_ones(len(values), given.stride(-1))
    return spread[:, 0].copy_(values)


def lengths(batch: Batch, spans: Sequence[Span], values: Tensor) -> Tensor:
    """`values` has a length for each span."""
    if batch.kv_lens.dtype == torch.int64:
        # Hopper's kernels wait on barriers, which they count as if each query had its own key.
        seen = _misread(host_ints(span.kv_len for span in spans)).tolist()
        if any(0 < kv_len < span.q_len for kv_len, span in zip(seen, spans, strict=True)):
            return values
    return like(batch.kv_lens, values)


def _query_offsets(batch: Batch, values: Tensor) -> Tensor:
    if batch.q_indptr.dtype == torch.int64:
        # plan() refuses offsets that fall, and nothing runs if all are 0. Otherwise it plans some
        # of the queries, and the merge kernel takes the others' loop counts from unwritten memory.
        seen = _misread(values)
        if seen[-1] and (seen.diff() >= 0).all():
            return values
    return like(batch.q_indptr, values)


def _misread(values: Tensor) -> Tensor:
    """What code that expects int32 finds in them as int64."""
    return values.long().view(torch.int32)[: len(values)]
