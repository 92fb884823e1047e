"""Decides what a failure is: one of the ledger's defects, a duplicate or a new finding."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from pagefuzz._errors import UsageError
from pagefuzz._triage.case import Case
from pagefuzz._triage.duplicates import RACE, condition_of, signature_of
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.investigation import Investigation
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.recognition import Recognition, recognise
from pagefuzz._triage.signature import UNDIAGNOSED, Signature, symptom
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._simple import one_step

# Which duplicates of a finding are shrunk too, in case one of them is another defect.
_RECHECKED_DUPLICATES = (4, 32)


class Triage:
    """Its methods run scenarios, so the worker must be idle."""

    def __init__(
        self,
        worker: Worker,
        known: KnownDefects,
        store: FindingStore,
        on_progress: Callable[[str], None],
        clock_stopped: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.worker, self.known, self.store = worker, known, store
        self.on_progress, self.clock_stopped = on_progress, clock_stopped
        self._slowest_pass = 0.0
        self._signatures: dict[str, Signature] = {}

    def without_known(self, scenario: Scenario, verdict: Verdict, supports: Supports) -> Verdict:
        """Call it on every verdict. A call whose failure is excused does not count as judged."""
        with self.clock_stopped():
            self.known.confirm()
            for failure in verdict.failures:
                self.known.suspects(scenario, failure)
        excuses = self.known.excuses(scenario, verdict.failures, supports)
        self.known.excused.update(each.name for each in excuses.values())
        verdict = verdict.without(excuses)
        if not verdict.failures:
            self._slowest_pass = max(self._slowest_pass, verdict.backend_seconds)
        return verdict

    def follow_up(
        self,
        scenario: Scenario,
        failures: Sequence[Failure],
        supports: Supports,
        found_after: tuple[float, int],
    ) -> Finding | None:
        """The new finding, if there is one. `found_after` is (seconds, scenarios)."""
        # The first is the one that the ledger did not excuse, and later ones may follow from it.
        failure = failures[0]
        if self._lookalikes(scenario, failure):
            unsuspected = (
                each
                for each in failures
                if not (self._lookalikes(scenario, each) or self.known.suspects(scenario, each))
            )
            failure = next(unsuspected, failure)
        known, seen = self._duplicated(scenario, failure, supports)
        if known:
            known.duplicates += 1
            restart_is_slow = failure.check == "crash" and self.worker.info.device != "cpu"
            if restart_is_slow and known.duplicates == 2:
                self.known.avoid(known, known.condition)
            is_cheap = known.shrink_seconds < 5 and _is_steady(known)
            if not (is_cheap and known.duplicates in _RECHECKED_DUPLICATES):
                return None
            known.duplicates -= 1
        with self.clock_stopped():
            case = Case(seen.scenario, seen.failure)
            finding = self._investigate(case, supports, found_after, may_be=known)
            if finding and (last := finding.fixture.failure):
                entries = self.known.suspects(finding.fixture.scenario, last)
                finding.advice = _unlike(entries, last) if entries else None
        return finding

    def shrink(self, given: Case) -> None:
        """For a case that the user gave, which may be of a defect that the ledger knows."""
        scenario, supports = given.scenario, self.worker.info.supports
        names = self.known.forget(set(), scenario)
        while shown := self.known.excuses(scenario, [given.failure], supports):
            names += self.known.forget({each.name for each in shown.values()}, scenario)
        simplest = one_step(supports)
        if given.failure.check == "hang" and not self.known.is_off_limits(simplest):
            self.without_known(simplest, self.worker.run(simplest), supports)
        if (finding := self._investigate(given, supports, folds=False)) and names:
            finding.advice = f"It meets the condition of a known defect: {', '.join(names)}."

    def _signature(self, finding: Finding) -> Signature:
        return self._signatures.setdefault(finding.path, signature_of(finding))

    def _lookalikes(self, scenario: Scenario, failure: Failure) -> list[Finding]:
        return [
            each
            for each in self.store.findings
            if self._signature(each).may_explain(scenario, failure)
            or (each.condition == RACE and scenario.overlap)
        ]

    def _duplicated(
        self, scenario: Scenario, failure: Failure, supports: Supports
    ) -> tuple[Finding | None, Recognition]:
        lookalikes = self._lookalikes(scenario, failure)
        if not lookalikes:
            return None, self.known.recognised(scenario, failure, supports)
        if unsteady := [each for each in lookalikes if not _is_steady(each)]:
            return unsteady[0], Recognition(None, scenario, failure)
        suspects = list(map(self._signature, lookalikes))
        case = suspects, scenario, failure, self.known.suspects
        seen = recognise(self.worker, supports, self.known.is_off_limits, *case)
        if seen.defect:
            return lookalikes[suspects.index(seen.defect)], seen
        # Two defects at once fit no diagnosis.
        lookalikes = self._lookalikes(seen.scenario, seen.failure)
        at_once = len(lookalikes) + len(self.known.suspects(seen.scenario, seen.failure))
        is_mix = lookalikes and at_once > 1 and symptom(seen.failure) == UNDIAGNOSED
        return lookalikes[0] if is_mix else None, seen

    def _investigate(
        self,
        seen: Case,
        supports: Supports,
        found_after: tuple[float, int] = (0.0, 0),
        may_be: Finding | None = None,
        folds: bool = True,
    ) -> Finding | None:
        """Shrinks it without letting it turn into a known defect, other than `may_be`."""
        started, info = time.monotonic(), self.worker.info
        self.on_progress(f"shrinking a failed `{seen.failure.check}` check")
        finding = Finding(path="", fixture=seen.as_fixture(info))
        finding.found_after_seconds, finding.found_after_scenarios = found_after

        def save(case: Case) -> None:
            previous, finding.fixture = finding.path, case.as_fixture(info)
            try:
                finding.path = self.store.write(finding.fixture)
            except UsageError as error:
                unsaved = f"`{case.failure.check}` failed: {case.failure.message}"
                raise UsageError(f"{error}\nThis finding could not be saved. {unsaved}") from None
            finding.condition = condition_of(finding.fixture, supports)
            if previous != finding.path:
                self.store.discard(previous)

        def suspects(scenario: Scenario, failure: Failure) -> list[Signature]:
            found = (each for each in self._lookalikes(scenario, failure) if each is not may_be)
            return [*self.known.suspects(scenario, failure), *map(self._signature, found)]

        investigation = Investigation(
            self.worker, supports, self.known.is_off_limits, suspects, self._slowest_pass
        )
        # Saved at once, so that an interrupt or a lost machine loses nothing.
        save(seen)
        defect = None
        try:
            save(case := investigation.run(seen, save))
            defect = investigation.known_defect(case) if folds else None
        finally:
            finding.shrink_seconds = time.monotonic() - started
            standing = None if defect else self.store.add(finding)
        if defect:
            self._fold(finding, defect, seen.failure)
        elif standing is not finding and standing:
            self._signature(standing).symptoms.add(symptom(seen.failure))
        # A race or a wild write hits anything, so it would come back as one finding after another.
        wild = seen.failure.check == "guards" and info.device != "cpu"
        is_new = standing is finding
        is_costly = is_new and (seen.failure.check == "hang" or finding.condition == RACE)
        if standing and (wild or is_costly):
            self.known.avoid(standing, finding.condition)
        return finding if is_new else None

    def _fold(self, finding: Finding, defect: Signature, seen: Failure) -> None:
        """Shrinking showed that it is that defect, which can therefore also look as it did."""
        # A ledger entry would then excuse every failure that has no diagnosis.
        if symptom(seen) != UNDIAGNOSED or defect.name not in self.known.defects:
            defect.symptoms.add(symptom(seen))
        self.store.discard(finding.path)
        if defect.name in self.known.defects:
            self.known.excused[defect.name] += 1
        for each in self.store.findings:
            each.duplicates += each.path == defect.name


def _unlike(entries: Sequence[Signature], failure: Failure) -> str:
    listed = "; ".join(f"{each.name} ({', '.join(sorted(each.symptoms))})" for each in entries)
    return (
        f"It meets the condition of the ledger's {listed}, but shows as {symptom(failure)}. "
        "If it is the same defect, add this fixture to the entry."
    )


def _is_steady(finding: Finding) -> bool:
    """Only then can a later failure be told from it by running that again."""
    fixture = finding.fixture
    is_alone = not (fixture.intermittent or fixture.preceded_by or finding.condition == RACE)
    return fixture.shrunk and is_alone
