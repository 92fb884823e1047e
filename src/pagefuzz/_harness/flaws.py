"""Metadata that is wrong in one way, for the check `invalid`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz._harness.buffers import INT_CANARY
from pagefuzz._harness.drive import Driver
from pagefuzz._harness.staging import Stretch
from pagefuzz.backends._protocol import Batch
from pagefuzz.scenario._types import Flaw


class FlawedDriver(Driver):
    has_flawed = False

    def _stretch(self, steps: range) -> Stretch:
        stretch, flaw = super()._stretch(steps), self.scenario.flaw
        for index, staged in enumerate(stretch.staged):
            if flaw and (batch := _flawed(staged.batch, staged.image.metadata, flaw)):
                stretch.staged[index], self.has_flawed = replace(staged, batch=batch), True
        return stretch


def _flawed(batch: Batch, given: dict[str, Tensor], flaw: Flaw) -> Batch | None:
    """None if the step is too small to have the flaw. The host's `rows` stay right."""

    def with_tables(change: Callable[[Tensor], Tensor]) -> Batch:
        pages, blocks = (
            tuple(change(given[f"{name}[{pool}]"]) for pool in range(len(batch.slots)))
            for name in ("page_tables", "block_tables")
        )
        return replace(batch, page_tables=pages, block_tables=blocks)

    match flaw:
        case "int64_table":
            return with_tables(Tensor.long)
        case "int64_lengths":
            return replace(batch, kv_lens=given["kv_lens"].long())
        case "int64_offsets":
            return replace(batch, q_indptr=given["q_indptr"].long())
        case "strided_table" if any(table.numel() > 1 for table in batch.page_tables):
            return with_tables(_with_gaps)
        case "strided_lengths" if len(batch.rows) > 1:
            return replace(batch, kv_lens=_with_gaps(given["kv_lens"]))
        case "narrow_table" if (pages := _most_pages(batch)) > 1:
            return with_tables(lambda table: _narrowed(table, pages - 1))
        case "short_max_q_len" if batch.max_q_len > 1:
            return replace(batch, max_q_len=batch.max_q_len // 2)
        case "short_max_kv_len" if batch.max_kv_len > 1:
            return replace(batch, max_kv_len=batch.max_kv_len // 2)
    return None


def _most_pages(batch: Batch) -> int:
    return max(len(pages) for row in batch.rows for pages in row.pages)


def _with_gaps(values: Tensor) -> Tensor:
    return torch.stack([values, torch.full_like(values, INT_CANARY)], -1)[..., 0]


def _narrowed(table: Tensor, width: int) -> Tensor:
    """A kernel that reads on finds valid ids, so it answers wrongly and does not crash."""
    kept = table[:, :width]
    memory = torch.full_like(table, INT_CANARY).flatten()
    return memory[: kept.numel()].view(kept.shape).copy_(kept)
