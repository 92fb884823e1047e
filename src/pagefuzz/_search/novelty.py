"""Runs the least familiar of the scenarios drawn. A draw costs much less than a run."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagefuzz._search.traits import sizes_reached, traits_by_call
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.strategies._sizes import Budget

# Indices into one table of counts, by the hash of what is counted.
Counters = NDArray[np.uint32]

_DRAWS_A_TURN = 3
_WAITING = 32
# Every so often the latest draw runs as it is, so that what no trait describes is not starved.
_UNCHOSEN_EVERY = 4
_COUNTERS = 2**20
# Pairs far outnumber single traits, and should decide only once those are familiar.
_PAIR_WEIGHT = 1 / 200
# Large scenarios are rare and costly, and would otherwise wait until all small ones are familiar.
_SIZE_WEIGHT = 3


class _Candidate(NamedTuple):
    scenario: Scenario
    traits: Counters
    pairs: Counters
    sizes: Counters
    cost: float


class Novelty:
    """It looks at scenarios alone, not at verdicts or clocks, so a seed still fixes the search."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._times_run = np.zeros(3 * _COUNTERS, dtype=np.float32)
        self._novelty = np.ones_like(self._times_run)

    def chosen_from(self, drawn: Iterable[Scenario]) -> Iterator[Scenario]:
        waiting: list[_Candidate] = []
        for number, scenario in enumerate(drawn):
            waiting.append(self._described(scenario))
            turn, within_turn = divmod(number, _DRAWS_A_TURN)
            if within_turn:
                continue
            if turn % _UNCHOSEN_EVERY:
                waiting = sorted(waiting, key=self._worth)[-_WAITING:]
            chosen = waiting.pop()
            for counters in (chosen.traits, chosen.pairs, chosen.sizes):
                self._times_run[counters] += 1
                self._novelty[counters] = (1 + self._times_run[counters]) ** -3
            yield chosen.scenario

    def _worth(self, candidate: _Candidate) -> float:
        traits, pairs, sizes = (
            float(self._novelty.take(counters).sum())
            for counters in (candidate.traits, candidate.pairs, candidate.sizes)
        )
        # Divided by the whole cost, the largest sizes would never run.
        by_size = _SIZE_WEIGHT * sizes / float(candidate.cost**0.4)
        return (traits + _PAIR_WEIGHT * pairs) / float(candidate.cost**0.8) + by_size

    def _described(self, scenario: Scenario) -> _Candidate:
        calls = [_counters(traits) for traits in traits_by_call(scenario)]
        sums = np.concatenate([np.add.outer(counters, counters).ravel() for counters in calls])
        traits, pairs = _distinct(np.concatenate(calls)), _COUNTERS + _distinct(sums % _COUNTERS)
        sizes = 2 * _COUNTERS + _counters(sizes_reached(scenario))
        return _Candidate(scenario, traits, pairs, sizes, _cost(scenario, self._budget))


def _counters(hashes: list[int]) -> Counters:
    return np.array(hashes, dtype=np.uint32) % _COUNTERS


def _distinct(counters: Counters) -> Counters:
    """Several times as quick as `np.unique`, which hashes."""
    counters = np.sort(counters)
    return np.append(counters[:-1][counters[:-1] != counters[1:]], counters[-1])


def _cost(scenario: Scenario, budget: Budget) -> float:
    """In units of a trivial call. The weights are rough, from times on a CPU."""
    rows = [row for step in scenario.steps for row in step.rows]
    keys, queries = sum(row.kv_len for row in rows), sum(row.q_len for row in rows)
    logits = sum(row.kv_len * row.q_len for row in rows)
    cost = 1.0
    for layer in cached_layers(scenario):
        pool = scenario.pools[layer.pool]
        elements = (pool.pages * pool.page_size / 3 + keys) * layer.kv_heads * layer.head_dim
        elements += layer.q_heads * (3 * queries * layer.head_dim + logits)
        cost += len(scenario.steps) + len(rows) / 24 + 45 * elements / budget.work
    return cost
