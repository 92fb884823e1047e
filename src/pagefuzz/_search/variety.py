"""Runs the least familiar of the scenarios drawn. A draw costs much less than a run."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagefuzz._search.traits import sizes_reached, traits_by_call
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.strategies._sizes import Budget

Cells = NDArray[np.uint32]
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
    traits: Cells
    pairs: Cells
    sizes: Cells
    cost: float


class Variety:
    """It looks at scenarios alone, not at verdicts or clocks, so a seed still fixes the search."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._times_run = np.zeros(3 * _CELLS, dtype=np.float32)
        self._novelty = np.ones_like(self._times_run)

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
                self._novelty[cells] = (1 + self._times_run[cells]) ** -3
            return consume(chosen.scenario)

        return offer

    def _worth(self, candidate: _Candidate) -> float:
        traits, pairs, sizes = (
            float(self._novelty.take(cells).sum())
            for cells in (candidate.traits, candidate.pairs, candidate.sizes)
        )
        # Divided by the whole cost, the largest sizes would never run.
        by_size = _SIZE_WEIGHT * sizes / float(candidate.cost**0.4)
        return (traits + _PAIR_WEIGHT * pairs) / float(candidate.cost**0.8) + by_size

    def _described(self, scenario: Scenario) -> _Candidate:
        calls = [_cells(traits) for traits in traits_by_call(scenario)]
        sums = np.concatenate([np.add.outer(cells, cells).ravel() for cells in calls])
        traits, pairs = _distinct(np.concatenate(calls)), _CELLS + _distinct(sums % _CELLS)
        sizes = 2 * _CELLS + _cells(sizes_reached(scenario))
        return _Candidate(scenario, traits, pairs, sizes, _cost(scenario, self._budget))


def _cells(hashes: list[int]) -> Cells:
    return np.array(hashes, dtype=np.uint32) % _CELLS


def _distinct(cells: Cells) -> Cells:
    """Several times as quick as `np.unique`, which hashes."""
    cells = np.sort(cells)
    return np.append(cells[:-1][cells[:-1] != cells[1:]], cells[-1])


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
