"""Holds the smallest failing scenario so far, and tries candidates against the backend."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from pagefuzz._errors import BadField
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import all_rows
from pagefuzz.scenario._geometry import cache_elements, query_tokens
from pagefuzz.scenario._indexer import STAGES
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

# More steps, rows or layers than this are edited in bulk, and not one by one.
MANY = 16
_MANY_TOKENS = 2048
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
        # What `best` was seen to pass without.
        self.needs: set[str] = set()
        self._start, self._fails, self._deadline = scenario, fails, deadline
        self._plainest = failure
        self._spent = {_key(scenario)}  # has been the best, or could not be run
        self._passed: set[bytes] = set()
        self._thresholds: set[int] = set()

    def attempt(self, candidate: Scenario, without: str | None = None) -> bool:
        """Adopts the candidate if it still fails. If it passes, the best needs `without`."""
        if candidate == self.best:
            return False
        candidate = repair(candidate, self.supports)
        key = _key(candidate)
        if key in self._spent or outgrows(candidate, self._start):
            return False
        if key not in self._passed and not is_runnable(candidate, self.supports):
            return False
        if any(map(self._adopts, self._variants(candidate))):
            self._spent.add(key)
            return True
        if without and key in self._passed:
            self.needs.add(without)
        return False

    def first_of(self, candidates: Iterable[Scenario]) -> bool:
        return any(map(self.attempt, candidates))

    def lower(
        self, edit: Callable[[Scenario, int], Scenario], value: int, least: int = 1, unit: int = 1
    ) -> None:
        """Finds a number from `least` to `value` with which `edit` of the best still fails."""
        start = self.best

        def fails_at(number: int) -> bool:
            return least <= number < value and self.attempt(edit(start, number))

        # In a large case, one run tells whether a threshold that was found before still holds.
        if value in self._thresholds and is_large(start):
            if not fails_at(value - 1):
                return
            value -= 1
        powers = [1 << bit for bit in range(value.bit_length())]
        # Thresholds are nearly always at an edge, and a hit here saves many failing runs.
        edges = {edge + past for edge in (*powers, unit, 2 * unit) for past in (0, 1)}
        value = next(filter(fails_at, sorted(edges | {least, least + 1, least + 2})), value)
        # Subtracting whole tiles or pages keeps a remainder that the failure may need.
        for stride in sorted({*powers, *(unit * power for power in powers)}, reverse=True):
            while fails_at(value - stride):
                value -= stride
        self._thresholds.add(value)

    def _adopts(self, candidate: Scenario) -> bool:
        key = _key(candidate)
        if key in self._passed or key in self._spent:
            return False
        if time.monotonic() > self._deadline:
            raise OutOfTime
        try:
            failure = self._fails(candidate)
        except Untestable:
            self._spent.add(key)
            return False
        if failure and not failure.is_as_large_as(self._plainest):
            failure = None
        (self._spent if failure else self._passed).add(key)
        if failure:
            self.best, self.failure, self.needs = candidate, failure, set()
            self._plainest = max(self._plainest, failure, key=lambda each: each.ratio or 0)
        return bool(failure)

    def _variants(self, candidate: Scenario) -> Iterator[Scenario]:
        yield candidate
        # A large case has queries enough to aim at everything.
        may_miss = self.failure.check in ("output", "lse", *STAGES) and not is_large(candidate)
        if self.varies_data and may_miss and _key(candidate) in self._passed:
            data = candidate.data
            yield replace(candidate, data=replace(data, queries="comb", values="spiky"))
            for seed in (1, 2):
                yield replace(candidate, data=replace(data, queries="aimed", seed=seed))


def is_large(scenario: Scenario) -> bool:
    rows = sum(len(step.rows) for step in scenario.steps)
    return max(rows, len(scenario.layers)) > MANY or query_tokens(all_rows(scenario)) > _MANY_TOKENS


def is_runnable(candidate: Scenario, supports: Supports) -> bool:
    try:
        validate(candidate)
    except BadField:
        return False
    return not refusal(supports, candidate)


def outgrows(candidate: Scenario, start: Scenario) -> bool:
    """A plainer page or head size multiplies a huge pool, and other workers share the GPU."""
    allowed = max(_CACHE_BYTES_ALWAYS_ALLOWED, _MOST_GROWTH * _cache_bytes(start))
    return _cache_bytes(candidate) > allowed


def _cache_bytes(scenario: Scenario) -> int:
    return sum(
        cache_elements(layer, scenario.pools[layer.pool]) * (1 if layer.cache_dtype else 2)
        for layer in scenario.layers
        if layer.kv_heads and layer.shares_cache is None
    )


def _key(scenario: Scenario) -> bytes:
    # The default data is left out only if it is the very same object, so this makes it a copy.
    encoded = msgspec.msgpack.encode(replace(scenario, data=replace(scenario.data)))
    return hashlib.sha256(encoded).digest()
