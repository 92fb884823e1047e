"""Keeps the search off known defects, so that one does not hide the next."""

from pathlib import Path

from msgspec.structs import replace

from pagefuzz._search.identity import facts_at
from pagefuzz._search.results import Finding, count
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.ledger import Defect
from pagefuzz._verdict import Failure, Verdict
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import all_call_facts

Conditions = list[tuple[str, tuple[str, ...]]]


class Steering:
    def __init__(self, defects: list[Defect], tally: dict[str, int]) -> None:
        self._known = [(defect.id, defect.when) for defect in defects]
        self._never = [(defect.id, defect.when) for defect in defects if defect.never_run]
        # A wrong LSE harms nothing else, so those calls still run and their outputs are judged.
        self._lse_only = [
            (defect.id, defect.when)
            for defect in defects
            if defect.checks == ("lse",) and not defect.never_run
        ]
        self._dropped = [each for each in self._known if each not in self._lse_only]
        self._found: Conditions = []
        self._tally = tally

    def avoid(self, finding: Finding, condition: tuple[str, ...]) -> None:
        """For crashes and hangs, which are too slow to meet again and again."""
        self._found.append((Path(finding.path).name, condition))

    def is_known_to_fail(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._known))

    def is_off_limits(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._dropped))

    def excuse(self, scenario: Scenario, failure: Failure) -> str | None:
        """The id of the known defect that this wrong LSE is."""
        if failure.check != "lse":
            return None
        (facts,) = facts_at(scenario, failure)
        return next((name for name, when in self._lse_only if all_hold(when, facts)), None)

    def without_excused(self, scenario: Scenario, verdict: Verdict) -> Verdict:
        excuses = [self.excuse(scenario, failure) for failure in verdict.failures]
        for name in sorted(set(filter(None, excuses))):
            count(self._tally, f"{name} (LSE only)")
        kept = [each for each, name in zip(verdict.failures, excuses, strict=True) if not name]
        lse_calls = verdict.lse_calls - (len(excuses) - len(kept))
        return replace(verdict, failures=tuple(kept), lse_calls=lse_calls)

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
            count(self._tally, name)
        return scenario if scenario.steps else None


def _hits(scenario: Scenario, conditions: Conditions) -> set[tuple[int, str]]:
    return {
        (step, name)
        for step, _, facts in (all_call_facts(scenario) if conditions else ())
        for name, condition in conditions
        if all_hold(condition, facts)
    }
