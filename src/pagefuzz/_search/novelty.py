"""Runs the least familiar of the scenarios drawn. A draw costs much less than a run."""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from pagefuzz._search.traits import features_reached, sizes_reached, traits_by_call
from pagefuzz.scenario import Scenario
from pagefuzz.strategies._costs import Budget, estimated_seconds
from pagefuzz.strategies._sizes import Tier

# Indices into one table of counts, by the hash of what is counted.
Counters = NDArray[np.uint32]

_DRAWS_A_TURN = 2
_WAITING = 32
# Every so often the latest draw runs as it is, so that what no trait describes is not starved.
_UNCHOSEN_EVERY = 4
_COUNTERS = 2**20
# Of traits, pairs of them, sizes, and sizes paired with other sizes or with features. Pairs far
# outnumber the rest, and should decide only once those are familiar.
_WEIGHTS = (1, 1 / 200, 6, 1 / 4)
_WORTH = attrgetter("worth")


@dataclass(eq=False)
class _Candidate:
    scenario: Scenario
    seconds: float
    counters: tuple[Counters, ...]
    # When it was last weighed. It can only have fallen since.
    worth: float = float("inf")


class Novelty:
    """It looks at scenarios alone, not at verdicts or clocks, so a seed still fixes the search."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._times_run = np.zeros(_COUNTERS, dtype=np.float32)
        self._novelty = np.ones_like(self._times_run)

    def chosen_from(self, drawn: Iterable[Scenario]) -> Iterator[tuple[Scenario, float]]:
        """Each with its estimated seconds."""
        # In rising order of worth.
        waiting: list[_Candidate] = []
        for number, scenario in enumerate(drawn):
            waiting.append(self._described(scenario))
            turn, within_turn = divmod(number, _DRAWS_A_TURN)
            if within_turn:
                continue
            chosen = self._take_best(waiting) if turn % _UNCHOSEN_EVERY else waiting.pop()
            del waiting[:-_WAITING]
            yield self._counted(chosen)

    def best_of_each(
        self, drawn: Iterator[Scenario], tier: Tier
    ) -> Iterator[tuple[Scenario, float]]:
        """One for each turn of a class, so that none is passed over."""
        # A history can come out far dearer than its sizes promised, and would starve the rest.
        most = 1.5 * tier.seconds[1] * self._budget.pace
        while True:
            candidates = map(self._described, islice(drawn, tier.candidates))
            if affordable := [each for each in candidates if each.seconds < most]:
                yield self._counted(self._take_best(affordable))

    def _counted(self, chosen: _Candidate) -> tuple[Scenario, float]:
        for counters in chosen.counters:
            self._times_run[counters] = times = self._times_run[counters] + 1
            self._novelty[counters] = 1 / ((1 + times) * (1 + times) * (1 + times))
        return chosen.scenario, chosen.seconds

    def _take_best(self, waiting: list[_Candidate]) -> _Candidate:
        while True:
            best = waiting.pop()
            sums = (float(self._novelty.take(counters).sum()) for counters in best.counters)
            # Divided by the whole cost, the largest sizes would never run.
            best.worth = float(np.dot(_WEIGHTS, list(sums)) / best.seconds**0.6)
            if not waiting or best.worth >= waiting[-1].worth:
                return best
            insort(waiting, best, key=_WORTH)

    def _described(self, scenario: Scenario) -> _Candidate:
        calls = [np.array(traits, dtype=np.uint32) for traits in traits_by_call(scenario)]
        sizes = np.array(sizes_reached(scenario), dtype=np.uint32)
        partners = np.append(sizes, np.array(features_reached(scenario), dtype=np.uint32))
        kinds = (
            np.concatenate(calls),
            np.concatenate([np.add.outer(traits, traits).ravel() for traits in calls]),
            sizes,
            np.add.outer(sizes, partners).ravel(),
        )
        seconds = estimated_seconds(scenario, self._budget)
        return _Candidate(scenario, seconds, tuple(map(_counters, kinds)))


def _counters(hashes: Counters) -> Counters:
    """Each once. This is several times as quick as `np.unique`."""
    counters = np.sort(hashes & (_COUNTERS - 1))
    return np.append(counters[:-1][counters[:-1] != counters[1:]], counters[-1:])
