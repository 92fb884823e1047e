"""Runs a fixture again, and says what the result means given the ledger."""

import difflib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Protocol

from pagefuzz._errors import UsageError
from pagefuzz._store.fixture import Fixture
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._supports import refusal

# An intermittent failure is missed with a chance of about e^-7.
_RUNS_PER_EXPECTED_FAILURE = 7


class Runner(Protocol):
    info: BackendInfo

    def refresh(self) -> None: ...

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None: ...

    def run(self, scenario: Scenario, explain: bool = False) -> Verdict: ...


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "failed as the ledger expects"
    UNEXPECTEDLY_PASSED = "passed, but the ledger expects a failure"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Replayed:
    outcome: Outcome
    detail: str = ""
    failure: Failure | None = None


def replay(runner: Runner, fixture: Fixture, path: Path, ledger: Ledger, folder: Path) -> Replayed:
    """`folder` holds the ledger, whose entries name fixtures relative to it."""
    ignored = list(_ignored_knobs(fixture, path, runner.info))
    listing = {
        each.id: each
        for each in ledger.defects
        if path.resolve() in ((folder / name).resolve() for name in each.fixtures)
    }
    result = _judged(runner, fixture, ledger.for_backend(runner.info), listing.keys())
    if result.outcome is Outcome.SKIPPED:
        return result
    remarks: list[str | None] = [result.detail, *ignored]
    if result.outcome is not Outcome.PASSED:
        remarks += [_slip(each, fixture, runner.info) for each in listing.values()]
    return replace(result, detail="; ".join(filter(None, remarks)))


def _ignored_knobs(fixture: Fixture, path: Path, backend: BackendInfo) -> Iterator[str]:
    """Another backend's knobs are left aside, but in a case that a person wrote may be a typo."""
    declared, given = backend.supports.knobs.keys(), fixture.scenario.knobs.keys()
    for name in sorted(given - declared):
        close = difflib.get_close_matches(name, declared - given, n=1, cutoff=0.8)
        if close and fixture.failure is None:
            cause = f"{backend.name} has no such knob; did you mean {close[0]}?"
            raise UsageError(f"{path}: knobs.{name}: {cause}")
        yield f"the backend has no knob {name}, so it was left aside"


def _slip(defect: Defect, fixture: Fixture, backend: BackendInfo) -> str | None:
    """Why an entry that lists this fixture may not do what its author meant."""
    if not defect.applies_to(backend):
        scope = (", ".join(defect.backends), defect.versions, ", ".join(defect.architectures))
        return (
            f"the ledger lists it under {defect.id}, but only for {' '.join(filter(None, scope))}"
        )
    if not any(map(defect.of(backend).steps_hit, fixture.scenarios)):
        return f"it does not meet the `when` of {defect.id}, so a search will find it again"
    return None


def _judged(
    runner: Runner, fixture: Fixture, defects: list[Defect], listed_by: Collection[str]
) -> Replayed:
    for scenario in fixture.scenarios:
        if refused := refusal(runner.info.supports, scenario):
            return Replayed(Outcome.SKIPPED, f"the backend does not take {refused}")
        for defect in defects:
            if defect.never_run and defect.steps_hit(scenario):
                return Replayed(Outcome.SKIPPED, f"the ledger says never to run {defect.id}")

    own = [defect for defect in defects if defect.id in listed_by]
    runner.keep_warm_ups_off(lambda case: any(d.never_run and d.steps_hit(case) for d in defects))
    verdict = _run(runner, fixture)
    if not verdict.checked:
        return Replayed(Outcome.SKIPPED, verdict.refusal or "out of memory")
    # Another backend's fixture may meet one of this backend's known defects too.
    met = own + [defect for defect in defects if defect.steps_hit(fixture.scenario)]
    for failure in verdict.failures:
        if not any(defect.covers(failure) for defect in met):
            return Replayed(Outcome.FAILED, failure=failure)
    # Another defect's failure must not hide that the fixture's own is gone.
    for defect in own:
        if not defect.intermittent and not any(map(defect.covers, verdict.failures)):
            advice = f"if {defect.id} is fixed, end its `versions` before {runner.info.version}"
            return Replayed(Outcome.UNEXPECTEDLY_PASSED, advice)
    for defect in met:
        if known := next(filter(defect.covers, verdict.failures), None):
            return Replayed(Outcome.KNOWN, f"{defect.id}: {defect.summary}", known)
    return Replayed(Outcome.PASSED)


def _run(runner: Runner, fixture: Fixture) -> Verdict:
    runner.refresh()
    for earlier in fixture.preceded_by:
        runner.run(earlier)
    seen = fixture.intermittent
    runs = _RUNS_PER_EXPECTED_FAILURE * seen.runs // max(1, seen.failed) if seen else 1
    for _ in range(max(1, min(runs, 1000))):
        verdict = runner.run(fixture.scenario, explain=True)
        if verdict.failures or not verdict.checked:
            break
    return verdict
