"""The search on one backend."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from pagefuzz._errors import UsageError
from pagefuzz._onboarding.conventions import first_miss
from pagefuzz._onboarding.probe import Probe, as_advice
from pagefuzz._search.coverage import classes_of
from pagefuzz._search.opt_ins import OptIns
from pagefuzz._search.options import Options, declared_slack, narrowed
from pagefuzz._search.producer import ScenarioProducer
from pagefuzz._search.results import BackendReport
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.triage import Triage
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._supports import refusal

_GIVE_UP_AFTER_UNCHECKED = 3000
_COMPILING_WORTH_A_NOTE = 5.0
_MOST_PARKED = 200


class Campaign:
    def __init__(
        self,
        worker: Worker,
        options: Options,
        ledger: Ledger,
        report: BackendReport,
        on_progress: Callable[[str], None] = lambda activity: None,
    ) -> None:
        self.worker, self.options, self.report = worker, options, report
        self.on_progress = on_progress
        self.supports, notes = narrowed(worker.info.supports, options)
        self.known = KnownDefects(worker, ledger)
        report.steered, report.excused = self.known.avoided, self.known.excused
        store = FindingStore(options.regressions, report.findings)
        self.triage = Triage(worker, self.known, store, on_progress, self._clock_stopped)
        report.notes += [*notes, *declared_slack(self.supports)]
        report.opt_in_made = dict.fromkeys(options.checks, 0)
        report.version, report.device = worker.info.version, worker.info.device_name
        if self.supports.graphs:
            report.graphs = "cuda" if worker.info.device == "cuda" else "recorder"
        worker.on_compile = lambda what: on_progress(f"compiling or loading: {what}")
        self._opt_ins = OptIns(options.checks)
        self._running: Scenario | None = None
        self._parked = deque[Scenario]()
        # A search by examples repeats exactly, so no clock may decide what it runs, or when.
        self._goes_by_clock = options.examples is None
        self._unchecked_in_a_row = 0
        self._compiling = 0.0
        self._has_run = False
        self._probe = Probe(worker, self.supports, lambda s: not self.known.is_off_limits(s))
        self._started, self._off_clock = time.monotonic(), worker.setup_seconds * -1

    def run(self) -> None:
        if self.options.around:
            self._submit(self._steered(self.options.around))
        elif not self.options.model and not self._check_conventions():
            return
        while self._goes_on():
            with closing(ScenarioProducer(self.supports, self.options, self.worker.info)) as drawer:
                while drawer.supports is self.supports and self._goes_on():
                    self._offer(drawer.take())
        # However late their kernels were ready, a clean run must have tried them.
        while self._parked and len(self.report.findings) < self.options.max_findings:
            self._submit(self._steered(self._parked.popleft()))
            self._collect()
        self.report.notes += self.known.notes
        if self._compiling > _COMPILING_WORTH_A_NOTE:
            self.report.notes.append(
                f"kernels were compiled for {self._compiling:.0f} s during the search; "
                "with those cached, a run checks more"
            )

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        started, setup = time.monotonic(), self.worker.setup_seconds
        yield
        self._off_clock += time.monotonic() - started - (self.worker.setup_seconds - setup)

    def _read_clock(self) -> None:
        # A kernel that compiles for every shape must not keep the search from ending.
        compiling = min(self._compiling, self.options.seconds or self._compiling)
        off_clock = self._off_clock + self.worker.setup_seconds + compiling
        self.report.seconds = time.monotonic() - self._started - off_clock

    def _wants_more(self) -> bool:
        report, options = self.report, self.options
        self._read_clock()
        tried = report.scenarios + (self._running is not None)
        return (
            (
                options.seconds is None
                or report.seconds < options.seconds
                or not tried + self._unchecked_in_a_row
            )
            and (options.examples is None or tried < options.examples)
            and len(report.findings) < options.max_findings
            and self._unchecked_in_a_row < _GIVE_UP_AFTER_UNCHECKED
        )

    def _goes_on(self) -> bool:
        """Nothing is left running if not."""
        if not self._wants_more():
            self._collect()
        return self._wants_more()

    def _offer(self, drawn: Scenario) -> None:
        """It is steered while the worker still runs the one before."""
        scenario = self._steered(drawn)
        if self._collect():
            # That failure may have ended the search, or added to what it avoids.
            if not self._wants_more():
                return
            scenario = scenario and self._steered(scenario)
        if scenario and self._goes_by_clock and not self._is_ready_for(scenario):
            self._parked.append(scenario)
            if len(self._parked) <= _MOST_PARKED:
                return
            scenario = self._steered(self._parked.popleft())
        self._submit(scenario)

    def _is_ready_for(self, scenario: Scenario) -> bool:
        # Where every shape compiles, no other scenario is ready either.
        return "shapes" in self.supports.compiles_on or self.worker.is_ready_for(scenario)

    def _steered(self, drawn: Scenario) -> Scenario | None:
        scenario = self.known.without_unsafe_steps(self._opt_ins.added_to(drawn))
        if not scenario and self.options.checks:
            # A known failure of an opt-in check must not cost the other checks their scenario.
            scenario = self.known.without_unsafe_steps(drawn)
        return scenario if scenario and not refusal(self.supports, scenario) else None

    def _submit(self, scenario: Scenario | None) -> None:
        if scenario:
            self.worker.submit(scenario)
            self._running, self._classes = scenario, list(classes_of(scenario))
        else:
            self._unchecked_in_a_row += 1
            self.report.dropped += 1
        self.on_progress("searching")

    def _collect(self) -> bool:
        """Returns whether a scenario failed."""
        scenario, self._running = self._running, None
        if scenario is None:
            return False
        verdict = self._without_known(scenario, self.worker.collect())
        self._tally(scenario, verdict)
        self._read_clock()
        self._follow_up(scenario, verdict.failures)
        return bool(verdict.failures)

    def _tally(self, scenario: Scenario, verdict: Verdict) -> None:
        self.report.add(scenario, self._classes, verdict)
        self._unchecked_in_a_row = 0 if verdict.checked else self._unchecked_in_a_row + 1
        self._compiling += verdict.compile_seconds

    def _check_conventions(self) -> bool:
        """Returns whether a search is worth running."""
        supports, findings = self.supports, self.report.findings
        miss = first_miss(self._run_plain, supports)
        if miss is None:
            return True
        failure, before = miss.failures[0], [finding.path for finding in findings]
        self._read_clock()
        self._reject_protocol_mistake(failure, miss.advice)
        if failure.check == "error":
            self._reject_adapter_that_never_runs(failure)
        self._follow_up(miss.scenario, miss.failures)
        for finding in findings:
            # A convention is broken every time, whatever ran before.
            is_steady = not (finding.fixture.preceded_by or finding.fixture.intermittent)
            if finding.path not in before and is_steady:
                finding.advice = finding.advice or miss.advice
        if self.supports is not supports and len(findings) < self.options.max_findings:
            # Those cases were of shapes that it does not take, so they told nothing.
            return self._check_conventions()
        return not miss.spoils_all

    def _run_plain(self, scenario: Scenario) -> Verdict | None:
        if refusal(self.supports, scenario) or self.known.is_off_limits(scenario):
            return None
        if self._has_run and self._goes_by_clock and not self._is_ready_for(scenario):
            self._parked.append(scenario)
            return None
        # A library loads much of itself in its first call.
        with nullcontext() if self._has_run else self._clock_stopped():
            verdict = self.worker.run(scenario, True)
        verdict = self._without_known(scenario, verdict)
        self._compiling += verdict.compile_seconds * self._has_run
        self._has_run = True
        return verdict

    def _reject_adapter_that_never_runs(self, failure: Failure) -> None:
        """That is the user's to fix, and no finding."""
        with self._clock_stopped():
            if not self._probe.runs_anything():
                name = self.worker.info.name
                raise UsageError(f"{name} raises on every plain case:\n{failure.log}".rstrip())

    def _reject_protocol_mistake(self, failure: Failure, advice: str = "") -> None:
        """Once the search has had a proper answer, a malformed one is a finding."""
        if failure.origin == PROTOCOL and not self.report.calls:
            mistake = f"{self.worker.info.name} does not follow the adapter protocol"
            raise UsageError(f"{mistake}: {failure.message}\n{advice}".rstrip())

    def _without_known(self, scenario: Scenario, verdict: Verdict) -> Verdict:
        return self.triage.without_known(scenario, verdict, self.supports)

    def _follow_up(self, scenario: Scenario, failures: Sequence[Failure]) -> None:
        if not failures:
            return
        self._reject_protocol_mistake(failures[0])
        found_after = (self.report.seconds, self.report.scenarios)
        finding = self.triage.follow_up(scenario, failures, self.supports, found_after)
        raised = finding and finding.fixture.failure and finding.fixture.failure.check == "error"
        if finding and raised and self.supports is self._probe.supports:
            self._narrow_to_what_runs(finding)

    def _narrow_to_what_runs(self, finding: Finding) -> None:
        """Otherwise a kernel that takes few shapes would fail nearly every scenario."""
        self.on_progress("probing which shapes it takes")
        with self._clock_stopped():
            declaration = self._probe.declaration
        narrower = dataclasses.replace(self.supports, **declaration or {})
        if declaration and refusal(narrower, finding.fixture.scenario):
            self.supports, finding.advice = narrower, as_advice(declaration)
            self.report.notes.append(
                f"after an error, the search kept to the {', '.join(declaration)} that ran"
            )
