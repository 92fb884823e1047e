"""The self-test's table, a line at a time, since a whole run takes minutes."""

from collections.abc import Iterator, Sequence
from textwrap import indent

from pagefuzz._report.text import plural, printable
from pagefuzz._selftest.planted._catalog import Planted
from pagefuzz._selftest.results import Measured, SeedRun, Totals
from pagefuzz.backends._registry import PLANTED_PREFIX

_FAULT_COLUMNS = (
    "seed",
    "search",
    "seconds",
    "scenarios",
    "steps",
    "rows",
    "q_len",
    "kv_len",
    "threshold",
    "diagnosis",
    "baseline",
)
_CORRECT_COLUMNS = ("seed", "search", "seconds", "scenarios", "share of bound", "baseline")


def _short(planted: Planted) -> str:
    return planted.name.removeprefix(PLANTED_PREFIX)


class Table:
    def __init__(self, backends: Sequence[Planted]) -> None:
        self._width = 2 + max(len(_short(each)) for each in backends)
        self._section: tuple[Sequence[str], str] | None = None

    def text(self, outcome: Measured) -> str:
        return printable("\n".join(self._lines(outcome)))

    def _lines(self, outcome: Measured) -> Iterator[str]:
        planted = outcome.backend
        columns = _FAULT_COLUMNS if planted.family else _CORRECT_COLUMNS
        section = (columns, planted.family or "correct backends")
        if not self._section or self._section[0] != columns:
            yield "\n" * bool(self._section) + self._line("", columns, columns)
        if self._section != section:
            yield section[1]
        self._section, name = section, f"  {_short(planted)}"
        if outcome.skipped:
            yield f"{name:<{self._width}}  skipped: {outcome.skipped}"
        for search in outcome.searches:
            yield self._line(name, columns, [*_cells(planted, search), _baseline(outcome)])
            if remark := _remark(planted, search):
                yield indent(remark, "    ")

    def _line(self, name: str, columns: Sequence[str], cells: Sequence[object]) -> str:
        aligned = (f"{cell!s:>{len(title)}}" for title, cell in zip(columns, cells, strict=True))
        return "  ".join([f"{name:<{self._width}}", *aligned])


def _cells(planted: Planted, search: SeedRun) -> list[object]:
    catch, words = search.catch, ("MISSED", "found") if planted.family else ("clean", "ALARM")
    result = "ERROR" if search.error else words[catch is not None]
    cells: list[object] = [search.seed, result, f"{search.seconds:.1f}", search.scenarios]
    if not planted.family:
        return [*cells, f"{search.worst_ratio:.2f}"]
    if not catch:
        return [*cells, *"-" * 6]
    size, diagnosis = catch.size, catch.diagnosis.replace("wrong", "WRONG")
    threshold = "at" if catch.at_threshold else "above"
    return [*cells, size.steps, size.rows, size.q_len, size.kv_len, threshold, diagnosis]


def _baseline(outcome: Measured) -> str:
    if not (outcome.baseline and outcome.baseline.cases):
        return "-"
    words = ("missed", "found") if outcome.backend.family else ("clean", "alarm")
    return words[bool(outcome.baseline.failure)]


def _remark(planted: Planted, search: SeedRun) -> str | None:
    """What a reader needs to follow up a line that fails the self-test."""
    catch = search.catch
    if search.error:
        return search.error
    if not planted.family:
        return catch.failure.message if catch else None
    if not catch:
        return f"The fault: {planted.summary}"
    if catch.diagnosis == "wrong" and (said := catch.failure.diagnosis):
        return f"The fault: {planted.summary}\nThe diagnosis ({said.kind}): {said.text}."
    return None


def totals_text(totals: Totals) -> str:
    return "\n".join(_totals(totals))


def _totals(totals: Totals) -> Iterator[str]:
    found = totals.found
    if totals.faults:
        runs = f"{totals.searches} {'search' if totals.searches == 1 else 'searches'}"
        faults = plural(totals.faults, "fault")
        yield f"search:    found its fault in {found} of {runs}, over {faults}"
        tried = plural(totals.baseline_faults, "fault")
        yield f"baseline:  found {totals.baseline_found} of {tried}"
    if found:
        yield f"time:      median {totals.median_seconds:.1f} s, worst {totals.worst_seconds:.1f} s"
        yield (
            f"shrunk:    median rows {totals.median_rows:g}, median steps {totals.median_steps:g}; "
            f"{totals.at_threshold} of {found} at the threshold ({totals.at_threshold / found:.0%})"
        )
        right, wrong = totals.diagnoses_right, totals.diagnoses_wrong
        silent = found - right - wrong
        yield f"diagnosis: {right} right ({right / found:.0%}), {wrong} wrong, {silent} none"
    if totals.correct_backends:
        yield (
            f"correct:   {plural(totals.alarms, 'alarm')} in "
            f"{plural(totals.correct_scenarios, 'scenario')}, "
            f"over {plural(totals.correct_backends, 'backend')}"
        )
    if totals.skipped:
        yield f"skipped:   {plural(totals.skipped, 'backend')}"
