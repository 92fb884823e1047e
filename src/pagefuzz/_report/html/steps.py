"""A picture of a history: each step's rows, and each row's pages."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pagefuzz._harness.wording import slot_owner
from pagefuzz._report.html.markup import Html, sampled, tag
from pagefuzz._report.text import plural
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Row, Scenario, Step
from pagefuzz.scenario._geometry import (
    buffer_tokens,
    layer_by_id,
    live_rows,
    mask_kind,
    query_tokens,
)
from pagefuzz.scenario._types import EVICTED

_MOST_STEPS, _MOST_ROWS, _MOST_POOLS, _MOST_PAGES, _MOST_SLOTS = 6, 6, 2, 10, 16
_KEY = {
    "cached": "cached tokens",
    "new": "this step's tokens",
    "tail": "unused slots",
    "shared": "shared page",
    "evicted": "evicted page",
    "scratch": "scratch page",
    "marked": "the page at fault",
}


@dataclass(frozen=True)
class Mark:
    """The slot that was misread or miswritten."""

    step: int
    pool: int
    page: int
    slot: int | None


def mark_of(scenario: Scenario, failure: Failure) -> Mark | None:
    said, step = failure.diagnosis, failure.step
    if said is None or step is None or failure.layer is None:
        return None
    pool = layer_by_id(scenario, failure.layer).pool
    if said.page is not None:
        return Mark(step, pool, said.page, said.slot)
    if said.position is None or failure.row is None:
        return None
    pages = scenario.steps[step].rows[failure.row].pages[pool]
    entry, slot = divmod(said.position, scenario.pools[pool].page_size)
    is_held = 0 <= entry < len(pages) and pages[entry] != EVICTED
    return Mark(step, pool, pages[entry], slot) if is_held else None


class Picture:
    def __init__(self, scenario: Scenario, failure: Failure) -> None:
        self.scenario, self.failure, self.mark = scenario, failure, mark_of(scenario, failure)
        self.kinds = {"cached", "new", "tail"}

    def steps(self) -> Html:
        count = len(self.scenario.steps)
        last = count - 1 if self.failure.step is None else self.failure.step
        parts = [
            _more(each, "step") if isinstance(each, range) else self._step(each)
            for each in sampled(count, _MOST_STEPS, [last, last - 1, last - 2, 0])
        ]
        key = [
            tag("li", tag(f"i.swatch.{kind}"), _KEY[kind]) for kind in _KEY if kind in self.kinds
        ]
        return tag("div", parts, tag("ul.key", key))

    def _step(self, number: int) -> Html:
        step, is_failing = self.scenario.steps[number], number == self.failure.step
        wrong = self.failure.row if is_failing else None
        holder = self._holder(step) if self.mark else None
        padding = next((i for i, row in enumerate(step.rows) if row.is_padding), None)
        wanted = [wrong, holder, 0, 1, len(step.rows) - 1, padding, 2]
        uses = Counter(
            (pool, page)
            for row in live_rows(step)
            for pool, pages in enumerate(row.pages)
            for page in pages
        )
        rows = [
            _more(each, "row")
            if isinstance(each, range)
            else self._row(number, each, uses, each == wrong)
            for each in sampled(len(step.rows), _MOST_ROWS, wanted)
        ]
        heading = tag(
            "p.step-name",
            tag("b", f"Step {number}"),
            f" {_mode(step)} ",
            tag("span.badge.bad", "fails") if is_failing else None,
        )
        return tag("div.step" + ".failing" * is_failing, heading, rows)

    def _holder(self, step: Step) -> int | None:
        assert self.mark
        holds = (self.mark.page in row.pages[self.mark.pool] for row in step.rows)
        return next((index for index, found in enumerate(holds) if found), None)

    def _row(self, step: int, index: int, uses: Counter[tuple[int, int]], is_wrong: bool) -> Html:
        row, pools = self.scenario.steps[step].rows[index], len(self.scenario.pools)
        owner = "padding" if row.is_padding else f"request {row.request}"
        mask = f" · {mask_kind(row.mask)} mask" if row.mask else None
        label = tag(
            "div.row-name",
            tag("b", f"row {index}"),
            f" {owner} ",
            tag("span.badge.bad", "wrong") if is_wrong else None,
            tag("small", f" q_len {row.q_len:,} · kv_len {row.kv_len:,}", mask),
        )
        layer = self.failure.layer
        failing = None if layer is None else layer_by_id(self.scenario, layer).pool
        tables = [
            _more(pool, "pool")
            if isinstance(pool, range)
            else tag(
                "div.pages",
                tag("small.pool", f"pool {pool}") if pools > 1 else None,
                list(self._pages(step, row, pool, uses)) or tag("small", "no pages"),
            )
            for pool in sampled(pools, _MOST_POOLS, [failing, 0, 1])
        ]
        return tag("div.row", label, tag("div", tables))

    def _pages(
        self, step: int, row: Row, pool: int, uses: Counter[tuple[int, int]]
    ) -> Iterator[Html]:
        pages, size = row.pages[pool], self.scenario.pools[pool].page_size
        here = self.mark and (self.mark.step, self.mark.pool) == (step, pool)
        marked = self.mark.page if self.mark and here else None

        def kind_of(page: int) -> str:
            if page == EVICTED:
                return "evicted"
            return "scratch" if row.is_padding else "shared" if uses[pool, page] > 1 else "own"

        kinds = list(map(kind_of, pages))
        edges = [i for i in range(1, len(pages)) if kinds[i] != kinds[i - 1]][:2]
        at = pages.index(marked) if marked in pages else None
        wanted = [at, 0, len(pages) - 1, (row.kv_len - row.q_len) // size]
        wanted += [*(i for edge in edges for i in (edge - 1, edge)), 1, len(pages) - 2]
        for entry in sampled(len(pages), _MOST_PAGES, wanted):
            if isinstance(entry, range):
                yield tag("span.gap", f"{len(entry):,} more")
                continue
            kind, first = kinds[entry], entry * size
            classes = [kind, *["marked"] * (entry == at)]
            self.kinds.update(classes)
            cached, used = (
                min(max(end - first, 0), size) / size
                for end in (row.kv_len - row.q_len, row.kv_len)
            )
            # One new token in a large page must still be seen.
            if used > cached:
                cached, used = min(cached, max(0, used - 0.1)), max(used, 0.1)
            filled = kind in ("own", "shared")
            yield tag(
                f"span.page.{'.'.join(classes)}",
                "–" if kind == "evicted" else pages[entry],  # noqa: RUF001
                style=filled and f"--c:{cached:.0%};--u:{used:.0%}",
                title=f"entry {entry}: positions {first} to {min(first + size, row.kv_len) - 1}",
            )

    def slots(self) -> Html | None:
        """The marked page, slot by slot."""
        mark = self.mark
        if mark is None or mark.slot is None:
            return None
        step, size = self.scenario.steps[mark.step], self.scenario.pools[mark.pool].page_size
        holder = self._holder(step)
        row = None if holder is None or step.rows[holder].is_padding else step.rows[holder]
        nearest = sorted(
            range(mark.slot - 5, mark.slot + 6), key=lambda s: abs(s - (mark.slot or 0))
        )
        cells = []
        for slot in sampled(size, _MOST_SLOTS, [0, size - 1, *nearest]):
            if isinstance(slot, range):
                cells.append(tag("span.gap", f"{len(slot):,} more"))
                continue
            kind, position = "tail", None
            if row and (place := row.pages[mark.pool].index(mark.page) * size + slot) < row.kv_len:
                kind, position = "cached" if place < row.kv_len - row.q_len else "new", place
            name = f"span.slot.{kind}" + ".marked" * (slot == mark.slot)
            cells.append(tag(name, slot, tag("small", "·" if position is None else position)))
        owner = slot_owner(self.scenario, mark.step, mark.pool, mark.page, mark.slot)
        caption = f"Slot {mark.slot} of page {mark.page}, {owner}."
        sharers = sum(mark.page in each.pages[mark.pool] for each in live_rows(step))
        caption += f" {sharers:,} rows share this page." * (sharers > 1)
        caption += " Under each slot is the position that it holds." * bool(row)
        return tag("figure", tag("div.pages", cells), tag("figcaption", caption))


def _mode(step: Step) -> str:
    if not step.bucket:
        return "runs eagerly"
    spare = buffer_tokens(step) - query_tokens(step.rows)
    shape = f"{plural(step.bucket.rows, 'row')} and {plural(step.bucket.tokens, 'token')}"
    return f"replays the graph for {shape}" + f", {spare:,} of them past the last row" * bool(spare)


def _more(left_out: range, noun: str) -> Html:
    return tag("p.more", f"{noun}s {left_out[0]:,} to {left_out[-1]:,} are not shown")
