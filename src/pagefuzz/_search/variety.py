"""Runs the least familiar of the scenarios drawn. A draw costs a tenth of a run or less."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagefuzz._search.traits import Trait, sizes_reached, traits_by_call
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.strategies._sizes import Budget

Consumer = Callable[[Scenario], bool]

_DRAWS_A_TURN = 3
_WAITING = 32
# These run as drawn, so that what no trait describes is not starved.
_UNCHOSEN_EVERY = 4
_CELLS = 2**20
# Pairs are far more, and take over only once single traits are familiar.
_PAIR_WEIGHT = 1 / 200
# Large scenarios are rare and dear, and would otherwise wait until all small ones are familiar.
_SIZE_WEIGHT = 3


class _Candidate(NamedTuple):
    scenario: Scenario
    traits: NDArray[np.int64]
    pairs: NDArray[np.int64]
    sizes: NDArray[np.int64]
    cost: float


class Variety:
    """It looks at scenarios alone, not at verdicts or clocks, so a seed still fixes the search."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._times_run = np.zeros(3 * _CELLS, dtype=np.float32)

    def choosing_for(self, consume: Consumer) -> Consumer:
        waiting, draws = list[_Candidate](), count()

        def offer(scenario: Scenario) -> bool:
            waiting.append(self._described(scenario))
            turn, within_turn = divmod(next(draws), _DRAWS_A_TURN)
            if within_turn:
                return True
            if turn % _UNCHOSEN_EVERY:
                waiting[:] = sorted(waiting, key=self._worth)[-_WAITING:]
            chosen = waiting.pop()
            for cells in (chosen.traits, chosen.pairs, chosen.sizes):
                self._times_run[cells] += 1
            return consume(chosen.scenario)

        return offer

    def _worth(self, candidate: _Candidate) -> float:
        traits, pairs, sizes = (
            float(((1 + self._times_run[cells]) ** -3).sum())
            for cells in (candidate.traits, candidate.pairs, candidate.sizes)
        )
        # Divided by the whole cost, the largest sizes would never run.
        by_size = _SIZE_WEIGHT * sizes / float(candidate.cost**0.4)
        return (traits + _PAIR_WEIGHT * pairs) / float(candidate.cost**0.8) + by_size

    def _described(self, scenario: Scenario) -> _Candidate:
        calls = [np.array([*map(_cell, traits)]) for traits in traits_by_call(scenario)]
        sums = np.concatenate([np.add.outer(cells, cells).ravel() for cells in calls])
        traits, pairs = _distinct(np.concatenate(calls)), _CELLS + _distinct(sums % _CELLS)
        sizes = 2 * _CELLS + np.fromiter(map(_cell, sizes_reached(scenario)), np.int64)
        return _Candidate(scenario, traits, pairs, sizes, _cost(scenario, self._budget))


@lru_cache(maxsize=2**14)
def _cell(trait: Trait) -> int:
    return zlib.crc32(repr(trait).encode()) % _CELLS


def _distinct(cells: NDArray[np.int64]) -> NDArray[np.int64]:
    """Several times as quick as `np.unique`, which hashes."""
    cells = np.sort(cells)
    return cells.compress(np.diff(cells, prepend=-1) != 0)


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
