"""The loop: starts an engine, plays workloads to it, and counts what it really did."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from pagefuzz._engines.fixture import WorkloadFixture
from pagefuzz._engines.protocol import ACTIVITIES, Activity, Result, Setup
from pagefuzz._engines.session import Refused, Session
from pagefuzz._engines.setups import Setups
from pagefuzz._engines.triage import EngineFinding, EngineTriage, signature
from pagefuzz._errors import UsageError
from pagefuzz._search.report import Status
from pagefuzz._settings import Settings
from pagefuzz._store.files import require_writable
from pagefuzz.scenario._workload import Workload
from pagefuzz.strategies._choices import Choices
from pagefuzz.strategies._workloads import workload as drawn_workload

_MOST_REFUSALS_IN_A_ROW = 5
# A draw can hide whole paths, as a window of 1 does vLLM's prefix cache. So early starts are brief.
_WORKLOADS_OF_FIRST_START = 8


@dataclass
class EngineReport:
    engine: str
    min_workloads: int
    version: str | None = None
    is_finished: bool = False
    seconds: float = 0.0
    workloads: int = 0
    tokens: int = 0
    steps: int = 0
    longest: int = 0
    worst_ratio: float = 0.0
    activities: Counter[Activity] = field(default_factory=Counter)
    # Those that the settings of some start allowed.
    expected: set[Activity] = field(default_factory=set)
    # Whether a window hid a key in a workload that was judged.
    has_windows: bool = False
    # Workloads that a known defect struck. They count for nothing else.
    known: Counter[str] = field(default_factory=Counter)
    setups: list[Setup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[EngineFinding] = field(default_factory=list)

    @property
    def missing(self) -> list[Activity]:
        return [each for each in ACTIVITIES if each in self.expected and not self.activities[each]]

    @property
    def status(self) -> Status:
        if self.findings:
            return "findings"
        return "clean" if self.is_enough and self.is_finished else "inconclusive"

    @property
    def is_enough(self) -> bool:
        return self.tokens > 0 and self.workloads >= self.min_workloads and not self.missing

    def count(self, setup: Setup, workload: Workload, result: Result) -> None:
        if any(0 < (layer.window or 0) < workload.longest for layer in setup.layers):
            self.has_windows = True
        self.workloads += 1
        self.tokens += result.tokens
        self.steps += result.steps
        self.longest = max(self.longest, workload.longest)
        self.activities.update(result.activities)
        if not result.failure:
            self.worst_ratio = max(self.worst_ratio, result.worst_ratio)


class EngineSearch:
    def __init__(self, session: Session, settings: Settings, draws_flags: bool) -> None:
        self._session, self._settings = session, settings.for_backend(session.spec)
        self._folder = Path(settings.regressions)
        require_writable(self._folder)
        self._setups = Setups(session.description, settings.model, draws_flags)
        self._draws_flags = draws_flags
        self._rng = Random(f"{settings.seed} {settings.shard}")
        least = self._settings.examples or self._settings.min_scenarios
        self.report = EngineReport(session.spec, least, notes=self._setups.notes)

    def run(self, tell: Callable[[str], None] = lambda activity: None) -> Iterator[EngineFinding]:
        """Yields each finding once it is investigated. Only workloads count as search time."""
        session, report = self._session, self.report
        while not self._is_done():
            tell("starting")
            setup, workloads = self._start(), max(_WORKLOADS_OF_FIRST_START, report.workloads)
            for _ in range(min(workloads, session.description.workloads_per_start)):
                facts, served = session.start(setup), tuple(session.served)
                tell("searching")
                started, page_size = time.monotonic(), max(facts.page_sizes)
                choices = Choices(self._rng)
                workload = drawn_workload(choices, facts.max_context, facts.max_tokens, page_size)
                result = session.run(setup, workload)
                report.seconds += time.monotonic() - started
                if result.known:
                    report.known[result.known] += 1
                    break
                report.count(setup, workload, result)
                if result.failure and not self._is_repeat(result):
                    case = WorkloadFixture(
                        format=1,
                        engine=session.spec,
                        version=facts.version,
                        failure=result.failure,
                        setup=setup,
                        preceded_by=served,
                        workload=workload,
                    )
                    triage = EngineTriage(session, case, result, self._folder)
                    report.findings.append(triage.finding)
                    triage.investigate(tell)
                    yield triage.finding
                if self._is_done():
                    break
        report.is_finished = True

    def _start(self) -> Setup:
        for _ in range(_MOST_REFUSALS_IN_A_ROW if self._draws_flags else 1):
            setup = self._setups.draw(self._rng)
            try:
                facts = self._session.start(setup)
            except Refused as refusal:
                cause = str(refusal)
                note = f"it did not start with {' '.join(setup.flags)}: {cause.splitlines()[-1]}"
                self.report.notes.append(note)
                continue
            self.report.version = facts.version
            self.report.expected |= set(ACTIVITIES) - facts.off
            if setup not in self.report.setups:
                self.report.setups.append(setup)
            return setup
        self.report.notes.pop()
        flags = " ".join(setup.flags) or "no flags"
        raise UsageError(f"{self._session.spec} did not start with {flags}:\n{cause}")

    def _is_repeat(self, result: Result) -> bool:
        for finding in self.report.findings:
            if signature(finding.fixture.failure) == signature(result.failure):
                finding.repeats += 1
                return True
        return False

    def _is_done(self) -> bool:
        settings, report = self._settings, self.report
        counts = report.workloads, report.known.total()
        if (report.findings and settings.exitfirst) or settings.examples in counts:
            return True
        if settings.time is None or report.seconds < settings.time:
            return False
        is_late = report.seconds >= settings.time + settings.extra_time
        return is_late or bool(settings.examples or report.findings) or report.is_enough
