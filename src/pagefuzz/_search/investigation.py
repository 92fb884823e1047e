"""From one failed scenario to a fixture that fails again in a fresh process."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec.structs import replace as with_fields

from pagefuzz._search.identity import is_like
from pagefuzz._shrink.shrink import Shrunk, shrink
from pagefuzz._shrink.structure import drop_chunks
from pagefuzz._shrink.trial import OutOfTime, Trial, Untestable
from pagefuzz._store.fixture import FORMAT, Fixture, Recurrence
from pagefuzz._verdict import FATAL_CHECKS, Failure
from pagefuzz._worker.messages import BackendInfo
from pagefuzz._worker.worker import MANY_SPARES, Worker, decoded
from pagefuzz.scenario import Scenario, Supports

SHRINK_SECONDS = {"crash": 150.0, "hang": 150.0}
DEFAULT_SHRINK_SECONDS = 60.0
_CONFIRMATIONS = 3
_RECURRENCE_RUNS = 30


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    failure: Failure
    preceded_by: tuple[Scenario, ...] = ()
    intermittent: Recurrence | None = None
    shrunk: Shrunk = Shrunk(complete=False, needs=())  # noqa: RUF009

    def as_fixture(self, backend: BackendInfo) -> Fixture:
        return Fixture(
            format=FORMAT,
            backend=backend.name,
            version=backend.version,
            device=backend.device_name,
            torch=backend.torch_version,
            failure=self.failure,
            needs=self.shrunk.needs,
            shrunk=self.shrunk.complete,
            intermittent=self.intermittent,
            preceded_by=self.preceded_by,
            scenario=self.scenario,
        )


class Investigation:
    def __init__(
        self,
        worker: Worker,
        supports: Supports,
        is_off_limits: Callable[[Scenario], bool],
        is_known: Callable[[Scenario, Failure], bool],
        slowest_pass: float,
    ) -> None:
        self.worker, self.supports = worker, supports
        self.is_off_limits, self.is_known = is_off_limits, is_known
        # Each hang costs its whole clock, so only the result is run on the real one.
        self.short_clock = min(worker.timeout, max(0.5, 4 * slowest_pass))

    def run(self, seen: Case, on_confirmed: Callable[[Case], None]) -> Case:
        """Call it straight after the failure, while the worker still knows what ran before."""
        self.wanted, earlier = seen.failure, self.worker.history()[:-1]
        self.seconds = SHRINK_SECONDS.get(seen.failure.check, DEFAULT_SHRINK_SECONDS)
        self.worker.keep_spares(MANY_SPARES if seen.failure.check in FATAL_CHECKS else 2)
        try:
            case = self._confirmed(seen) or self._with_history(seen, earlier)
            if case is None:
                return replace(seen, intermittent=Recurrence(failed=1, runs=1 + self._most_runs()))
            on_confirmed(case)
            # A result that does not fail alone was helped by what earlier candidates left behind.
            for isolated in (True,) if case.preceded_by else (False, True):
                if smaller := self._confirmed(self._shrunk(case, isolated)):
                    return self._diagnosed(smaller)
            return case
        finally:
            self.worker.refresh()
            self.worker.keep_spares(0)

    def _diagnosed(self, case: Case) -> Case:
        """So small a case may fit several explanations, which other data can tell apart."""
        if case.failure.check not in ("output", "lse") or case.intermittent or case.preceded_by:
            return case
        if case.failure.diagnosis and case.scenario.data.values == "dense":
            return case
        styles = [*(("aimed", seed) for seed in range(1, 7)), ("plain", 0)]
        for queries, seed in styles:
            data = with_fields(case.scenario.data, queries=queries, values="dense", seed=seed)
            other = with_fields(case.scenario, data=data)
            with suppress(Untestable):
                if (failure := self._failure(other, explain=True)) and failure.diagnosis:
                    return replace(case, scenario=other, failure=failure)
        return case

    def _most_runs(self) -> int:
        return {"hang": 1, "crash": 5}.get(self.wanted.check, _RECURRENCE_RUNS)

    def _failure(
        self, scenario: Scenario, *, explain: bool = False, timeout: float | None = None
    ) -> Failure | None:
        verdict = self.worker.run(scenario, explain, timeout)
        if not verdict.checked:
            raise Untestable
        alike = (failure for failure in verdict.failures if is_like(self.wanted, failure))
        found = next((each for each in alike if not self.is_known(scenario, each)), None)
        if verdict.failures and not found and not explain:
            raise Untestable
        return found

    def _start_after(self, earlier: Sequence[Scenario]) -> None:
        self.worker.refresh()
        for scenario in earlier:
            self.worker.run(scenario)

    def _confirmed(self, case: Case) -> Case | None:
        """Runs it in a fresh process against the CPU oracle; often, unless it always fails."""
        self._start_after(case.preceded_by)
        steady = 1 if self.wanted.check in FATAL_CHECKS or case.preceded_by else _CONFIRMATIONS
        failures, runs = list[Failure](), 0
        while runs < (steady if len(failures) == runs else self._most_runs()):
            runs += 1
            try:
                failures += filter(None, [self._failure(case.scenario, explain=not failures)])
            except Untestable:
                continue
        if not failures:
            return None
        recurrence = Recurrence(failed=len(failures), runs=runs) if len(failures) < runs else None
        return replace(case, failure=failures[0], intermittent=recurrence)

    def _with_history(self, seen: Case, earlier: list[bytes]) -> Case | None:
        deadline, kept = time.monotonic() + self.seconds, list[Scenario]()

        def fails_after(scenarios: list[Scenario]) -> bool:
            if time.monotonic() > deadline:
                raise OutOfTime
            self._start_after(scenarios)
            failures = self.worker.run(seen.scenario).failures
            if found := any(is_like(self.wanted, failure) for failure in failures):
                kept[:] = scenarios
            return found

        try:
            lengths = (4**power for power in range((len(earlier) * 4).bit_length() // 2 + 1))
            suffixes = (earlier[-length:] for length in lengths if length < 4 * len(earlier))
            if any(fails_after(list(map(decoded, suffix))) for suffix in suffixes):
                drop_chunks(lambda: list(kept), fails_after)
        except OutOfTime:
            pass
        return self._confirmed(replace(seen, preceded_by=tuple(kept))) if kept else None

    def _shrunk(self, case: Case, isolated: bool) -> Case:
        deadline = time.monotonic() + self.seconds
        rate = case.intermittent.failed / case.intermittent.runs if case.intermittent else None
        tries = min(self._most_runs(), round(3 / rate)) if rate else 1
        timeout = self.short_clock if self.wanted.check == "hang" else None

        def fails(earlier: Sequence[Scenario], scenario: Scenario) -> Failure | None:
            if any(map(self.is_off_limits, (*earlier, scenario))):
                raise Untestable
            if isolated:
                self._start_after(earlier)
            runs = (self._failure(scenario, timeout=timeout) for _ in range(tries))
            return next(filter(None, runs), None)

        history = list(case.preceded_by)
        trial = Trial(
            case.scenario, case.failure, self.supports, lambda s: fails(history, s), deadline
        )
        shrunk = shrink(trial)
        # Its failure is elsewhere, so it names no place in the scenario that is being shrunk.
        unplaced = Failure(check="error", message="")
        for index, scenario in enumerate(history):

            def prepares(candidate: Scenario, index: int = index) -> Failure | None:
                earlier = [*history[:index], candidate, *history[index + 1 :]]
                return fails(earlier, trial.best) and unplaced

            of_history = Trial(scenario, unplaced, self.supports, prepares, deadline)
            shrink(of_history)
            history[index] = of_history.best
        return replace(case, scenario=trial.best, preceded_by=tuple(history), shrunk=shrunk)
