"""The parts of a failing step's mask and errors that are drawn as grids."""

from collections.abc import Sequence
from typing import NamedTuple

from pagefuzz._report.folding import folded
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._features import LENGTHS, features_of
from pagefuzz.scenario._geometry import layer_by_id

_MOST_QUERIES, _MOST_KEYS, _MOST_ROWS, _MOST_HEADS = 17, 40, 10, 16
# Errors are recorded up to this, which is what NaN and infinity count as.
_OFF_THE_SCALE = 1e9


class Mask(NamedTuple):
    # Of 0 and 1, by the query's position.
    lines: dict[int, str]
    worst: int | None
    caption: str


def mask(scenario: Scenario, failure: Failure) -> Mask | None:
    """The wrong row's if it has one, or else the first of its step."""
    rows = () if failure.step is None else scenario.steps[failure.step].rows
    masks = {index: row.mask for index, row in enumerate(rows) if row.mask}
    if not masks:
        return None
    index = failure.row if failure.row in masks else min(masks)
    lines, kv_len = masks[index], rows[index].kv_len
    query = failure.position if index == failure.row else None
    key = failure.diagnosis.position if failure.diagnosis and query is not None else None
    all_queries, all_keys = (range(kv_len - len(each), kv_len) for each in (lines, lines[0]))
    queries = _around(query, all_queries, _MOST_QUERIES)
    keys = _around(query if key is None else key, all_keys, _MOST_KEYS)
    is_cut = (queries, keys) != (all_queries, all_keys)
    features = () if failure.layer is None else features_of(layer_by_id(scenario, failure.layer))
    caption = (
        f"Row {index}: a line for each query's position, and a column for each key "
        f"from {keys[0]:,} to {keys[-1]:,}. A filled cell is seen."
        + " This is only a part of the mask." * is_cut
        + " Earlier keys are all seen." * (not is_cut and keys[0] > 0)
        + "".join(f" The layer's {f.noun} applies on top." for f in features if f.field in LENGTHS)
        + " The worst query is marked." * (query in queries)
    )
    shown = {at: lines[at - kv_len][keys[0] - kv_len :][: len(keys)] for at in queries}
    return Mask(shown, query, caption)


def _around(centre: int | None, whole: range, most: int) -> range:
    """With no centre, the end."""
    start = whole.stop if centre is None else centre - most // 2
    return whole[max(0, min(start, whole.stop - most) - whole.start) :][:most]


class Errors:
    """Each row and head's largest error, as a multiple of the bound."""

    def __init__(self, scenario: Scenario, failure: Failure) -> None:
        rows, errors = scenario.steps[failure.step or 0].rows, failure.errors or ()
        pairs = enumerate(zip(rows, errors, strict=False))
        self.judged = {i: heads for i, (row, heads) in pairs if heads and not row.is_padding}
        self.all = [error for heads in self.judged.values() for error in heads]
        by_row = [max(self.judged.get(row, [0])) for row in range(len(errors))]
        by_head = [max(column) for column in zip(*self.judged.values(), strict=False)]
        self.rows = list(folded(len(by_row), _MOST_ROWS, failure.row, *_changes(by_row)))
        self.heads = list(folded(len(by_head), _MOST_HEADS, failure.head, *_changes(by_head)))

    def worst(self, rows: int | range, heads: int | range) -> tuple[str, str]:
        """Its grade and its text."""
        lines = (self.judged[row] for row in _spanned(rows) if row in self.judged)
        error = max((line[head] for line in lines for head in _spanned(heads)), default=0)
        grade = "right" if error <= 1 else "wrong" if error < 100 else "far"
        if not error < _OFF_THE_SCALE:
            return grade, "∞"
        if error >= 10_000:
            return grade, f"{error:.0e}".replace("e+0", "e")
        return grade, f"{error:.{0 if error >= 10 else 1 if error >= 2 else 2}f}"


def _spanned(indices: int | range) -> Sequence[int]:
    return indices if isinstance(indices, range) else [indices]


def _changes(errors: Sequence[float]) -> list[int]:
    """Both sides of the first changes between right and wrong, which show a fault's pattern."""
    changes = [i for i in range(1, len(errors)) if (errors[i] > 1) != (errors[i - 1] > 1)]
    return [index for change in changes[:2] for index in (change - 1, change)]
