"""Faults that take a coincidence for structure."""

from engine import Engine, Sequence, ceil_div

from pagefuzz import Batch


class RaggedBatchTakenForUniform(Engine):
    """A batch counts as uniform if its tokens are its rows times the first row's queries.

    When unlike rows happen to average the first, their queries are dealt out in equal shares.
    """

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        lengths = [each.q_len for each in sequences]
        if len(set(lengths)) < 2 or sum(lengths) != len(lengths) * lengths[0]:
            return sequences
        q_len, token = lengths[0], sequences[0].token
        return [
            each._replace(token=token + index * q_len, q_len=min(q_len, each.kv_len))
            for index, each in enumerate(sequences)
        ]


class EndPagesTakenForRun(Engine):
    """A row counts as contiguous if its first and last page ids are as far apart as in a run.

    When the pages between them lie elsewhere or in another order, it reads the run all the same.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for table, pool in zip(self.tables, self.pools, strict=True):
            for each in self.sequences:
                pages = table[each.line, : ceil_div(each.kv_len, pool.page_size)]
                if len(pages) > 2 and pages[-1] - pages[0] == len(pages) - 1:
                    pages.copy_(pages.new_tensor(range(int(pages[0]), int(pages[-1]) + 1)))


class EqualSumTakenForSameBatch(Engine):
    """A decode step reuses the last one's lengths, plus one, if their count and their sum fit.

    When rows were reordered or replaced and the sum still fits, rows get one another's lengths.
    """

    def setup(self) -> None:
        self.expected: list[int] = []

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences, expected = super().admit(batch), self.expected
        lengths = [each.kv_len for each in sequences]
        is_decode = all(each.q_len == 1 for each in sequences)
        self.expected = [length + 1 for length in lengths] if is_decode else []
        if not is_decode or (len(lengths), sum(lengths)) != (len(expected), sum(expected)):
            return sequences
        return [
            each._replace(kv_len=min(length, self.limits.max_kv_len))
            for each, length in zip(sequences, expected, strict=True)
        ]


class SharedFirstPageTakenForSameTable(Engine):
    """A new request's line is not uploaded if its first page and its count of pages are unchanged.

    When the line's last tenant had the same prompt prefix and as many pages, its pages are read.
    """

    def setup(self) -> None:
        self.tenants: dict[tuple[int, int], tuple[int, int, int]] = {}

    def update_tables(self, batch: Batch) -> None:
        lines = [each.line for each in self.sequences]
        before = [table[lines] for table in self.tables]
        super().update_tables(batch)
        for pool, (table, old) in enumerate(zip(self.tables, before, strict=True)):
            for each, pages in zip(self.sequences, old, strict=True):
                key = int(table[each.line, 0]), ceil_div(each.kv_len, self.pools[pool].page_size)
                last = self.tenants.get((pool, each.line))
                if last and last[0] != each.request and last[1:] == key:
                    table[each.line] = pages
                self.tenants[pool, each.line] = each.request, *key
