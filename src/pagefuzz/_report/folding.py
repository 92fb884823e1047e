"""Keeps a list of steps, rows, layers or pages short, however large the scenario is."""

from collections.abc import Iterator
from itertools import pairwise


def folded(count: int, most: int, *focus: int | None) -> Iterator[int | range]:
    """Every index, if there are no more than `most`.

    Otherwise about half as many, nearest to the focus and to both ends, and a range for each
    stretch that is left out.
    """
    centres = [*(index for index in focus if index is not None), 0, count - 1]
    outwards = (each + side * gap for gap in range(most) for each in centres for side in (-1, 1))
    nearest = list(dict.fromkeys(index for index in outwards if 0 <= index < count))
    shown = nearest if count <= most else nearest[: most // 2 + 1]
    for previous, index in pairwise([-1, *sorted(shown), count]):
        if between := range(previous + 1, index):
            yield between if len(between) > 1 else between[0]
        if index < count:
            yield index


def left_out(indices: range, noun: str) -> str:
    return f"... {len(indices):,} more {noun}s ({indices[0]} to {indices[-1]})"
