"""From one failed scenario to a fixture that fails again in a fresh process."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from pagefuzz._shrink.chunks import drop_chunks
from pagefuzz._shrink.history import TWINS, Twin, likely_histories
from pagefuzz._shrink.shrink import shrink
from pagefuzz._shrink.trial import OutOfTime, Trial, Untestable, is_runnable
from pagefuzz._store.fixture import Recurrence
from pagefuzz._triage.case import Case
from pagefuzz._triage.cross_check import CrossCheck
from pagefuzz._triage.duplicates import is_variant
from pagefuzz._triage.recognition import has_many_keys, recognise
from pagefuzz._triage.signature import Signature, is_like, symptom
from pagefuzz._triage.surroundings import surroundings_of
from pagefuzz._verdict import FATAL_CHECKS, Explain, Failure
from pagefuzz._worker.worker import MANY_SPARES, Worker, decoded
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._repair import repair

SHRINK_SECONDS = {"crash": 150.0, "hang": 150.0}
DEFAULT_SHRINK_SECONDS = 60.0
_CONFIRMATIONS = 3
# A longer history takes seconds to run, so it is confirmed only once before it is shrunk.
_MANY_STEPS = 256
_RECURRENCE_RUNS = 30


class Investigation:
    def __init__(
        self,
        worker: Worker,
        supports: Supports,
        is_off_limits: Callable[[Scenario], bool],
        suspects: Callable[[Scenario, Failure], Sequence[Signature]],
        slowest_pass: float,
    ) -> None:
        self.worker, self.supports = worker, supports
        self.is_off_limits, self.suspects = is_off_limits, suspects
        # Each hang costs its whole clock, so only the result is run on the real one.
        self.short_clock = min(worker.timeout, max(0.5, 4 * slowest_pass))

    def run(self, seen: Case, on_confirmed: Callable[[Case], None]) -> Case:
        """Call it straight after the failure, while the worker still knows what ran before."""
        self.wanted, earlier = seen.failure, self.worker.history()[:-1]
        self.lookalikes = self.suspects(seen.scenario, seen.failure)
        self.was_small = not has_many_keys(seen.scenario)
        place = seen.scenario, seen.failure
        self.kept = surroundings_of(self.worker, self.is_off_limits, self.lookalikes, *place)
        self.seconds = SHRINK_SECONDS.get(seen.failure.check, DEFAULT_SHRINK_SECONDS)
        self.worker.keep_spares(MANY_SPARES if seen.failure.check in FATAL_CHECKS else 2)
        try:
            # A large case takes seconds to diagnose, and is about to be replaced.
            is_long = len(seen.scenario.steps) > _MANY_STEPS
            case = self._confirmed(seen, "without diagnosis", once=is_long)
            case = case or self._with_history(seen, earlier)
            if case is None:
                return self._seen_once(seen)
            on_confirmed(case)
            # A result that does not fail alone was helped by what earlier candidates left behind.
            for isolated in (True,) if case.preceded_by else (False, True):
                shrunk = self._shrunk(case, isolated)
                if smaller := self._confirmed(shrunk) or self._after_a_twin(shrunk):
                    if smaller.intermittent and not case.intermittent:
                        # Candidates ran once each, so some passed by chance.
                        smaller = self._confirmed(self._shrunk(smaller, isolated)) or smaller
                    return self._diagnosed(smaller)
            if is_long and not case.intermittent:
                # It stays as it is, so whether it always fails matters after all.
                return self._confirmed(case, "without diagnosis") or self._seen_once(case)
            return case
        finally:
            self.worker.refresh()
            self.worker.keep_spares(0)

    def known_defect(self, shrunk: Case) -> Signature | None:
        """A failure that was not recognised as it was seen may be once it is small."""
        scenario, failure = shrunk.scenario, shrunk.failure
        suspects = [each for each in self.suspects(scenario, failure) if each in self.lookalikes]
        if match := next((each for each in suspects if each.explains(scenario, failure)), None):
            return match
        fixture = shrunk.as_fixture(self.worker.info)
        for suspect in suspects:
            if any(is_variant(each, fixture, self.supports) for each in suspect.fixtures):
                return suspect
        if shrunk.preceded_by or shrunk.intermittent:
            return None
        return self._recognised(suspects, scenario, failure)

    def _recognised(
        self, suspects: Sequence[Signature], scenario: Scenario, failure: Failure
    ) -> Signature | None:
        case = suspects, scenario, failure, self.suspects
        return recognise(self.worker, self.supports, self.is_off_limits, *case).defect

    def _diagnosed(self, case: Case) -> Case:
        def run(earlier: Sequence[Scenario], scenario: Scenario) -> Failure | None:
            if earlier:
                self._start_after(earlier)
            return self._failure(scenario, explain=True)

        check = CrossCheck(
            self.supports, self._may_run, run, self.seconds / 4, bool(self.lookalikes)
        )
        return check.diagnosed(case)

    def _may_run(self, scenario: Scenario) -> bool:
        return is_runnable(scenario, self.supports) and not self.is_off_limits(scenario)

    def _most_runs(self) -> int:
        return {"hang": 1, "crash": 5}.get(self.wanted.check, _RECURRENCE_RUNS)

    def _failure(self, scenario: Scenario, explain: Explain = False) -> Failure | None:
        verdict = self.worker.run(scenario, explain)
        if not verdict.checked:
            raise Untestable

        def is_known(failure: Failure) -> tuple[bool, ...]:
            suspects = self.suspects(scenario, failure)
            is_explained = any(each.explains(scenario, failure) for each in suspects)
            return is_explained, bool(suspects), not self.kept.are_in(scenario, failure)

        # A known defect may strike another call of the same scenario.
        alike = (each for each in verdict.failures if is_like(self.wanted, each))
        return min(alike, key=is_known, default=None)

    def _candidate_failure(self, scenario: Scenario, timeout: float | None) -> Failure | None:
        """A candidate that fails in another way says nothing about this failure."""
        verdict = self.worker.run(scenario, False, timeout)
        alike = (failure for failure in verdict.failures if is_like(self.wanted, failure))
        found = next(
            (each for each in alike if not self._may_be_known_defect(scenario, each)), None
        )
        # An overrun of the backend's own tensor leaves all else judged.
        passed = verdict.checked and all(each.overrun for each in verdict.failures)
        if not (found or passed):
            raise Untestable
        return found

    def _may_be_known_defect(self, scenario: Scenario, failure: Failure) -> bool:
        """Whether a candidate may show a known defect, in place of the one being shrunk."""
        suspects = self.suspects(scenario, failure)
        if not suspects or any(each not in self.lookalikes for each in suspects):
            return bool(suspects)
        if not self.kept.are_in(scenario, failure):
            return True
        # It was seen inside these defects' conditions, so only a diagnosis tells it from them.
        diagnosed = (
            e for e in self.worker.run(scenario, True).failures if self.kept.are_in(scenario, e)
        )
        seen = next((each for each in diagnosed if is_like(failure, each)), failure)
        has_changed = self.wanted.diagnosis and symptom(seen) != symptom(self.wanted)
        if has_changed or any(each.explains(scenario, seen) for each in suspects):
            return True
        # A known defect has no diagnosis on some data, and would then pass for a new one with none.
        is_open = self.was_small and not seen.diagnosis
        return is_open and bool(self._recognised(suspects, scenario, seen))

    def _start_after(self, earlier: Sequence[Scenario]) -> None:
        self.worker.refresh()
        for scenario in earlier:
            self.worker.run(scenario)

    def _seen_once(self, case: Case) -> Case:
        return replace(case, intermittent=Recurrence(failed=1, runs=1 + self._most_runs()))

    def _confirmed(self, case: Case, explain: Explain = True, once: bool = False) -> Case | None:
        """Runs it in a fresh process against the CPU oracle; often, unless it always fails."""
        self._start_after(case.preceded_by)
        once = once or self.wanted.check in FATAL_CHECKS or bool(case.preceded_by)
        steady = 1 if once else _CONFIRMATIONS
        failures, runs = list[Failure](), 0
        while runs < (steady if len(failures) == runs else self._most_runs()):
            runs += 1
            try:
                failure = self._failure(case.scenario, False if failures else explain)
                failures += filter(None, [failure])
            except Untestable:
                continue
        if not failures:
            return None
        recurrence = Recurrence(failed=len(failures), runs=runs) if len(failures) < runs else None
        return replace(case, failure=failures[0], intermittent=recurrence)

    def _fails_after(self, earlier: Sequence[Scenario], scenario: Scenario) -> bool:
        self._start_after(earlier)
        verdict = self.worker.run(scenario)
        return any(is_like(self.wanted, each) for each in verdict.failures)

    def _twin_history(self, twin: Twin, scenario: Scenario) -> list[Scenario]:
        other = repair(twin(scenario), self.supports)
        if other == scenario or not self._may_run(other):
            raise Untestable
        return [other]

    def _twin_that_prepares(self, scenario: Scenario) -> Twin | None:
        for twin in TWINS:
            with suppress(Untestable):
                if self._fails_after(self._twin_history(twin, scenario), scenario):
                    return twin
        return None

    def _after_a_twin(self, case: Case) -> Case | None:
        """Far cheaper than to start again with a fresh process for every candidate."""
        if twin := self._twin_that_prepares(case.scenario):
            case = replace(case, preceded_by=tuple(self._twin_history(twin, case.scenario)))
            return self._confirmed(self._shrunk(case, isolated=True))
        return None

    def _with_history(self, seen: Case, earlier: list[bytes]) -> Case | None:
        if not earlier:
            return None
        deadline, kept = time.monotonic() + self.seconds, list[Scenario]()

        def prepares(scenarios: list[Scenario]) -> bool:
            if time.monotonic() > deadline:
                raise OutOfTime
            if found := self._fails_after(scenarios, seen.scenario):
                kept[:] = scenarios
            return found

        if twin := self._twin_that_prepares(seen.scenario):
            kept = self._twin_history(twin, seen.scenario)
        else:
            with suppress(OutOfTime):
                if any(map(prepares, likely_histories(seen.scenario, [*map(decoded, earlier)]))):
                    drop_chunks(lambda: list(kept), prepares)
        return self._confirmed(replace(seen, preceded_by=tuple(kept))) if kept else None

    def _shrunk(self, case: Case, isolated: bool) -> Case:
        deadline = time.monotonic() + self.seconds
        rate = case.intermittent.failed / case.intermittent.runs if case.intermittent else None
        tries = min(self._most_runs(), round(3 / rate)) if rate else 1
        timeout = self.short_clock if self.wanted.check == "hang" else None
        history = list(case.preceded_by)
        twin = self._twin_that_prepares(case.scenario) if history else None

        def fails(earlier: Sequence[Scenario], scenario: Scenario) -> Failure | None:
            if any(map(self.is_off_limits, (*earlier, scenario))):
                raise Untestable
            if isolated:
                self._start_after(earlier)
            runs = (self._candidate_failure(scenario, timeout) for _ in range(tries))
            return next(filter(None, runs), None)

        def history_of(scenario: Scenario) -> list[Scenario]:
            return self._twin_history(twin, scenario) if twin else history

        trial = Trial(
            case.scenario, case.failure, self.supports, lambda s: fails(history_of(s), s), deadline
        )
        shrunk = shrink(trial)
        history = history_of(trial.best)
        # Its failure is elsewhere, so it names no place in the scenario that is being shrunk.
        unplaced = Failure(check="error", message="")
        # A twin is as small already, and its one difference is the clue.
        for index, scenario in enumerate(() if twin else history):

            def prepares(candidate: Scenario, index: int = index) -> Failure | None:
                earlier = [*history[:index], candidate, *history[index + 1 :]]
                return fails(earlier, trial.best) and unplaced

            of_history = Trial(scenario, unplaced, self.supports, prepares, deadline)
            shrunk = shrunk._replace(complete=shrink(of_history).complete and shrunk.complete)
            history[index] = of_history.best
        return Case(trial.best, trial.failure, tuple(history), case.intermittent, shrunk)
