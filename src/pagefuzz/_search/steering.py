"""Keeps the search off known defects, so that one does not hide the next."""

from pathlib import Path

from msgspec.structs import replace

from pagefuzz._search.results import Finding, count
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.ledger import Defect
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import all_call_facts


class Steering:
    def __init__(self, defects: list[Defect], tally: dict[str, int]) -> None:
        self._known = {defect.id: defect.when for defect in defects}
        self._never = {defect.id: defect.when for defect in defects if defect.never_run}
        self._found: dict[str, tuple[str, ...]] = {}
        self._tally = tally

    def avoid(self, finding: Finding) -> None:
        """For crashes and hangs, which are too slow to meet again and again."""
        self._found[Path(finding.path).name] = finding.condition

    def is_known_to_fail(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._known))

    def must_never_run(self, scenario: Scenario) -> bool:
        return bool(_hits(scenario, self._never))

    def steer(self, scenario: Scenario) -> Scenario | None:
        """Drops the steps that meet a defect's condition. None if no step is left."""
        counted: set[str] = set()
        while scenario.steps and (hits := _hits(scenario, self._known | self._found)):
            counted |= {name for _, name in hits}
            dropped = {step for step, _ in hits}
            kept = (step for index, step in enumerate(scenario.steps) if index not in dropped)
            scenario = replace(scenario, steps=tuple(kept))
        for name in sorted(counted):
            count(self._tally, name)
        return scenario if scenario.steps else None


def _hits(scenario: Scenario, conditions: dict[str, tuple[str, ...]]) -> set[tuple[int, str]]:
    return {
        (step, name)
        for step, _, facts in (all_call_facts(scenario) if conditions else ())
        for name, condition in conditions.items()
        if all_hold(condition, facts)
    }
