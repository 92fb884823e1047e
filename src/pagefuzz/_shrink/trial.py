"""Holds the smallest failing scenario so far, and tries candidates against the backend."""

import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import most_rows
from pagefuzz.scenario._geometry import pool_elements
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import InvalidScenario, validate

# More rows than this are too many to try one by one, and make every run slow.
MANY_ROWS = 48
_CACHE_BYTES_ALWAYS_ALLOWED = 2**30
_MOST_GROWTH = 1.25


class OutOfTime(Exception):
    pass


class Untestable(Exception):
    """The candidate could not be run, so it says nothing about the failure."""


class Trial:
    def __init__(
        self,
        scenario: Scenario,
        failure: Failure,
        supports: Supports,
        fails: Callable[[Scenario], Failure | None],
        deadline: float,
    ) -> None:
        self.best, self.failure, self.supports = scenario, failure, supports
        # When set, a candidate that passes gets other data too, in case only its aim was lost.
        self.varies_data = False
        self._start, self._fails, self._deadline = scenario, fails, deadline
        self._been_best = {_key(scenario)}
        self._passed: set[bytes] = set()
        self._untestable: set[bytes] = set()

    def attempt(self, candidate: Scenario) -> bool:
        """Adopts the candidate if it still fails."""
        candidate = repair(candidate, self.supports)
        if _key(candidate) in self._been_best or not is_runnable(candidate, self.supports):
            return False
        if outgrows(candidate, self._start):
            return False
        for variant in self._variants(candidate):
            key = _key(variant)
            if key in self._passed or key in self._untestable or key in self._been_best:
                continue
            if time.monotonic() > self._deadline:
                raise OutOfTime
            try:
                failure = self._fails(variant)
            except Untestable:
                self._untestable.add(key)
                return False
            if failure:
                self.best, self.failure = variant, failure
                self._been_best |= {key, _key(candidate)}
                return True
            self._passed.add(key)
        return False

    def first_of(self, candidates: Iterable[Scenario]) -> bool:
        return any(map(self.attempt, candidates))

    def is_known_to_pass(self, candidate: Scenario) -> bool:
        return _key(repair(candidate, self.supports)) in self._passed

    def _variants(self, candidate: Scenario) -> Iterator[Scenario]:
        yield candidate
        # A large batch has queries enough to aim at everything.
        may_miss = self.failure.check in ("output", "lse") and most_rows(candidate) <= MANY_ROWS
        if self.varies_data and may_miss:
            data = candidate.data
            yield replace(candidate, data=replace(data, queries="comb", values="spiky"))
            for seed in (1, 2):
                yield replace(candidate, data=replace(data, queries="aimed", seed=seed))


def is_runnable(candidate: Scenario, supports: Supports) -> bool:
    try:
        validate(candidate)
    except InvalidScenario:
        return False
    return not refusal(supports, candidate)


def outgrows(candidate: Scenario, start: Scenario) -> bool:
    """A plainer page or head size multiplies a huge pool, and other workers share the GPU."""
    allowed = max(_CACHE_BYTES_ALWAYS_ALLOWED, _MOST_GROWTH * _cache_bytes(start))
    return _cache_bytes(candidate) > allowed


def _cache_bytes(scenario: Scenario) -> int:
    return sum(
        pool_elements(layer, scenario.pools[layer.pool]) * (1 if layer.cache_dtype else 2)
        for layer in scenario.layers
        if layer.kv_heads and layer.shares_cache is None
    )


def _key(scenario: Scenario) -> bytes:
    # The default data is left out only if it is the very same object, so this makes it a copy.
    return msgspec.msgpack.encode(replace(scenario, data=replace(scenario.data)))
