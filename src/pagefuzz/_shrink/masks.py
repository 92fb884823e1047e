"""Brings masks as near to the causal one as the failure allows."""

from collections.abc import Iterable

from msgspec.structs import replace

from pagefuzz._shrink.chunks import drop_chunks, simplify_most, some
from pagefuzz._shrink.trial import Trial
from pagefuzz.scenario import Row, Scenario
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import span_mask

Mask = tuple[str, ...]


def simplify_masks(trial: Trial) -> None:
    simplify_most(trial, edits.map_rows, lambda row: replace(row, mask=None))
    steps = enumerate(trial.best.steps)
    places = [(s, r) for s, step in steps for r, row in enumerate(step.rows) if row.mask]
    for step, index in some(places):
        has_spans = trial.best.steps[step].rows[index].spans
        (_simplify_spans if has_spans else _simplify)(trial, step, index)


def _simplify_spans(trial: Trial, step: int, index: int) -> None:
    def row() -> Row:
        return trial.best.steps[step].rows[index]

    def with_spans(spans: Iterable[range]) -> Scenario:
        return edits.with_row(trial.best, step, index, mask=span_mask(row(), spans))

    def shorten(part: int) -> None:
        """Spans and the text after each take turns. What lies before this part moves up."""
        edges = [*(edge for each in row().spans for edge in (each.start, each.stop)), row().kv_len]
        length = edges[part + 1] - edges[part]

        def shortened(_: Scenario, size: int) -> Scenario:
            moved = [edge + (length - size) * (n <= part) for n, edge in enumerate(edges)]
            return with_spans(map(range, moved[::2], moved[1::2]))

        trial.lower(shortened, length, 0 if part % 2 else 2)

    drop_chunks(lambda: row().spans, lambda kept: trial.attempt(with_spans(kept)))
    # A row that gets shorter loses its first queries, so the spans gather at its end.
    for part in some(list(range(2 * len(row().spans)))):
        shorten(part)


def _simplify(trial: Trial, step: int, index: int) -> None:
    def current() -> Mask:
        return trial.best.steps[step].rows[index].mask or ()

    def with_mask(mask: Mask) -> Scenario:
        return edits.with_row(trial.best, step, index, mask=mask)

    def odd_lines() -> list[int]:
        pairs = zip(current(), _causal(current()), strict=True)
        return [number for number, (line, causal) in enumerate(pairs) if line != causal]

    def with_odd_lines(kept: list[int]) -> bool:
        pairs = enumerate(zip(current(), _causal(current()), strict=True))
        return trial.attempt(with_mask(tuple(pair[n not in kept] for n, pair in pairs)))

    def context_columns() -> list[int]:
        return list(range(len(current()[0]) - len(current())))

    def with_context_columns(kept: list[int]) -> bool:
        queries = len(current())
        lines = ("".join(line[n] for n in kept) + line[-queries:] for line in current())
        return trial.attempt(with_mask(tuple(lines)))

    start = current()
    trial.lower(lambda _, n: with_mask(tuple(e[-n:] for e in start)), len(start[0]), len(start))
    drop_chunks(odd_lines, with_odd_lines)
    # A hidden key can come nearer to the queries, and the context then be shorter.
    drop_chunks(context_columns, with_context_columns)


def _causal(like: Mask) -> Mask:
    return tuple(("0" * later).rjust(len(like[0]), "1") for later in reversed(range(len(like))))
