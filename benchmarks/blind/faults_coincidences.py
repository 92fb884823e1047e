"""Faults that take a coincidence for structure."""

import torch
from engine import Engine, Sequence, ceil_div
from kernel import Block

from pagefuzz import Batch, Layer


class RaggedTakenForUniform(Engine):
    """A batch counts as uniform if its tokens are its rows times the first row's queries.

    Shows when a ragged batch adds up so, as rows of 3, 1, 4 and 4 queries do. Every row is then
    given the first row's count.
    """

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        q_len = batch.rows[0].q_len
        if sum(row.q_len for row in batch.rows) != len(batch.rows) * q_len:
            return sequences
        tokens = {row.request: index * q_len for index, row in enumerate(batch.rows)}
        return [
            each._replace(token=tokens[each.request], q_len=min(q_len, each.kv_len))
            for each in sequences
        ]


class EndpointsTakenForRun(Engine):
    """A row's pages are read as one run if its last id is as far from its first as in a run.

    Shows when the ends fit and the pages between them are elsewhere or out of order, as in
    7, 20, 9 or 4, 6, 5, 7.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for table, pool in zip(self.tables, self.pools, strict=True):
            for each in self.sequences:
                pages = table[each.line, : ceil_div(each.kv_len, pool.page_size)]
                if len(pages) > 2 and int(pages[-1] - pages[0]) == len(pages) - 1:
                    pages.copy_(pages[0] + torch.arange(len(pages)))


class SameTotalsTakenForSameBatch(Engine):
    """The page upload is skipped if the rows, tokens and pages add up as in the last step.

    That is right while the same requests decode within their pages. Shows when the totals match
    but the pages differ, as when a request gives way to one with as many pages and queries.
    """

    def setup(self) -> None:
        self.totals: tuple[int, ...] = ()

    def update_tables(self, batch: Batch) -> None:
        rows = self.sequences
        pages = (sum(ceil_div(each.kv_len, pool.page_size) for each in rows) for pool in self.pools)
        totals = len(rows), sum(each.q_len for each in rows), *pages
        if totals != self.totals:
            super().update_tables(batch)
        self.totals = totals


class EqualMaximaTakenForNoContext(Engine):
    """If the prefills' longest query run equals their longest context, none is thought to have any.

    Shows when the longest prefill is a whole prompt, and a shorter one continues a chunked prompt
    or a cached prefix. That one attends only to its new tokens.
    """

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        blocks = super().schedule(layer, sequences)
        prefills = [each for each in sequences if not each.is_decode]
        longest = max((each.kv_len for each in prefills), default=0)
        if all(each.q_len < longest for each in prefills):
            return blocks
        contexts = {each.line: each.context for each in prefills}
        return [block for block in blocks if block.start >= contexts.get(block.line, 0)]
