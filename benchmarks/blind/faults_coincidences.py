"""Faults in which code takes a coincidence for structure."""

import torch
from engine import Engine, Sequence, ceil_div

from pagefuzz import Batch


class UniformByTotal(Engine):
    """A batch counts as uniform if its tokens are its rows times the first row's queries.

    When unlike rows, as of 3, 4 and 2 queries, average to the first, they get strided offsets.
    """

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        if not sequences or any(row.is_padding for row in batch.rows[: len(sequences)]):
            return sequences
        stride = sequences[0].q_len
        total = sum(each.q_len for each in sequences)
        if total != stride * len(sequences):
            return sequences
        return [
            each._replace(token=min(index * stride, total - each.q_len))
            for index, each in enumerate(sequences)
        ]


class ContiguousByEndpoints(Engine):
    """A row of 8 pages or more is read as one run if its first and last ids are that far apart.

    It is wrong when the ends happen to fit and the pages between them lie elsewhere.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for table, pool in zip(self.tables, self.pools, strict=True):
            for each in self.sequences:
                pages = table[each.line, : ceil_div(each.kv_len, pool.page_size)]
                if len(pages) >= 8 and pages[-1] - pages[0] == len(pages) - 1:
                    pages.copy_(pages[0] + torch.arange(len(pages)))


class SteadyDecodeByTotals(Engine):
    """A decode step with the last one's row count, and one more key a row in all, adds 1 to each.

    It is wrong when requests were reordered or replaced and the total came out the same.
    """

    def setup(self) -> None:
        self.expected: list[int] = []

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        lengths = [each.kv_len for each in sequences]
        is_decode = all(each.q_len == 1 for each in sequences)
        if is_decode and (len(lengths), sum(lengths)) == (len(self.expected), sum(self.expected)):
            sequences = [
                each._replace(kv_len=min(length, self.limits.max_kv_len))
                for each, length in zip(sequences, self.expected, strict=True)
            ]
        self.expected = [length + 1 for length in lengths] if is_decode else []
        return sequences


class UploadKeyedOnFirstPageAndCount(Engine):
    """A line is not uploaded again while its first page and its count of pages stay the same.

    A newcomer with the first page of the line's last owner, as after a shared prompt, and with as
    many pages, reads that owner's pages.
    """

    def setup(self) -> None:
        self.keys: dict[tuple[int, int], tuple[int, int]] = {}

    def update_tables(self, batch: Batch) -> None:
        before = [table.clone() for table in self.tables]
        super().update_tables(batch)
        for index, (table, pool) in enumerate(zip(self.tables, self.pools, strict=True)):
            for each in self.sequences:
                key = int(table[each.line, 0]), ceil_div(each.kv_len, pool.page_size)
                if self.keys.get((index, each.line)) == key:
                    table[each.line] = before[index][each.line]
                self.keys[index, each.line] = key
