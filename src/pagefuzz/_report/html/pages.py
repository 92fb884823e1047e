"""Which steps, rows, pages and slots of a failing history to draw, and what each holds."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pagefuzz._harness.wording import slot_owner
from pagefuzz._report.folding import folded
from pagefuzz._report.history import failing_pool
from pagefuzz._report.text import plural
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Row, Scenario, Step
from pagefuzz.scenario._geometry import live_rows, query_tokens
from pagefuzz.scenario._types import EVICTED

_MOST_STEPS, _MOST_ROWS, _MOST_POOLS, _MOST_PAGES, _MOST_SLOTS = 8, 8, 2, 12, 16


class Page(NamedTuple):
    id: int
    kind: str
    is_marked: bool
    positions: range
    # Shares of its slots.
    cached: float
    used: float


class PageTables:
    """`page` and `slot` are those that were misread or miswritten, if the diagnosis says."""

    def __init__(self, scenario: Scenario, failure: Failure) -> None:
        self.scenario, self.failure = scenario, failure
        self.pool, said = failing_pool(scenario, failure) or 0, failure.diagnosis
        self.step, self.size = failure.step or 0, scenario.pools[self.pool].page_size
        self.page, self.slot = (said.page, said.slot) if said else (None, None)
        if said and said.page is None and said.position is not None and failure.row is not None:
            held = scenario.steps[self.step].rows[failure.row].pages[self.pool]
            entry, slot = divmod(said.position, self.size)
            if entry < len(held) and held[entry] != EVICTED:
                self.page, self.slot = held[entry], slot

    def steps(self) -> Iterator[int | range]:
        return folded(len(self.scenario.steps), _MOST_STEPS, self.failure.step)

    def mode(self, step: Step) -> str:
        if not step.bucket:
            return "runs eagerly"
        spare = step.bucket.tokens - query_tokens(step.rows)
        shape = f"{plural(step.bucket.rows, 'row')} and {plural(step.bucket.tokens, 'token')}"
        padding = f", {spare:,} of them past the last row" if spare else ""
        return f"replays the graph for {shape}{padding}"

    def rows(self, step: Step) -> Iterator[int | range]:
        holder = (i for i, row in enumerate(step.rows) if self.page in row.pages[self.pool])
        return folded(len(step.rows), _MOST_ROWS, self.failure.row, next(holder, None))

    def pools(self) -> Iterator[int | range]:
        return folded(len(self.scenario.pools), _MOST_POOLS, self.pool)

    def pages(self, step: int, row: Row, pool: int) -> Iterator[Page | range]:
        pages, size = row.pages[pool], self.scenario.pools[pool].page_size
        rows, context = live_rows(self.scenario.steps[step]), row.kv_len - row.q_len
        uses = Counter(page for each in rows for page in each.pages[pool])
        is_here = (step, pool) == (self.step, self.pool) and self.page in pages
        marked = pages.index(self.page) if is_here else None
        first_held = pages.count(EVICTED)
        for entry in folded(len(pages), _MOST_PAGES, marked, context // size, first_held):
            if isinstance(entry, range):
                yield entry
                continue
            page, first = pages[entry], entry * size
            kind = "scratch" if row.is_padding else "shared" if uses[page] > 1 else "own"
            kind = "evicted" if page == EVICTED else kind
            positions = range(first, min(first + size, row.kv_len))
            cached, used = min(max(context - first, 0), size) / size, len(positions) / size
            # One new token in a large page must still be seen.
            if used > cached:
                cached, used = min(cached, max(0, used - 0.1)), max(used, 0.1)
            yield Page(page, kind, entry == marked, positions, cached, used)

    def holders(self) -> list[Row]:
        """The rows of the failing step that hold the marked page."""
        rows = live_rows(self.scenario.steps[self.step])
        return [row for row in rows if self.page in row.pages[self.pool]]

    def slots(self) -> Iterator[tuple[int, str, int | None] | range]:
        """Of the marked page: each slot, its kind and the position that it holds."""
        row = next(iter(self.holders()), None)
        first = row.pages[self.pool].index(self.page) * self.size if row else 0
        for slot in folded(self.size, _MOST_SLOTS, self.slot):
            if isinstance(slot, range):
                yield slot
            elif row and first + slot < row.kv_len:
                is_new = first + slot >= row.kv_len - row.q_len
                yield slot, "new" if is_new else "cached", first + slot
            else:
                yield slot, "tail", None

    def owner(self) -> str:
        return slot_owner(self.scenario, self.step, self.pool, self.page or 0, self.slot or 0)
