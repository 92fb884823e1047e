"""Faults that take a coincidence for structure."""

import torch
from engine import Engine, Sequence, ceil_div
from torch import Tensor

from pagefuzz import Batch, Layer


class UniformBySum(Engine):
    """A batch is taken for uniform if its first and last rows are as long as the mean row."""

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences, rows = super().admit(batch), batch.rows
        q_len = rows[0].q_len
        is_uniform = rows[-1].q_len == q_len and sum(row.q_len for row in rows) == q_len * len(rows)
        if not is_uniform or len(sequences) < len(rows):
            return sequences
        return [
            each._replace(token=index * q_len, q_len=min(q_len, each.kv_len))
            for index, each in enumerate(sequences)
        ]


class SteadyBySum(Engine):
    """If as many rows decode as before and their keys grew by one a row, each length gets +1."""

    def setup(self) -> None:
        self.sequences = []

    def admit(self, batch: Batch) -> list[Sequence]:
        before, now = self.sequences, super().admit(batch)
        growth = sum(each.kv_len for each in now) - sum(each.kv_len for each in before)
        if not growth == len(now) == len(before) or any(each.q_len != 1 for each in now):
            return now
        return [new._replace(kv_len=old.kv_len + 1) for old, new in zip(before, now, strict=True)]


class ContiguousByEnds(Engine):
    """A row of 8 pages or more is read as one run if its last page id is where a run's would be."""

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for pool, table in zip(self.pools, self.tables, strict=True):
            for each in self.sequences:
                if (count := ceil_div(each.kv_len, pool.page_size)) >= 8:
                    first, last = table[each.line, [0, count - 1]].tolist()
                    if last - first == count - 1:
                        table[each.line, :count] = torch.arange(first, last + 1)


class LayoutByShape(Engine):
    """After merging a prefill's context, an LSE with a line a head is taken for [heads, tokens]."""

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().attend(layer, q, out)
        was_merged = any(each.context and not each.is_decode for each in self.sequences)
        return out, lse.T.contiguous() if was_merged and len(lse) == layer.q_heads else lse
