"""The choices that make up a scenario. Each states the values that are valid and a likely one.

The search takes the likely value, which is quick. In a `@given` test each choice is a Hypothesis
draw among the valid values, so it shrinks towards the first or lowest of them.

Structure must come from a choice. `rng` is for likely values, and for bulk such as permutations.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

# A longer list starts with bulk, which is expanded from a count and a seed.
_MOST_DRAWN_SINGLY = 8
# Of this many examples that Hypothesis starts afresh, all but one take the likely values.
_ONE_FREE_IN = 8


class Choices:
    """Takes the likely value, or the nearest valid one."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng

    def integer(self, low: int, high: int, likely: int) -> int:
        return low if likely < low else high if likely > high else likely

    def flag(self, likely: object, allowed: object = True) -> bool:
        return bool(self.integer(0, 1 if allowed else 0, 1 if likely else 0))

    def pick(self, options: Sequence[T], likely: object) -> T:
        index = options.index(likely) if likely in options else 0
        return options[self.integer(0, len(options) - 1, index)]

    def any_of(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1, self.rng.randrange(len(options)))]

    def length(self, low: int, high: int, likely: int, page_size: int) -> int:
        return self.integer(low, high, likely)

    def several(
        self, element: Callable[["Choices", list[T]], T], low: int, high: int, likely: int
    ) -> list[T]:
        """`element` is given the elements before it."""
        chosen: list[T] = []
        for _ in range(self.integer(low, high, likely)):
            chosen.append(element(self, chosen))
        return chosen

    def reseed(self) -> None:
        """Keeps the bulk that follows as it is when an earlier choice shrinks."""


@st.composite
def _together(draw: st.DrawFn, make: Callable[[st.DrawFn], None]) -> None:
    """Marks the draws of `make` as one span, which the shrinker can drop whole."""
    make(draw)


class _Drawn(Choices):
    """Hypothesis's own distribution seldom fills a page exactly, or a batch with hundreds of rows.

    So a steered example draws each value from a range that holds only the likely one. The shrinker
    first turns steering off. That widens the ranges around the same values, which it then lowers.
    """

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw
        self._steered = draw(st.integers(0, _ONE_FREE_IN - 1)) > 0
        super().__init__(Random(draw(st.binary(min_size=6, max_size=6))))

    def integer(self, low: int, high: int, likely: int) -> int:
        if self._steered:
            low = high = super().integer(low, high, likely)
        # Drawn even if there is one value, so that later draws keep their places.
        return self._draw(st.integers(low, high))

    def length(self, low: int, high: int, likely: int, page_size: int) -> int:
        """In pages and a remainder, so that a full page stays full while the page size shrinks."""
        pages, rest = divmod(super().integer(low, high, likely), page_size)
        start = page_size * self.integer(low // page_size, high // page_size, pages)
        # Pages of 1 allow a remainder too, so that a page with one token does not vanish there.
        most = min(max(1, page_size - 1), high - start)
        return start + self.integer(max(0, low - start), most, rest)

    def several(
        self, element: Callable[[Choices, list[T]], T], low: int, high: int, likely: int
    ) -> list[T]:
        chosen: list[T] = []
        bulk = seed = 0
        if high > _MOST_DRAWN_SINGLY:
            beyond = likely - _MOST_DRAWN_SINGLY
            bulk = self.integer(0, (high - _MOST_DRAWN_SINGLY) * self.flag(beyond > 0), beyond)
            seed = self._seed()
        for offset in range(bulk):
            chosen.append(element(Choices(Random(seed + offset)), chosen))
        # Otherwise the shrinker, which likes few draws, would trade drawn elements for bulk.
        fewest = bulk + _MOST_DRAWN_SINGLY if bulk else low
        most, was_steered = min(high, bulk + _MOST_DRAWN_SINGLY), self._steered

        # A linked list: the shrinker drops a run of elements by putting a later tail in its place.
        def tail(draw: st.DrawFn) -> None:
            size = len(chosen)
            if not self.integer(int(size < fewest), int(size < most), int(size < likely)):
                return
            if bulk and size == bulk:
                # The first drawn element is the one that would come next in the bulk. So the
                # shrinker can cut the bulk just before an element that it needs, and keep that.
                self._steered, self.rng = True, Random(seed + bulk)
            chosen.append(element(self, chosen))
            self._steered = was_steered
            draw(_together(tail))

        self._draw(_together(tail))
        return chosen

    def reseed(self) -> None:
        self.rng = Random(self._seed())

    def _seed(self) -> int:
        return self.integer(0, 2**32 - 1, self.rng.getrandbits(32))


@st.composite
def drawn(draw: st.DrawFn, make: Callable[[Choices], Any]) -> Any:
    return make(_Drawn(draw))
