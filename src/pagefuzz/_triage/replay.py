"""Runs a fixture again, and says what the result means given the ledger."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from msgspec.structs import replace as with_fields

from pagefuzz._errors import UsageError
from pagefuzz._shrink.trial import is_runnable
from pagefuzz._spelling import closest
from pagefuzz._store.fixture import Fixture, IncidentCase
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._triage.known_defects import KnownDefects, is_as_recorded
from pagefuzz._triage.runner import Runner, run_fixture
from pagefuzz._triage.signature import follows_from
from pagefuzz._triage.variants import variants
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._supports import refusal


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "failed as the ledger expects"
    UNEXPECTEDLY_PASSED = "passed, but the ledger expects a failure"
    SKIPPED = "skipped"
    UNJUDGED = "could not be judged"
    UNSOUND = "with faulty metadata"


_PASSES = (Outcome.PASSED, Outcome.UNEXPECTEDLY_PASSED)
# Searches on the same GPU take most of it for a few seconds at a time.
_SECONDS_FOR_MEMORY = (2, 4, 8, 16)


@dataclass(frozen=True)
class Replayed:
    outcome: Outcome
    detail: str = ""
    failure: Failure | None = None
    # What failed, which for an incident may have other data, pages or storage than its file.
    case: Fixture | None = None
    excused: Mapping[Failure, Defect] = field(default_factory=dict)


def replay(runner: Runner, fixture: Fixture, path: Path, ledger: Ledger) -> Replayed:
    ignored = list(_ignored_knobs(fixture, path, runner.info))
    known, fixture = KnownDefects(runner, ledger), fixture.on(runner.info.supports)
    result = _judged(runner, fixture, path, known)
    if isinstance(fixture, IncidentCase) and result.outcome in _PASSES:
        result = _of_variants(runner, fixture, path, known, result)
    if result.outcome in (Outcome.SKIPPED, Outcome.UNJUDGED):
        return result
    remarks: list[str | None] = [*ignored, result.detail]
    if result.outcome is not Outcome.PASSED:
        listing = (each for each in ledger.defects if each.lists(path))
        remarks += [_mismatch(each, fixture, runner.info) for each in listing]
    return replace(result, detail="; ".join(filter(None, remarks)))


def _of_variants(
    runner: Runner, incident: Fixture, path: Path, known: KnownDefects, first: Replayed
) -> Replayed:
    """One that the backend refuses or the ledger forbids is left out, and is not counted."""
    passed, excused = 1, None
    for what, scenario in variants(incident.scenario, runner.info.supports):
        other = with_fields(incident, scenario=scenario)
        result = _judged(runner, other, path, known, in_fresh_process=False)
        result = _noted(result, f"not as written, but with {what}")
        if result.outcome is Outcome.FAILED:
            return result
        excused = excused or (result if result.outcome is Outcome.KNOWN else None)
        passed += result.outcome is Outcome.PASSED
    if first.outcome is Outcome.UNEXPECTEDLY_PASSED:
        # A search runs an entry's files only as they are written.
        advice = "it fails on other data, so list the fixture that `pagefuzz shrink` saves instead"
        return replace(excused, outcome=first.outcome, detail=advice) if excused else first
    return excused or Replayed(Outcome.PASSED, f"sets of data and pages tried: {passed}")


def _ignored_knobs(fixture: Fixture, path: Path, backend: BackendInfo) -> Iterator[str]:
    """Another backend's knobs are ignored, but in a case that a person wrote may be a typo."""
    declared, given = backend.supports.knobs.keys(), fixture.scenario.knobs.keys()
    for name in sorted(given - declared):
        if fixture.failure is None and (close := closest(name, declared - given)):
            cause = f"{backend.name} has no such knob; did you mean {close}?"
            raise UsageError(f"{path}: knobs.{name}: {cause}")
        yield f"the backend has no knob {name}, so it was ignored"


def _mismatch(defect: Defect, fixture: Fixture, backend: BackendInfo) -> str | None:
    """Why an entry that lists this fixture may not do what its author meant."""
    if not defect.applies_to(backend):
        scope = [", ".join(defect.backends), defect.versions, ", ".join(defect.architectures)]
        scope.append(defect.torch_versions and f"on torch {defect.torch_versions}")
        return (
            f"the ledger lists it under {defect.id}, but only for {' '.join(filter(None, scope))}"
        )
    if not any(map(defect.of(backend).steps_hit, fixture.scenarios)):
        return f"it does not meet the `when` of {defect.id}, so a search will find it again"
    return None


def _noted(result: Replayed, note: str) -> Replayed:
    return replace(result, detail="; ".join(filter(None, (note, result.detail))))


