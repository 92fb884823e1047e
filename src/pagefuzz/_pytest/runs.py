"""What each of the plug-in's tests does."""

import difflib
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import msgspec
import pytest

from pagefuzz._cli.cases import with_advice
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._pytest.link import LINK, REPLAYED
from pagefuzz._pytest.settings import Settings, from_root
from pagefuzz._report.text import finding_text, printable, replay_text
from pagefuzz._search.jobs import Job
from pagefuzz._search.results import headlines
from pagefuzz._store.files import require_writable
from pagefuzz._store.fixture import Fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._store.model_config import read_model
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker, why_absent
from pagefuzz.backends._registry import is_registered

_SECONDS_BETWEEN_REPORTS = 5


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
    stream: str
    required: bool

    def run(self, item: pytest.Item) -> None:
        with _without_traceback():
            self._reject_misspelt_table()
            model = read_model(Path(self.settings.model)) if self.settings.model else None
            options = self.settings.options(self.target.spec, self.stream, model)
            require_writable(options.regressions)
            ledger = load_ledger(options.regressions)
        job, link = Job(self.target, options, self.required), item.config.stash[LINK]
        job.report.notes += model.notes if model else ()
        report, last_sent, told = job.report, -math.inf, headlines(job.report)

        def send(activity: str) -> None:
            """As it goes, so that the controller has the findings even if this worker dies."""
            nonlocal last_sent, told
            if headlines(report) != told or time.monotonic() - last_sent > _SECONDS_BETWEEN_REPORTS:
                last_sent, told = time.monotonic(), headlines(report)
                link.record(item.nodeid, msgspec.msgpack.encode(report))

        try:
            job.run(ledger, send)
        finally:
            link.record(item.nodeid, msgspec.msgpack.encode(report))
        item.user_properties += [("seed", options.seed), ("scenarios", report.scenarios)]
        if report.skipped:
            pytest.skip(f"{report.backend}: {report.skipped}")
        if complaints := [*map(finding_text, report.findings), *filter(None, [report.problem()])]:
            pytest.fail(printable("\n\n".join(complaints)), pytrace=False)
        for warning in report.warnings():
            warnings.warn(printable(f"pagefuzz: {report.backend}: {warning}"), stacklevel=1)

    def _reject_misspelt_table(self) -> None:
        """Only loading a name tells whether it is another backend's, or nobody's."""
        tables = [name for name in self.settings.backend if not is_registered(name)]
        if self.target.spec in tables:
            return
        for name in difflib.get_close_matches(self.target.spec, tables, cutoff=0.8):
            try:
                why_absent(replace(self.target, spec=name))
            except UsageError as error:
                raise UsageError(f"[tool.pagefuzz] backend.{name}: {error}") from None


@dataclass(frozen=True)
class Replay:
    target: Target
    settings: Settings
    path: Path
    fixture: Fixture
    required: bool

    def run(self, item: pytest.Item) -> None:
        spec, folder = self.target.spec, ledger_folder_of(self.path)
        path = from_root(self.path, item.config)
        item.user_properties.append((REPLAYED, str(path)))
        with _without_traceback():
            try:
                with Worker(self.target, self.settings.timeout) as worker:
                    result = replay(worker, self.fixture, self.path, load_ledger(folder))
            except Unavailable as reason:
                if self.required:
                    raise UsageError(f"{spec} cannot run here: {reason}") from None
                pytest.skip(f"{spec}: {reason}")
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(printable(with_advice(result).detail))
        if result.outcome is Outcome.KNOWN:
            pytest.xfail(printable(result.detail))
        if result.outcome is not Outcome.PASSED:
            pytest.fail(replay_text(spec, path, self.fixture, result), pytrace=False)
