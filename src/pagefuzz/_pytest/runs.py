"""What each of the plug-in's tests does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import pytest

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._pytest.outcome import SearchResult
from pagefuzz._pytest.settings import Settings
from pagefuzz._report.text import finding_text, printable, replay_text
from pagefuzz._search.fuzzing import fuzz_backend
from pagefuzz._search.replay import Outcome, replay
from pagefuzz._search.results import BackendReport
from pagefuzz._store.files import require_writable
from pagefuzz._store.fixture import Fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker


class Case(Protocol):
    def run(self, item: pytest.Item) -> None: ...


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except (UsageError, ToolError) as error:
        raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None


@dataclass(frozen=True)
class Broken:
    message: str

    def run(self, item: pytest.Item) -> None:
        pytest.fail(printable(self.message), pytrace=False)


@dataclass(frozen=True)
class Search:
    target: Target
    settings: Settings
    stream: int
    required: bool

    def run(self, item: pytest.Item) -> None:
        report = BackendReport(backend=self.target.spec)
        with _without_traceback():
            options = self.settings.options(self.target.spec, self.stream)
            require_writable(options.regressions)
            ledger = load_ledger(options.regressions)
            stored = [path.name for path in options.regressions.glob("*")]
            fuzz_backend(self.target, options, ledger, report, required=self.required)
        vars(item)["pagefuzz_result"] = msgspec.json.encode(SearchResult(report, stored)).decode()
        item.user_properties += [("seed", options.seed), ("scenarios", report.scenarios)]
        if report.skipped:
            pytest.skip(f"{report.backend}: {report.skipped}")
        if complaints := [*map(finding_text, report.findings), *filter(None, [report.problem()])]:
            pytest.fail(printable("\n\n".join(complaints)), pytrace=False)


@dataclass(frozen=True)
class Replay:
    target: Target
    settings: Settings
    path: Path
    fixture: Fixture
    required: bool

    def run(self, item: pytest.Item) -> None:
        spec, folder = self.target.spec, ledger_folder_of(self.path)
        with _without_traceback():
            try:
                with Worker(self.target, self.settings.timeout) as worker:
                    result = replay(worker, self.fixture, self.path, load_ledger(folder), folder)
            except Unavailable as reason:
                if self.required:
                    raise UsageError(f"{spec} cannot run here: {reason}") from None
                pytest.skip(f"{spec}: {reason}")
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(printable(result.detail))
        if result.outcome is Outcome.KNOWN:
            pytest.xfail(printable(result.detail))
        if result.outcome is not Outcome.PASSED:
            pytest.fail(replay_text(spec, self.path, self.fixture, result), pytrace=False)
