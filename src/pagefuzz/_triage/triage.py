"""Decides what a search's failure is: a known defect, a duplicate or a new finding."""

import time
from collections.abc import Callable, Sequence

from pagefuzz._errors import UsageError
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.identity import RACE, condition_of, may_explain
from pagefuzz._triage.investigation import Case, Investigation
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario, Supports

# Which lookalikes of a finding are shrunk too, in case one of them is another defect.
_RECHECKED_DUPLICATES = (3, 12, 48)


class Triage:
    """Its methods may run scenarios, so the worker must be idle, and the search's clock stopped."""

    def __init__(
        self,
        worker: Worker,
        known: KnownDefects,
        store: FindingStore,
        on_progress: Callable[[str], None],
    ) -> None:
        self.worker, self.known, self.store, self.on_progress = worker, known, store, on_progress
        self._slowest_pass = 0.0

    def without_known(self, scenario: Scenario, verdict: Verdict, supports: Supports) -> Verdict:
        """Call it on every verdict. It takes out the failures that are the ledger's defects."""
        verdict = self.known.without_excused(scenario, verdict, counted=True)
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
        for failure in failures:
            if not self._explanation(scenario, failure):
                return self._investigate(Case(scenario, failure), supports, found_after, True)
        known = self._explanation(scenario, failures[0])
        assert known is not None
        known.duplicates += 1
        restart_is_slow = failures[0].check == "crash" and self.worker.info.device != "cpu"
        if restart_is_slow and known.duplicates == 2:
            self.known.avoid(known, known.condition)
        cheap = known.shrink_seconds < 5 and known.fixture.shrunk and not known.fixture.intermittent
        if known.duplicates in _RECHECKED_DUPLICATES and cheap:
            known.duplicates -= 1
            return self._investigate(Case(scenario, failures[0]), supports, found_after, False)
        return None

    def _explanation(self, scenario: Scenario, failure: Failure) -> Finding | None:
        return next((f for f in self.store.findings if may_explain(f, scenario, failure)), None)

    def _investigate(
        self, seen: Case, supports: Supports, found_after: tuple[float, int], avoid_known: bool
    ) -> Finding | None:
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

        def is_known(scenario: Scenario, failure: Failure) -> bool:
            return avoid_known and bool(self._explanation(scenario, failure))

        investigation = Investigation(
            self.worker, supports, self.known, is_known, self._slowest_pass
        )
        # Saved at once, so that an interrupt or a lost machine loses nothing.
        save(seen)
        try:
            save(investigation.run(seen, save))
        finally:
            finding.shrink_seconds = time.monotonic() - started
            standing = self.store.add(finding)
        # A race or a wild write hits anything, so it would come back as one finding after another.
        wild = seen.failure.check == "guards" and info.device != "cpu"
        is_new = standing is finding
        if wild or (is_new and (seen.failure.check == "hang" or finding.condition == RACE)):
            self.known.avoid(standing, finding.condition)
        return finding if is_new else None
