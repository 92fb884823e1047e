"""Keeps the search off known defects, so that one does not hide the next."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._store.conditions import all_hold
from pagefuzz._store.ledger import Defect
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.identity import facts_at
from pagefuzz._verdict import Failure, Verdict
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import Facts, all_call_facts

Conditions = list[tuple[str, Callable[[Facts], bool]]]


class KnownDefects:
    def __init__(self, defects: list[Defect], tally: dict[str, int]) -> None:
        self._never = _conditions(each for each in defects if each.never_run)
        self._let_pass = [each for each in defects if each.harms_nothing_else]
        self._dropped = _conditions(each for each in defects if not each.harms_nothing_else)
        self._found: Conditions = []
        self._tally = tally

    def avoid(self, finding: Finding, condition: tuple[str, ...]) -> None:
        """For crashes and hangs, which are too slow to meet again and again."""
        self._found.append((Path(finding.path).name, partial(all_hold, condition)))

    def is_off_limits(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._dropped))

    def without_excused(
        self, scenario: Scenario, verdict: Verdict, *, counted: bool = False
    ) -> Verdict:
        excuses = [(failure, self._excuse(scenario, failure)) for failure in verdict.failures]
        if counted:
            for name in sorted({defect.id for _, defect in excuses if defect}):
                self._count(f"{name} (run, and let pass)")
        kept = tuple(failure for failure, defect in excuses if not defect)
        unjudged = sum(failure.check == "lse" for failure, defect in excuses if defect)
        return replace(verdict, failures=kept, lse_calls=verdict.lse_calls - unjudged)

    def _excuse(self, scenario: Scenario, failure: Failure) -> Defect | None:
        for defect in self._let_pass:
            calls = facts_at(scenario, failure) if defect.covers(failure) else ()
            if any(map(defect.is_met_by, calls)):
                return defect
        return None

    def _count(self, name: str) -> None:
        self._tally[name] = self._tally.get(name, 0) + 1

    def must_never_run(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._never))

    def steer(self, scenario: Scenario) -> Scenario | None:
        """Drops the steps that meet a defect's condition. None if no step is left."""
        counted: set[str] = set()
        while scenario.steps and (hits := _hits(scenario, self._dropped + self._found)):
            counted |= {name for _, name in hits}
            dropped = {step for step, _ in hits}
            kept = (step for index, step in enumerate(scenario.steps) if index not in dropped)
            scenario = replace(scenario, steps=tuple(kept))
        for name in sorted(counted):
            self._count(name)
        return scenario if scenario.steps else None


def _conditions(defects: Iterable[Defect]) -> Conditions:
    return [(defect.id, defect.is_met_by) for defect in defects]


def _hits(scenario: Scenario, conditions: Conditions) -> set[tuple[int, str]]:
    return {
        (step, name)
        for step, _, facts in (all_call_facts(scenario) if conditions else ())
        for name, is_met_by in conditions
        if is_met_by(facts)
    }
