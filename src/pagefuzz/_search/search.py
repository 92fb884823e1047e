"""The search on one backend: draw, run, count, and hand each failure to triage."""

import copy
import dataclasses
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._narrowing import asked_but_not_taken, narrowed
from pagefuzz._onboarding.conventions import first_miss
from pagefuzz._onboarding.probe import Probe, as_advice
from pagefuzz._search.coverage import (
    classes_of,
    largest_sizes,
    never_judged,
    stage_names,
    undeclared,
)
from pagefuzz._search.events import Counts, Event, Found, Note, Started
from pagefuzz._search.job import Job
from pagefuzz._search.model import model_facts, tried_fit
from pagefuzz._search.opt_ins import OptIns
from pagefuzz._search.producer import ScenarioProducer
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.triage import Triage
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import most_rows
from pagefuzz.scenario._geometry import call_count, context_limit
from pagefuzz.scenario._supports import refusal

_GIVE_UP_AFTER_UNCHECKED = 3000
_COMPILING_WORTH_A_NOTE = 5.0
_MOST_DEFERRED = 200


class Search:
    """Iterate over it to run it. `on_busy` is told of work that may take long between events."""

    def __init__(
        self,
        worker: Worker,
        job: Job,
        ledger: Ledger,
        on_busy: Callable[[str], None] = lambda activity: None,
    ) -> None:
        self.worker, self.job, self.settings, self.on_busy = worker, job, job.settings, on_busy
        self.supports, self._left_out = narrowed(worker.info.supports, job.settings)
        self.findings: list[Finding] = []
        self.known = KnownDefects(worker, ledger)
        store = FindingStore(Path(job.settings.regressions), self.findings)
        self.triage = Triage(worker, self.known, store, on_busy, self._clock_stopped)
        worker.on_compile = lambda what: on_busy(f"compiling or loading: {what}")
        self._opt_ins = OptIns(job.settings.checks)
        self._probe = Probe(worker, self.supports, lambda s: not self.known.is_off_limits(s))
        self._running: Scenario | None = None
        # Scenarios whose kernels are still being compiled.
        self._deferred = deque[Scenario]()
        self._checked = self._calls = self._unchecked_in_a_row = 0
        self._has_run = self._was_out_of_memory = False
        self._avoided, self._excused = Counter[str](), Counter[str]()
        self._compiling = 0.0
        self._started, self._off_clock = time.monotonic(), worker.setup_seconds * -1

    def __iter__(self) -> Iterator[Event]:
        yield from self._introduction()
        if self.job.around:
            yield from self._submit(self._prepared(self.job.around))
        elif not self.job.model and not (yield from self._check_conventions()):
            return
        while (yield from self._goes_on()):
            with closing(ScenarioProducer(self.supports, self.job, self.worker.info)) as producer:
                while producer.supports is self.supports and (yield from self._goes_on()):
                    yield from self._offer(producer.take())
        # However late their kernels were ready, a clean run must have tried them.
        while self._deferred and len(self.findings) < self.job.max_findings:
            yield from self._submit(self._prepared(self._deferred.popleft()))
            yield from self._collect()
        yield self._stamped(Counts())
        yield from map(Note, self.known.notes)
        if self._compiling > _COMPILING_WORTH_A_NOTE:
            yield Note(
                f"kernels were compiled for {self._compiling:.0f} s during the search; "
                "with those cached, a run checks more"
            )

    def found(self) -> Found:
        """Copies, since triage goes on changing its own."""
        return Found(tuple(map(copy.copy, self.findings)))

    def _introduction(self) -> Iterator[Event]:
        info, supports, job = self.worker.info, self.supports, self.job
        gaps = dict.fromkeys(undeclared(info.supports), "not declared")
        gaps |= self._left_out | job.left_out
        if sizes := self.settings.sizes:
            gaps[f"sizes other than {sizes}"] = "not asked for"
        with self._clock_stopped():
            fit = tried_fit(self.worker, job, self.known.is_off_limits) if job.model else None
        if fit:
            gaps["layers other than the model's"] = "not asked for"
            gaps |= dict(each.split(": ", 1) for each in fit.not_tested)
        elif job.around:
            gaps["scenarios unlike the given one"] = "not asked for"
        elif "shapes" in supports.compiles_on:
            gaps["all but a few layer shapes"] = "each is another compile"
        yield Started(
            version=info.version,
            device=info.device_name,
            graphs=("cuda" if info.device == "cuda" else "recorder") if supports.graphs else None,
            out_of_reach=gaps | never_judged(info),
            model=fit and model_facts(fit, self.known.defects.values(), supports, job),
        )
        yield Counts(opt_in_made=dict.fromkeys(self.settings.checks, 0))
        yield from map(Note, job.notes)
        if fit:
            yield Note("tested " + "\n".join(fit.tested))
        knobs = job.around.knobs.keys() - supports.knobs.keys() if job.around else ()
        untaken = [*asked_but_not_taken(info.supports, self.settings)]
        if untaken := untaken + [f"the knob {knob}" for knob in sorted(knobs)]:
            yield Note(f"asked for, but not taken by the backend: {', '.join(untaken)}")
        slack = {"q·k": supports.logit_error, "tanh": supports.tanh_error * supports.softcap}
        for place, error in slack.items():
            if error:
                yield Note(f"the bound allows a declared relative error of {error:.2g} in {place}")
        if supports.fp8_queries and supports.cache_dtypes:
            yield Note("on an FP8 cache the bound is that of FP8, since it declares fp8_queries")
        if supports.roundings > Supports.roundings:
            yield Note(f"the bound allows {supports.roundings} roundings to 16 bits, as declared")
        if supports.rounded_sum:
            yield Note("the bound allows an LSE that sums weights rounded to 16 bits, as declared")

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        started, setup = time.monotonic(), self.worker.setup_seconds
        yield
        self._off_clock += time.monotonic() - started - (self.worker.setup_seconds - setup)

    def _elapsed(self) -> float:
        """Wall-clock seconds, less those of triage and of warm-up runs."""
        return time.monotonic() - self._started - self._off_clock - self.worker.setup_seconds

    def _seconds(self) -> float:
        """Of search. Compiles extend it only so far, or one for every shape would never end."""
        return self._elapsed() - min(self._compiling, self.settings.time or self._compiling)

    def _wants_more(self) -> bool:
        settings, tried = self.settings, self._checked + (self._running is not None)
        if (
            len(self.findings) >= self.job.max_findings
            or self._unchecked_in_a_row >= _GIVE_UP_AFTER_UNCHECKED
            or (settings.examples is not None and tried >= settings.examples)
        ):
            return False
        if settings.time is None or self._seconds() < settings.time:
            return True
        is_short = tried < self.job.min_scenarios and not self.findings
        return is_short and self._elapsed() < settings.time + settings.extra_time

    def _goes_on(self) -> Generator[Event, None, bool]:
        """Nothing is left running if not."""
        if not self._wants_more():
            yield from self._collect()
        return self._wants_more()

    def _offer(self, drawn: Scenario) -> Iterator[Event]:
        """It is prepared while the worker still runs the one before."""
        scenario = self._prepared(drawn)
        if (yield from self._collect()):
            # That failure may have ended the search, or added to what it avoids.
            if not self._wants_more():
                return
            scenario = scenario and self._prepared(scenario)
        if scenario and self._must_wait(scenario):
            self._deferred.append(scenario)
            if len(self._deferred) <= _MOST_DEFERRED:
                return
            scenario = self._prepared(self._deferred.popleft())
        yield from self._submit(scenario)

    def _must_wait(self, scenario: Scenario) -> bool:
        # A search by examples repeats exactly, so no clock may decide what it runs, or when.
        # Where every shape compiles, no other scenario is ready either.
        if self.settings.examples is not None or "shapes" in self.supports.compiles_on:
            return False
        return not self.worker.is_ready_for(scenario)

    def _prepared(self, drawn: Scenario) -> Scenario | None:
        """With its opt-in check, and without the steps that a known defect rules out."""
        before = self.known.avoided.copy()
        scenario = self.known.without_unsafe_steps(self._opt_ins.added_to(drawn))
        if not scenario and self.settings.checks:
            # A known failure of an opt-in check must not cost the other checks their scenario.
            once, self.known.avoided = self.known.avoided, before
            scenario = self.known.without_unsafe_steps(drawn)
            self.known.avoided |= once
        return scenario if scenario and not refusal(self.supports, scenario) else None

    def _submit(self, scenario: Scenario | None) -> Iterator[Event]:
        if scenario:
            self.worker.submit(scenario)
            self._running = scenario
            self._classes = [*stage_names(self.supports.indexer), *classes_of(scenario)]
        else:
            self._unchecked_in_a_row += 1
            yield self._stamped(Counts(dropped=1))

    def _collect(self) -> Generator[Event, None, bool]:
        """Returns whether a scenario failed."""
        scenario, self._running = self._running, None
        if scenario is None:
            return False
        verdict = self.triage.without_known(scenario, self.worker.collect(), self.supports)
        self._compiling += verdict.compile_seconds
        counts = self._counts(scenario, verdict)
        self._checked += counts.scenarios
        self._calls += counts.calls
        self._unchecked_in_a_row = 0 if counts.scenarios else self._unchecked_in_a_row + 1
        yield self._stamped(counts)
        if verdict.out_of_memory and not self._was_out_of_memory:
            self._was_out_of_memory, rows = True, most_rows(scenario)
            size = f"rows: {rows:,}; context: {context_limit(scenario):,}"
            yield Note(f"the first to run out of memory ({size}): {verdict.shortage}")
        yield from self._follow_up(scenario, verdict.failures)
        return bool(verdict.failures)

    def _counts(self, scenario: Scenario, verdict: Verdict) -> Counts:
        if not verdict.checked:
            refused = {verdict.refusal: 1} if verdict.refusal else {}
            return Counts(refused=refused, out_of_memory=int(verdict.out_of_memory))
        made = verdict.opt_in or any(each.check == scenario.opt_in for each in verdict.failures)
        opt_ins = Counts(
            opt_in={verdict.opt_in: 1} if verdict.opt_in else {},
            opt_in_made={scenario.opt_in: 1} if scenario.opt_in and made else {},
        )
        if verdict.calls < 1 and not verdict.failures:
            return replace(opt_ins, unjudged=1)
        # A long history ends soon after its first failure, even one that is excused.
        is_whole = verdict.calls == call_count(scenario)
        return replace(
            opt_ins,
            scenarios=1,
            calls=verdict.calls,
            lse_calls=verdict.lse_calls,
            worst_ratio=0.0 if verdict.failures else float(verdict.worst_ratio),
            covered=dict.fromkeys(self._classes, 1),
            largest=largest_sizes(scenario) if is_whole else {},
        )

    def _stamped(self, counts: Counts) -> Counts:
        """With the clock, and with what the ledger has done since the last event."""
        avoided, excused = self.known.avoided - self._avoided, self.known.excused - self._excused
        self._avoided += avoided
        self._excused += excused
        return replace(
            counts, seconds=self._seconds(), avoided=dict(avoided), excused=dict(excused)
        )

    def _check_conventions(self) -> Generator[Event, None, bool]:
        """Returns whether a search is worth running."""
        supports = self.supports
        miss = first_miss(self._run_plain, supports)
        if miss is None:
            return True
        failure, before = miss.failures[0], [finding.path for finding in self.findings]
        self._reject_protocol_mistake(failure, miss.advice)
        if failure.check == "error":
            self._reject_adapter_that_never_runs(failure)
        yield from self._follow_up(miss.scenario, miss.failures)
        for finding in self.findings:
            # A convention is broken every time, whatever ran before.
            is_steady = not (finding.fixture.preceded_by or finding.fixture.intermittent)
            if finding.path not in before and is_steady:
                finding.advice = "\n".join(filter(None, (miss.advice, finding.advice))) or None
        yield self.found()
        if self.supports is not supports and len(self.findings) < self.job.max_findings:
            # Those cases were of shapes that it does not take, so they told nothing.
            return (yield from self._check_conventions())
        return not miss.spoils_all

    def _may_run(self, scenario: Scenario) -> bool:
        return not (refusal(self.supports, scenario) or self.known.is_off_limits(scenario))

    def _run_plain(self, scenario: Scenario) -> Verdict | None:
        if not self._may_run(scenario):
            return None
        if self._has_run and self._must_wait(scenario):
            self._deferred.append(scenario)
            return None
        # A library loads much of itself in its first call.
        with nullcontext() if self._has_run else self._clock_stopped():
            verdict = self.worker.run(scenario, True)
        verdict = self.triage.without_known(scenario, verdict, self.supports)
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
        if failure.origin == PROTOCOL and not self._calls:
            mistake = f"{self.worker.info.name} does not follow the adapter protocol"
            raise UsageError(f"{mistake}: {failure.message}\n{advice}".rstrip())

    def _follow_up(self, scenario: Scenario, failures: Sequence[Failure]) -> Iterator[Event]:
        if not failures:
            return
        self._reject_protocol_mistake(failures[0])
        found_after = (self._seconds(), self._checked)
        finding = self.triage.follow_up(scenario, failures, self.supports, found_after)
        yield self.found()
        raised = finding and finding.fixture.failure and finding.fixture.failure.check == "error"
        if finding and raised and self.supports is self._probe.supports:
            yield from self._narrow_to_what_runs(finding)

    def _narrow_to_what_runs(self, finding: Finding) -> Iterator[Event]:
        """Otherwise a kernel that takes few shapes would fail nearly every scenario."""
        self.on_busy("probing which shapes it takes")
        with self._clock_stopped():
            declaration = self._probe.declaration
        narrower = dataclasses.replace(self.supports, **declaration or {})
        if declaration and refusal(narrower, finding.fixture.scenario):
            self.supports, finding.advice = narrower, as_advice(declaration)
            yield self.found()
            yield Note(
                f"after an error, the search left out the values of {', '.join(declaration)} "
                "on which the backend raises"
            )
