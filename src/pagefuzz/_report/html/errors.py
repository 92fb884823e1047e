"""The error of each row and head, as a grid."""

from collections.abc import Sequence

from pagefuzz._report.html.markup import Html, sampled, tag
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario

_MOST_ROWS, _MOST_HEADS = 10, 16
# Errors are recorded up to this, which is what NaN and infinity count as.
_OFF_THE_SCALE = 1e9


def error_grid(scenario: Scenario, failure: Failure) -> Html | None:
    errors = failure.errors
    if not errors or not any(errors):
        return None
    rows = () if failure.step is None else scenario.steps[failure.step].rows
    padding = {index for index, row in enumerate(rows) if row.is_padding}
    width = max(map(len, errors))
    by_row = [max(heads, default=0) for heads in errors]
    by_head = [max(heads[head] for heads in errors if head < len(heads)) for head in range(width)]
    # Heads that are left out take columns too, one for each stretch.
    telling = list(dict.fromkeys(_telling(by_head, failure.head)))[: _MOST_HEADS // 2 + 1]
    columns = list(sampled(width, _MOST_HEADS, telling))

    def cell(row: int, head: int | range) -> Html:
        if isinstance(head, range):
            return _cell(max(errors[row][head.start : head.stop], default=0), ".folded")
        is_worst = (row, head) == (failure.row, failure.head)
        return _cell(max(errors[row][head : head + 1], default=0), ".marked" * is_worst)

    lines = [tag("tr", tag("th", "head"), (tag("th", _span(head)) for head in columns))]
    for row in sampled(len(errors), _MOST_ROWS, _telling(by_row, failure.row)):
        if isinstance(row, range):
            cells = [_cell(max(by_row[row.start : row.stop]), ".folded", colspan=len(columns))]
        elif row in padding or not errors[row]:
            cells = [tag("td.unjudged", "padding", colspan=len(columns))]
        else:
            cells = [cell(row, head) for head in columns]
        lines.append(tag("tr", tag("th", f"row{'s' * isinstance(row, range)} {_span(row)}"), cells))

    judged = [error for row, heads in enumerate(errors) if row not in padding for error in heads]
    caption = (
        f"The largest error as a multiple of the bound: above 1 is wrong. "
        f"Wrong here: {sum(error > 1 for error in judged):,} of {len(judged):,}."
        + " A range shows its worst." * (len(columns) < width or len(lines) <= len(errors))
        + " ∞ stands for NaN too." * (max(by_row) >= _OFF_THE_SCALE)
    )
    return tag("figure", tag("div.scroll", tag("table.errors", lines)), tag("figcaption", caption))


def _telling(worst: Sequence[float], reported: int | None) -> list[int | None]:
    """The first and last of each stretch of right or wrong ones show a fault's pattern."""
    wrong = [error > 1 for error in worst]
    edges = [i for i in range(1, len(wrong)) if wrong[i] != wrong[i - 1]]
    sides = (index for edge in edges for index in (edge - 1, edge))
    return [reported, 0, len(worst) - 1, *sides, 1, 2, 3]


def _span(indices: int | range) -> str:
    return f"{indices[0]}–{indices[-1]}" if isinstance(indices, range) else str(indices)  # noqa: RUF001


def _cell(error: float, classes: str, **attributes: object) -> Html:
    level = "right" if error <= 1 else "wrong" if error < 100 else "far"
    if not error < _OFF_THE_SCALE:
        text = "∞"
    elif error >= 10_000:
        text = f"{error:.0e}".replace("e+0", "e")
    else:
        text = f"{error:.{0 if error >= 10 else 1 if error >= 2 else 2}f}"
    return tag(f"td.{level}{classes}", text, **attributes)
