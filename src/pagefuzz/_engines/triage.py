"""From a failure to a finding: saved at once, then shrunk, confirmed, and replayed on a backend."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._engines.fixture import WorkloadFixture, path_of, save, steps_path
from pagefuzz._engines.protocol import Result
from pagefuzz._engines.session import Refused, Session
from pagefuzz._engines.shrink import smaller
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._store.fixture import Recurrence, load_fixture
from pagefuzz._store.ledger import load_ledger
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._triage.signature import error_words
from pagefuzz._verdict import Failure
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario._workload import Workload

_SHRINK_SECONDS = 180
_RUNS_OF_INTERMITTENT = 3


@dataclass
class EngineFinding:
    fixture: WorkloadFixture
    result: Result
    path: Path
    on_backend: str | None = None
    repeats: int = 0


def signature(failure: Failure | None) -> object:
    words = error_words(failure) if failure and failure.check == "error" else None
    return failure and (failure.check, failure.origin, words)


def run_fixture(session: Session, fixture: WorkloadFixture) -> list[Result]:
    """The result of each of its workloads, on an engine that has served nothing else."""
    workloads = (*fixture.preceded_by, fixture.workload)
    for _ in range(_RUNS_OF_INTERMITTENT if fixture.intermittent else 1):
        session.stop()
        results = [session.run(fixture.setup, workload) for workload in workloads]
        if any(result.failure for result in results):
            break
    return results


class EngineTriage:
    """The finding is on disk, as it stands, after every stage."""

    def __init__(
        self, session: Session, fixture: WorkloadFixture, result: Result, folder: Path
    ) -> None:
        self._session, self._folder, self._facts = session, folder, session.facts
        self.finding = EngineFinding(fixture, result, path_of(fixture, folder))
        self._own_file: Path | None = None
        self._keep(fixture, result)

    def investigate(self, tell: Callable[[str], None]) -> None:
        original = self.finding.fixture
        tell("shrinking")
        small = self._shrunk(replace(original, preceded_by=()))
        tell("confirming")
        # The engine that shrank it had served other workloads, and the failure may need them.
        after_it = replace(small, preceded_by=(original.workload,))
        alone = replace(original, preceded_by=())
        cases = list(dict.fromkeys((small, after_it, alone, original)))
        for case in cases:
            if result := self._failing(case):
                self._keep(case, result)
                break
        else:
            recurrence = Recurrence(failed=1, runs=len(cases) + 1)
            self._keep(replace(original, intermittent=recurrence), self.finding.result)
        tell("replaying its steps")
        self._replay_on_backend()
        if not self.finding.fixture.intermittent:
            tell("trying it without features")
            self._keep(replace(self.finding.fixture, needs=self._needs()), self.finding.result)

    def _is_same(self, result: Result) -> bool:
        is_alike = signature(result.failure) == signature(self.finding.fixture.failure)
        return is_alike and not result.known

    def _failing(self, case: WorkloadFixture) -> Result | None:
        result = run_fixture(self._session, case)[-1]
        return result if self._is_same(result) else None

    def _shrunk(self, case: WorkloadFixture) -> WorkloadFixture:
        deadline = time.monotonic() + _SHRINK_SECONDS

        def fails(workload: Workload) -> bool:
            if time.monotonic() > deadline:
                raise TimeoutError
            return self._is_same(self._session.run(case.setup, workload))

        with suppress(TimeoutError):
            for workload in smaller(case.workload, fails, max(self._facts.page_sizes)):
                case = replace(case, workload=workload)
            return replace(case, shrunk=True)
        return case

    def _needs(self) -> tuple[str, ...]:
        case, needs = self.finding.fixture, []
        for activity, flags in self._facts.without.items():
            if activity in self.finding.result.activities:
                setup = replace(case.setup, flags=case.setup.flags + flags)
                with suppress(Refused):
                    result = run_fixture(self._session, replace(case, setup=setup))[-1]
                    if result.known or not result.failure:
                        needs.append(activity)
        return tuple(needs)

    def _replay_on_backend(self) -> None:
        finding, backend = self.finding, self._facts.backend
        if not finding.result.incident:
            return
        path = steps_path(finding.path)
        save(finding.result.incident, path)
        try:
            steps = load_fixture(path)
        except UsageError as error:
            cause = str(error).removeprefix(f"{path}: ").partition("; ")[0]
            finding.on_backend = f"The engine's own batches are not valid: {cause}."
            return
        if not backend:
            finding.on_backend = "No registered backend is this engine's, to replay its steps on."
            return
        self._session.stop()
        try:
            with Worker(Target(backend), self._session.timeout) as worker:
                replayed = replay(worker, steps, path, load_ledger(self._folder))
        except (Unavailable, UsageError, ToolError) as error:
            finding.on_backend = f"Its steps could not be replayed on {backend}: {error}"
            return
        if replayed.outcome is Outcome.PASSED:
            meaning = "which points to the scheduler, the cache manager or the runner"
            finding.on_backend = f"Its steps pass on {backend} alone, {meaning}."
        elif replayed.failure:
            meaning = "which points to the backend or its kernel"
            finding.on_backend = f"Its steps fail on {backend} alone too, {meaning}."
        else:
            finding.on_backend = f"Its steps were not judged on {backend}: {replayed.detail}."

    def _keep(self, fixture: WorkloadFixture, result: Result) -> None:
        fixture = replace(fixture, failure=result.failure)
        path, outdated = path_of(fixture, self._folder), self._own_file
        if is_own := path == outdated or not path.exists():
            save(fixture, path)
        if outdated and outdated != path:
            outdated.unlink(missing_ok=True)
        self._own_file = path if is_own else None
        self.finding.fixture, self.finding.result, self.finding.path = fixture, result, path
