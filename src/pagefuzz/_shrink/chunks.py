"""Bisection over a list: which of its items a failure can do without."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from pagefuzz._shrink.trial import MANY, Trial
from pagefuzz.scenario import Scenario

T = TypeVar("T")

_MOST_MISSES_AMONG_MANY = 4
_SOME = 2


def drop_chunks(items: Callable[[], Sequence[T]], attempt: Callable[[list[T]], bool]) -> None:
    """Tries keeping all but a chunk of the items, halving the chunk down to one item."""

    def drops(start: int, end: int) -> bool:
        current = items()
        return attempt([*current[:start], *current[end:]])

    size, is_sampled = max(1, len(items()) // 2), False
    while size:
        end = before = left = len(items())
        misses = 0
        while end > 0 and (misses < _MOST_MISSES_AMONG_MANY or left <= MANY):
            start = max(0, end - size)
            misses += not drops(start, end)
            left = len(items())
            end = min(start, left)
        if left == before > MANY and not is_sampled:
            # If none of a few can go, it is their number that matters.
            if not any(drops(at, at + 1) for at in (left // 2, 0, 3 * left // 4)):
                return
            is_sampled = True
        size //= 2


def simplify_most(
    trial: Trial,
    map_items: Callable[[Scenario, Callable[[T], T]], Scenario],
    plain: Callable[[T], T],
) -> None:
    """Makes all steps, rows or layers `plain`, but for those that the failure needs as they are."""

    def odd_places() -> list[int]:
        is_odd: list[bool] = []

        def note(item: T) -> T:
            is_odd.append(plain(item) != item)
            return item

        map_items(trial.best, note)
        return [place for place, odd in enumerate(is_odd) if odd]

    def with_odd(places: list[int]) -> bool:
        kept, place = set(places), count()
        return trial.attempt(
            map_items(trial.best, lambda e: e if next(place) in kept else plain(e))
        )

    if not with_odd([]):
        drop_chunks(odd_places, with_odd)


def some(items: list[T]) -> list[T]:
    """Those that get runs of their own."""
    return items if len(items) <= MANY else items[:_SOME]