def _judged(
    runner: Runner, fixture: Fixture, path: Path, known: KnownDefects, in_fresh_process: bool = True
) -> Replayed:
    """Also its earlier scenarios, and what a known defect kept from being judged."""
    earlier = dict[int, Verdict]()
    result = _as_written(runner, fixture, path, known, in_fresh_process, earlier.__setitem__)
    result = replace(result, case=fixture)
    # An entry's own fixture is there to show that defect.
    is_listed = any(defect.lists(path) for defect in known.defects.values())
    if is_listed or result.outcome not in (Outcome.PASSED, Outcome.KNOWN):
        return result
    parts = {
        f"in preceded_by[{at}]": with_fields(
            fixture, preceded_by=fixture.preceded_by[:at], scenario=fixture.preceded_by[at]
        )
        for at, verdict in earlier.items()
        if verdict.failures or verdict.refusal
    }
    for what, scenario in _unjudged_parts(fixture.scenario, result.excused, runner.info.supports):
        parts[f"not as written, but {what}"] = with_fields(fixture, scenario=scenario)
    for note, part in parts.items():
        part = with_fields(part, needs=(), shrunk=False, intermittent=None)
        other = _noted(replace(_as_written(runner, part, path, known), case=part), note)
        if other.outcome is Outcome.FAILED:
            return other
        # The last scenario's pass proves nothing if one before it did not run to its end.
        if result.outcome is Outcome.PASSED and other.outcome is not Outcome.PASSED:
            result = other
    return result


def _unjudged_parts(
    scenario: Scenario, excused: Mapping[Failure, Defect], supports: Supports
) -> Iterator[tuple[str, Scenario]]:
    """A run ends at an exception, a crash or a wrong write, and reports only so many calls."""
    if not excused:
        return
    names = ", ".join(sorted({defect.id for defect in excused.values()}))
    met = {step for defect in excused.values() for step in defect.steps_hit(scenario)}
    struck = {failure.layer for failure in excused}
    steps = tuple(step for at, step in enumerate(scenario.steps) if at not in met)
    layers = tuple(layer for layer in scenario.layers if layer.id not in struck)
    parts = {
        f"without the steps that meet {names}": with_fields(scenario, steps=steps),
        f"without the layers that fail with {names}": with_fields(scenario, layers=layers),
    }
    for what, part in parts.items():
        part = repair(part, supports)
        if part != scenario and is_runnable(part, supports):
            yield what, part


def _as_written(
    runner: Runner,
    fixture: Fixture,
    path: Path,
    known: KnownDefects,
    in_fresh_process: bool = True,
    on_earlier: Callable[[int, Verdict], None] = lambda index, verdict: None,
) -> Replayed:
    own = [defect for defect in known.defects.values() if defect.lists(path)]
    is_canary = any(defect.never_run and defect.canary == str(path.resolve()) for defect in own)
    for scenario in fixture.scenarios:
        if refused := refusal(runner.info.supports, scenario):
            return Replayed(Outcome.SKIPPED, f"the backend does not take {refused}")
        if not is_canary and (forbidding := known.forbidding(scenario)):
            return Replayed(Outcome.SKIPPED, f"the ledger says never to run {forbidding}")

    if in_fresh_process:
        runner.refresh()
    is_intermittent = any(defect.intermittent for defect in own)
    verdict = run_fixture(runner, fixture, is_intermittent, on_earlier)
    for pause in () if runner.info.device == "cpu" else _SECONDS_FOR_MEMORY:
        if verdict.out_of_memory:
            time.sleep(pause)
            verdict = run_fixture(runner, fixture, is_intermittent, on_earlier)
    if verdict.out_of_memory:
        return Replayed(Outcome.UNJUDGED, f"it ran out of memory: {verdict.shortage}")
    if verdict.refusal:
        return Replayed(Outcome.SKIPPED, verdict.refusal)
    shown = {f: d for d in own for f in verdict.failures if is_as_recorded(d, fixture, f)}
    # Another known defect may strike the same fixture.
    others = [f for f in verdict.failures if not any(follows_from(each, f) for each in shown)]
    excuses = known.excuses(fixture.scenario, others, runner.info.supports)
    if unexcused := next((each for each in others if each not in excuses), None):
        differs = [f"this is not the failure that {defect.id} records" for defect in own]
        return Replayed(Outcome.FAILED, "; ".join(differs), unexcused)
    for defect in own:
        is_shown = any(is_as_recorded(defect, fixture, each) for each in verdict.failures)
        # On another device, it may look as one of the entry's other fixtures does.
        is_shown |= any(each.name == defect.id for each in excuses.values())
        if not (is_shown or (defect.intermittent and known.signature(defect).symptoms)):
            version = runner.info.version
            remedy = f"end its `versions` before {version}" if version else "delete its entry"
            advice = f"if {defect.id} is fixed, {remedy}"
            return Replayed(Outcome.UNEXPECTEDLY_PASSED, advice)
    defects = shown or {failure: known.defects[each.name] for failure, each in excuses.items()}
    for failure, defect in defects.items():
        return Replayed(Outcome.KNOWN, f"{defect.id}: {defect.summary}", failure, excused=defects)
    return Replayed(Outcome.PASSED)
