"""Which token is in which slot of a pool at each step.

Rows alone determine it. Context that a row names and the pool does not yet hold is loaded before
the step, which stands for prefill that is not shown, copied pages and swaps. So a scenario stays
valid when any step or row is dropped. Only changes are kept, so a step costs its table and the
pages that it changes.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, filterfalse, islice
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pagefuzz._data.rows import Rows, offsets, ragged
from pagefuzz._data.tokens import (
    NAN,
    NEXT_DRAFT,
    Ints,
    decoy_ids,
    first_draft,
    position_of,
    token_ids,
)
from pagefuzz.scenario import Scenario, Step
from pagefuzz.scenario._geometry import ceil_div, context_limit
from pagefuzz.scenario._types import EVICTED


class Contexts(NamedTuple):
    """Some queries' keys as one paged cache, which has a page once for each of its states."""

    # The queries, grouped by their row of `table`.
    queries: Ints
    q_indptr: Ints
    table: Ints
    # `[pages, page_size]`
    tokens: Ints


class Timeline:
    def __init__(self, scenario: Scenario, pool_index: int, rows: Rows) -> None:
        self.scenario, self.pool_index, self.rows = scenario, pool_index, rows
        self.pool, self._limit = scenario.pools[pool_index], context_limit(scenario)
        self.widths = np.array([self.table_width(step) for step in scenario.steps])
        lists = [row.pages[pool_index] for row in rows.all]
        self.counts = np.array([len(pages) for pages in lists])
        self.first_entry = offsets(self.counts)
        self.entries = np.fromiter(chain(*lists, [EVICTED]), np.int32)
        # One more at the end, for `EVICTED` to index.
        is_named = np.zeros(self.pool.pages + 1, dtype=np.bool_)
        is_named[self.entries] = is_named[self.pool.scratch_page] = True
        self.fillers = np.array(self._filler_pages(np.flatnonzero(is_named[:-1])))
        is_named[self.fillers] = True
        self.pages = np.flatnonzero(is_named[:-1])

        # By query token: the slot that it is written to, or -1, and its identity.
        in_step = ragged(np.diff(rows.first_token))[1]
        self.new_slots = np.full_like(in_step, -1)
        self.new_tokens = self._junk(~in_step)
        pages, slots, tokens = zip(*self._changes(), strict=True)
        # The log has two parts a step: what is loaded, and then what is appended.
        self.part_sizes = np.array([len(part) for part in slots])
        self.part_starts = offsets(self.part_sizes)
        self.log_slots, self.log_tokens = np.concatenate(slots), np.concatenate(tokens)
        keys = self._keys(self.log_slots, np.arange(len(slots)).repeat(self.part_sizes))
        order = keys.argsort()
        self.sorted_keys, self.sorted_tokens = keys[order], self.log_tokens[order]
        # A page may have a new state in each part that lists it.
        parts = np.arange(len(pages)).repeat([len(each) for each in pages])
        self._page_states = np.sort(self._keys(np.concatenate(pages), parts))

    @cached_property
    def slots(self) -> Ints:
        """Of the pages that any table names."""
        return self._slots_of(self.pages).ravel()

    def table_width(self, step: Step) -> int:
        fixed = step.bucket or self.scenario.spare_context
        longest = self._limit if fixed else max(row.kv_len for row in step.rows)
        span = self.pool.pages_per_block
        return ceil_div(longest, self.pool.page_size * span) * span

    def table(self, step: int) -> Ints:
        """As the backend sees it."""
        own, width = self.rows.of_step(step), self.widths[step]
        rows, places = ragged(self.counts[own].clip(max=width))
        # Each row's fillers start one later than those of the row before.
        fillers = self.fillers.take(np.arange(own.stop - own.start + width) % len(self.fillers))
        table: Ints = sliding_window_view(fillers, int(width))[:-1].copy()
        named = self.entries[self.first_entry[own][rows] + places]
        is_held = named != EVICTED
        table[rows[is_held], places[is_held]] = named[is_held]
        return table

    def pages_at(self, rows: Ints, places: Ints) -> Ints:
        named = self._named(rows, places)
        filler = self.fillers[(self.rows.index_in_step[rows] + places) % len(self.fillers)]
        return np.where(named == EVICTED, filler, named)

    def tokens_at(self, steps: Ints | int, slots: Ints) -> Ints:
        """After the step's writes. Step -1 is the time before the first."""
        at = self.sorted_keys.searchsorted(self._keys(slots, 2 * steps + 1), side="right") - 1
        was_written = (at >= 0) & (self.sorted_keys[at] >= self._keys(slots, 0))
        return np.where(was_written, self.sorted_tokens[at], self._junk(slots))

    @cached_property
    def runs(self) -> Ints:
        """For each row, the first of the rows that it only extends, one step after another."""
        runs, before = list(range(len(self.rows.all))), dict[int | None, int]()
        rows, pool = self.rows.all, self.pool_index
        for step in range(len(self.scenario.steps)):
            own = self.rows.of_step(step)
            now = {rows[number].request: number for number in range(own.start, own.stop)}
            for request in (now.keys() & before.keys()) - {None}:
                old, new = rows[before[request]], rows[now[request]]
                same_pages = new.pages[pool][: len(old.pages[pool])] == old.pages[pool]
                if same_pages and new.kv_len - new.q_len == old.kv_len:
                    runs[now[request]] = runs[before[request]]
            before = now
        return np.array(runs)

    def contexts(self, tokens: slice) -> Contexts:
        """The queries of a run share a row, so its keys are gathered once for all its steps."""
        live = tokens.start + np.flatnonzero(self.rows.of_token[tokens] >= 0)
        runs = self.runs[self.rows.of_token[live]]
        order = runs.argsort(kind="stable")
        live, ends = live[order], np.flatnonzero(np.diff(runs[order], append=-1))
        last = self.rows.of_token[live[ends]]
        # One long row makes the table wide, so only its entries are looked up.
        row, place = ragged(self.counts[last])
        named = self._named(last[row], place)
        row, place, named = (each[named != EVICTED] for each in (row, place, named))
        wanted = self._keys(named, 2 * self.rows.steps[last[row]] + 1)
        states = self._page_states.searchsorted(wanted, side="right") - 1
        table = np.zeros((len(last), self.counts[last].max()), dtype=np.int64)
        states, table[row, place] = np.unique(states, return_inverse=True)
        pages, parts = np.divmod(self._page_states[states], len(self.part_sizes))
        held = self.tokens_at(parts[:, None] // 2, self._slots_of(pages))
        return Contexts(live, np.concatenate([[0], ends + 1]), table, held)

    def _keys(self, places: Ints, parts: Ints | int) -> Ints:
        """They sort by slot or page, and then by time."""
        return places * len(self.part_sizes) + parts

    def _named(self, rows: Ints, places: Ints) -> Ints:
        entries = np.where(places < self.counts[rows], self.first_entry[rows] + places, -1)
        return self.entries[entries].astype(np.int64)

    def _slots_of(self, pages: Ints) -> Ints:
        return pages[:, None] * self.pool.page_size + np.arange(self.pool.page_size)

    def _junk(self, slots: Ints) -> Ints:
        return np.full_like(slots, NAN) if self.scenario.nan_free_pages else decoy_ids(slots)

    def _filler_pages(self, named: Ints) -> list[int]:
        """What table entries past a row's length, and evicted ones, point at."""
        if self.scenario.filler == "negative":
            return [EVICTED]
        span = self.pool.pages_per_block
        if self.scenario.filler != "free":
            return [self.pool.scratch_page]
        used, blocks = set((named // span).tolist()), range(self.pool.pages // span)
        free = [
            block * span
            for order in (blocks, reversed(blocks))
            for block in islice(filterfalse(used.__contains__, order), 2)
        ]
        return free or [self.pool.scratch_page]

    def _changes(self) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Each part of the log: the pages that have a new state, the slots, and their tokens."""
        scenario, rows, size = self.scenario, self.rows, self.pool.page_size
        # The arrays below cover `self.pages` only, so that a huge pool costs no more.
        index_of = np.zeros(self.pool.pages, dtype=np.int32)
        index_of[self.pages] = np.arange(len(self.pages))
        all_slots = self._slots_of(self.pages)
        contents = self._junk(all_slots)
        # The place in a table for which a page is full, and the last step that held it.
        full_at, last_held = np.full((2, len(self.pages)), -1)
        held = nothing = self.pages[:0]
        for step in range(len(scenario.steps)):
            own, held_before = rows.of_step(step), held
            row, place = ragged(self.counts[own] * (rows.requests[own] >= 0))
            row += own.start
            named = self.entries[self.first_entry[row] + place]
            if (is_held := named != EVICTED).sum() < len(named):
                row, place, named = row[is_held], place[is_held], named[is_held]
            held = index_of[named]
            may_change = (full_at[held] != place) | ((place + 1) * size > rows.context_lens[row])
            # Of the rows that share a page, the first decides.
            pages, first = np.unique(held[may_change], return_index=True)
            row, place = row[may_change][first], place[may_change][first]
            full_at[pages] = np.where((place + 1) * size <= rows.kv_lens[row], place, -1)
            old, slots = contents[pages], all_slots[pages]
            ready, is_new, new = self._advance(row[:, None], place[:, None], old, slots)
            is_loaded = ready != old
            loaded, tokens = slots[is_loaded], ready[is_loaded]
            ready[is_new] = new
            contents[pages] = ready

            if scenario.nan_free_pages or scenario.nan_tails:
                last_held[held] = step
                left = np.unique(held_before[last_held[held_before] != step])
                old, junk = contents[left], self._junk(all_slots[left])
                is_reset = (old != NAN) if scenario.nan_free_pages else (old == NAN)
                contents[left], full_at[left] = np.where(is_reset, junk, old), -1
                loaded = np.concatenate([loaded, all_slots[left][is_reset]])
                tokens = np.concatenate([tokens, junk[is_reset]])
            yield nothing, loaded, tokens
            yield self.pages[pages], slots[is_new], new

    def _advance(self, row: Ints, place: Ints, old: Ints, slots: Ints) -> tuple[Ints, Ints, Ints]:
        """For pages that rows hold: their tokens once loaded, where new ones go, and those."""
        rows, size = self.rows, self.pool.page_size
        positions = place * size + np.arange(size)
        tokens = token_ids(rows.requests[row], positions)
        past_context = positions - rows.context_lens[row]
        in_tail = past_context >= rows.q_lens[row]
        ready = np.where(old == NAN, decoy_ids(slots), old)
        ready = np.where((past_context < 0) & (position_of(ready) != positions), tokens, ready)
        if self.scenario.nan_tails:
            ready[in_tail] = NAN
        is_new = (past_context >= 0) & ~in_tail
        # A rejected draft may still lie in the slot, and its replacement must differ from it.
        new = np.where(first_draft(ready) == tokens, ready + NEXT_DRAFT, tokens)[is_new]
        queries = (rows.starts[row] + past_context)[is_new]
        self.new_slots[queries], self.new_tokens[queries] = slots[is_new], new
        return ready, is_new, new
