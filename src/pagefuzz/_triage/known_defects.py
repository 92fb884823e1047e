"""The ledger's entries for one backend, each trusted only while its own fixtures still fail."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._store.conditions import all_hold
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.recognition import Recognition, recognise
from pagefuzz._triage.runner import Runner, run_fixture
from pagefuzz._triage.signature import (
    DIAGNOSED_CHECKS,
    Signature,
    error_words,
    follows_from,
    meets,
    symptom,
)
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._facts import Facts, all_call_facts
from pagefuzz.scenario._supports import refusal

Conditions = dict[str, Callable[[Facts], bool]]


class KnownDefects:
    """An entry's fixtures are run when it first matters, since each may cost a compile."""

    def __init__(self, runner: Runner, ledger: Ledger) -> None:
        self._runner = runner
        self.defects = {defect.id: defect for defect in ledger.for_backend(runner.info)}
        # Scenarios that lost steps, and failures that were recognised, by defect.
        self.avoided, self.excused = Counter[str](), Counter[str]()
        self.notes: list[str] = []
        self._signatures: dict[str, Signature] = {}
        self._unsafe: Conditions = {
            name: defect.is_met_by
            for name, defect in self.defects.items()
            if defect.is_unsafe_on(runner.info.device)
        }
        self._found: Conditions = {}
        self._last: tuple[Scenario, Failure, Recognition] | None = None
        runner.keep_warm_ups_off(self.must_never_run)

    def avoid(self, finding: Finding, condition: tuple[str, ...]) -> None:
        """For crashes and hangs, which are too slow to meet again and again."""
        self._found[Path(finding.path).name] = partial(all_hold, condition)

    def forget(self, names: set[str], scenario: Scenario) -> list[str]:
        """Drops these entries and those that would keep the scenario from running. Names them."""
        dropped = sorted(names.union(self.unsafe_in(scenario)))
        for name in dropped:
            del self.defects[name]
            self._unsafe.pop(name, None)
        return dropped

    def unsafe_in(self, scenario: Scenario) -> list[str]:
        """The entries that keep some of its steps from running."""
        return sorted({name for _, name in _hits(scenario, self._unsafe)})

    def is_off_limits(self, scenario: Scenario) -> bool:
        return bool(self.unsafe_in(scenario))

    def must_never_run(self, scenario: Scenario) -> bool:
        return any(self.defects[name].never_run for name in self.unsafe_in(scenario))

    def without_unsafe_steps(self, scenario: Scenario) -> Scenario | None:
        """None if no step is left."""
        counted: set[str] = set()
        while scenario.steps and (hits := _hits(scenario, self._unsafe | self._found)):
            counted |= {name for _, name in hits}
            dropped = {step for step, _ in hits}
            kept = (step for index, step in enumerate(scenario.steps) if index not in dropped)
            scenario = replace(scenario, steps=tuple(kept))
        self.avoided.update(sorted(counted))
        return scenario if scenario.steps else None

    def forbidding(self, scenario: Scenario) -> str | None:
        """The entry that says never to run it."""
        met = {name for name in self.unsafe_in(scenario) if self.defects[name].never_run}
        for name in met:
            self.signature(self.defects[name])
        return min(met & self._unsafe.keys(), default=None)

    def confirm(self) -> None:
        """Checks the entries that have kept steps from running."""
        for name in [name for name in self._unsafe if name in self.avoided]:
            self.signature(self.defects[name])

    def excuses(
        self, scenario: Scenario, failures: Sequence[Failure], supports: Supports
    ) -> dict[Failure, Signature]:
        """The failures that are recognised as an entry's defect, up to the first that is not."""
        found: dict[Failure, Signature] = {}
        in_place = self._recognised_in_place(scenario, failures)
        for failure in failures:
            defect = next((each for f, each in found.items() if follows_from(f, failure)), None)
            defect = defect or in_place.get(failure)
            defect = defect or self.recognised(scenario, failure, supports).defect
            if not defect:
                break
            found[failure] = defect
        return found

    def _recognised_in_place(
        self, scenario: Scenario, failures: Sequence[Failure]
    ) -> dict[Failure, Signature]:
        """A defect often strikes every call, and one run diagnoses them all."""
        undiagnosed = (each for each in failures if each.check in DIAGNOSED_CHECKS)
        suspected = list(takewhile(partial(self.suspects, scenario), undiagnosed))
        if len({(each.step, each.layer) for each in suspected}) < 2:
            return {}
        call_of = attrgetter("check", "step", "layer", "row", "head")
        seen = {call_of(each): each for each in self._runner.run(scenario, True).failures}
        return {
            failure: suspect
            for failure in suspected
            for suspect in reversed(self.suspects(scenario, failure))
            if call_of(failure) in seen and suspect.explains(scenario, seen[call_of(failure)])
        }

    def recognised(self, scenario: Scenario, failure: Failure, supports: Supports) -> Recognition:
        """The last answer is kept, since a failure that is not excused is shrunk from there."""
        if self._last is None or self._last[:2] != (scenario, failure):
            case = self.suspects(scenario, failure), scenario, failure, self.suspects
            seen = recognise(self._runner, supports, self.is_off_limits, *case)
            self._last = None if seen.defect else (scenario, failure, seen)
            return seen
        return self._last[2]

    def suspects(self, scenario: Scenario, failure: Failure) -> list[Signature]:
        met = (d for d in self.defects.values() if meets(d.covers, d.is_met_by, scenario, failure))
        signatures = map(self.signature, met)
        return [s for s in signatures if s.symptoms and s.may_explain(scenario, failure)]

    def signature(self, defect: Defect) -> Signature:
        """It has no symptom, and so explains nothing, if none of the entry's fixtures shows it."""
        if defect.id not in self._signatures:
            fixtures = [load_fixture(Path(each)) for each in defect.evidence]
            symptoms = {symptom(each) for each in self._shown(defect, fixtures)}
            recurs = not (defect.intermittent or any(each.preceded_by for each in fixtures))
            self._signatures[defect.id] = Signature(
                defect.id, defect.covers, defect.is_met_by, symptoms, fixtures, recurs
            )
            # A canary that cannot run here says nothing of a kernel that may never end.
            is_tried = not defect.never_run or any(map(self._takes, fixtures))
            if not symptoms and is_tried:
                self._unsafe.pop(defect.id, None)
                self.notes.append(
                    f"the ledger's {defect.id} excuses nothing, since no fixture of it fails here "
                    "as it did; if the defect is fixed, end its `versions`"
                )
        return self._signatures[defect.id]

    def _takes(self, fixture: Fixture) -> bool:
        return not any(refusal(self._runner.info.supports, each) for each in fixture.scenarios)

    def _shown(self, defect: Defect, fixtures: list[Fixture]) -> Iterator[Failure]:
        for fixture in filter(self._takes, fixtures):
            if not defect.never_run and any(map(self.must_never_run, fixture.scenarios)):
                continue
            verdict = run_fixture(self._runner, fixture, defect.intermittent)
            if verdict.out_of_memory and fixture.failure:
                # That says nothing about the defect, so the record stands.
                yield fixture.failure
            yield from (each for each in verdict.failures if is_as_recorded(defect, fixture, each))


def is_as_recorded(defect: Defect, fixture: Fixture, failure: Failure) -> bool:
    """Whether an entry's fixture still shows that defect, and not one that has taken its place."""
    recorded = fixture.failure
    if not defect.covers(failure):
        return False
    if recorded is None or defect.intermittent or fixture.intermittent:
        return True
    if recorded.check == failure.check == "error":
        # Not the place, which moves whenever the file is edited.
        return error_words(recorded) == error_words(failure)
    if not (recorded.diagnosis and failure.check in DIAGNOSED_CHECKS):
        return True
    # A record that lacks the query's position cannot tell on which side of it a key was.
    seen = failure if recorded.position is not None else replace(failure, position=None)
    return symptom(seen) == symptom(recorded) or failure.check not in (recorded.check, "lse")


def _hits(scenario: Scenario, conditions: Conditions) -> set[tuple[int, str]]:
    return {
        (step, name)
        for step, _, facts in (all_call_facts(scenario) if conditions else ())
        for name, is_met_by in conditions.items()
        if is_met_by(facts)
    }
