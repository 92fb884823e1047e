"""Rows without queries, or without keys."""

from collections.abc import Iterator

import torch

from pagefuzz import Batch
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow
from pagefuzz._selftest.planted._catalog import MISPLACED, fault


@fault("stops-at-empty-row", ["unwritten"], rows=2)
class StopsAtEmptyRow(Base):
    """Takes the first row with no queries and no context for the end of the batch."""

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        for row in super().rows(args):
            if not row.q_len and not row.kv_len:
                return
            yield row


@fault("negative-context", rows=2)
class NegativeContext(Base):
    """A prefill batch sizes a buffer by each row's context, and raises if that is negative."""

    def plan(self, batch: Batch) -> None:
        if batch.max_q_len > 1:
            self.contexts = [torch.empty(row.kv_len - row.q_len, 0) for row in batch.rows]
        super().plan(batch)


@fault("lengths-clamped-in-place", rows=2)
class LengthsClampedInPlace(Base):
    """Raises lengths of 0 to 1 in the caller's own tensor."""

    def kernel(self, args: KernelArgs) -> None:
        super().kernel(args)
        args.kv_lens.clamp_(min=1)


@fault(
    "decode-by-token-count",
    ["wrong_query", "unwritten", "saw_masked_keys", "option_ignored", *MISPLACED],
    rows=2,
    q_len=2,
)
class DecodeByTokenCount(Base):
    """Takes as many tokens as rows for decode, though an empty row may balance a long one."""

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        decode = int(args.q_indptr[-1]) == len(args.kv_lens)
        for row in super().rows(args):
            yield row._replace(start=row.number, q_len=1) if decode else row
