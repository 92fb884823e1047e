"""Which token is in which slot of a pool at each step.

Rows alone determine it. Context that a row names and the pool does not yet hold is loaded before
the step, which stands for prefill that is not shown, copied pages and swaps. So a scenario stays
valid when any step or row is dropped.
"""

from dataclasses import dataclass
from itertools import chain, filterfalse, islice

import numpy as np

from pagefuzz._data.tokens import (
    NAN,
    NEXT_DRAFT,
    Ints,
    decoy_ids,
    position_of,
    request_of,
    token_ids,
)
from pagefuzz.scenario import Scenario, Step
from pagefuzz.scenario._geometry import buffer_tokens, ceil_div, context_limit
from pagefuzz.scenario._types import EVICTED


@dataclass(frozen=True)
class PoolStep:
    """A cell is a slot, counted over `Timeline.pages` only, so a huge pool costs no more."""

    table: Ints  # as the backend sees it
    cell_pages: Ints  # the same table, as indices into `Timeline.pages`
    loaded_cells: Ints
    written_cells: Ints  # one a token of the query tensor; -1 for padding
    written_tokens: Ints
    contents: Ints  # the token in each cell, after the step's writes
    # Places in `Timeline.tokens`: of what is loaded, of what is written, and of each cell's token.
    loaded: slice
    written: slice
    origins: Ints


class Timeline:
    def __init__(self, scenario: Scenario, pool_index: int) -> None:
        self.scenario, self.pool_index = scenario, pool_index
        self.pool = scenario.pools[pool_index]
        rows = chain.from_iterable(step.rows for step in scenario.steps)
        named = set(chain.from_iterable(row.pages[pool_index] for row in rows)) - {EVICTED}
        named.add(self.pool.scratch_page)
        fillers = self._filler_pages(named)
        self._fillers = np.array(fillers)
        self.pages: Ints = np.sort(np.fromiter(named.union(fillers) - {EVICTED}, np.int64))
        size = self.pool.page_size
        self.slots: Ints = (self.pages[:, None] * size + np.arange(size)).ravel()
        self._decoys = decoy_ids(self.slots)
        self._limit = context_limit(scenario)

        self.initial = np.full_like(self.slots, NAN) if scenario.nan_free_pages else self._decoys
        self.steps: list[PoolStep] = []
        self._columns = [row_columns(step) for step in scenario.steps]
        # The first stands for whatever a cell holds until it is loaded or written.
        self._arrivals = [np.zeros(1, dtype=np.int64)]
        for step in scenario.steps:
            before = self.steps[-1].contents if self.steps else self.initial
            self.steps.append(self._advance(step, before))
        self.tokens: Ints = np.concatenate(self._arrivals)

    def columns(self, steps: range) -> tuple[Ints, Ints, Ints]:
        """`row_columns` end to end. After each step, a row of padding takes its spare tokens."""
        parts = []
        for index in steps:
            spare = len(self.steps[index].written_cells) - self._columns[index][0].sum()
            parts += [self._columns[index], ([spare], [0], [-1])]
        q_lens, kv_lens, requests = map(np.concatenate, zip(*parts, strict=True))
        return q_lens, kv_lens, requests

    def _filler_pages(self, named: set[int]) -> list[int]:
        """What table entries past a row's length, and evicted ones, point at."""
        if self.scenario.filler == "negative":
            return [EVICTED]
        span = self.pool.pages_per_block
        used = {page // span for page in named} if span > 1 else named
        blocks = range(self.pool.pages // span if self.scenario.filler == "free" else 0)
        free = [
            block * span
            for order in (blocks, reversed(blocks))
            for block in islice(filterfalse(used.__contains__, order), 2)
        ]
        return free or [self.pool.scratch_page]

    def table_width(self, step: Step) -> int:
        fixed = step.bucket or self.scenario.spare_context
        longest = self._limit if fixed else max(row.kv_len for row in step.rows)
        span = self.pool.pages_per_block
        return ceil_div(longest, self.pool.page_size * span) * span

    def _advance(self, step: Step, before: Ints) -> PoolStep:
        size = self.pool.page_size
        named = np.full((len(step.rows), self.table_width(step)), EVICTED)
        for index, row in enumerate(step.rows):
            named[index, : len(row.pages[self.pool_index])] = row.pages[self.pool_index]
        rotation = np.add.outer(np.arange(named.shape[0]), np.arange(named.shape[1]))
        table = np.where(named == EVICTED, self._fillers[rotation % len(self._fillers)], named)
        cell_pages = np.searchsorted(self.pages, table)

        q_lens, kv_lens, requests = self._columns[len(self.steps)]
        # Every slot of every page that a request holds, tails included.
        rows, places = np.nonzero((named != EVICTED) & (requests >= 0)[:, None])
        positions = (places[:, None] * size + np.arange(size)).ravel()
        cells = (cell_pages[rows, places][:, None] * size + np.arange(size)).ravel()
        rows = rows.repeat(size)
        tokens = token_ids(requests[rows], positions)
        in_tail = positions >= kv_lens[rows]
        in_context = positions < (kv_lens - q_lens)[rows]
        is_new = ~in_tail & ~in_context

        finite = np.where(before == NAN, self._decoys, before)
        ready = np.full_like(finite, NAN) if self.scenario.nan_free_pages else finite.copy()
        ready[cells] = finite[cells]
        if self.scenario.nan_tails:
            ready[cells[in_tail]] = NAN
        missing = in_context & (position_of(finite[cells]) != positions)
        # Of the rows that share a cell, the first decides.
        users = np.flatnonzero(missing)
        first_user = np.full_like(ready, len(cells))
        np.minimum.at(first_user, cells[users], users)
        filled = np.flatnonzero(first_user < len(cells))
        ready[filled] = tokens[first_user[filled]]
        loaded = np.flatnonzero(ready != before)

        # A rejected draft may still lie in the slot, and its replacement must differ from it.
        old, new = ready[cells[is_new]], tokens[is_new]
        redone = (request_of(old) == request_of(new)) & (position_of(old) == position_of(new))
        new = np.where(redone, old + NEXT_DRAFT, new)
        contents = ready.copy()
        contents[cells[is_new]] = new

        count = buffer_tokens(step)
        live = np.flatnonzero(requests.repeat(q_lens) >= 0)
        written_cells = np.full(count, -1)
        written_cells[live] = cells[is_new]
        junk = np.full(count, NAN) if self.scenario.nan_free_pages else decoy_ids(~np.arange(count))
        junk[live] = new

        start = self.steps[-1].written.stop if self.steps else 1
        middle = start + len(loaded)
        self._arrivals += [ready[loaded], junk]
        origins = self.steps[-1].origins.copy() if self.steps else np.zeros_like(contents)
        origins[loaded] = np.arange(start, middle)
        origins[written_cells[live]] = middle + live
        spans = slice(start, middle), slice(middle, middle + count)
        return PoolStep(table, cell_pages, loaded, written_cells, junk, contents, *spans, origins)


def row_columns(step: Step) -> tuple[Ints, Ints, Ints]:
    """(q_lens, kv_lens, requests), with request -1 for padding."""
    rows = [(r.q_len, r.kv_len, -1 if r.request is None else r.request) for r in step.rows]
    q_lens, kv_lens, requests = np.array(rows).T
    return q_lens, kv_lens, requests
