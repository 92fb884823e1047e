"""What each of the plug-in's tests does."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pytest

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._logs import encodable
from pagefuzz._pytest.link import LINK, REPLAYED
from pagefuzz._pytest.settings import from_root
from pagefuzz._report.text import (
    finding_text,
    not_replayed,
    printable,
    replay_text,
    summary_text,
    with_advice,
)
from pagefuzz._search.events import Busy, Errored, Event
from pagefuzz._search.job import load_jobs
from pagefuzz._search.jobs import run_job
from pagefuzz._search.report import BackendReport
from pagefuzz._settings import Settings
from pagefuzz._store.files import require_writable
from pagefuzz._store.fixture import Fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker


def failed(message: str) -> BaseException:
    """Fails a test with this message and no traceback."""
    return pytest.fail.Exception(printable(message), pytrace=False)


@dataclass(frozen=True)
class Broken:
    message: str

    def run(self, item: pytest.Item) -> None:
        raise failed(self.message)


@dataclass(frozen=True)
class Fuzz:
    target: Target
    settings: Settings
    stream: str
    required: bool

    def run(self, item: pytest.Item) -> None:
        spec, folder = self.target.spec, Path(self.settings.regressions)
        report = BackendReport(backend=spec)

        def tell(event: Event) -> None:
            """As it goes, so that the controller has the findings even if this worker dies."""
            nonlocal report
            item.config.stash[LINK].record(
                item.nodeid, msgspec.msgpack.encode(encodable((spec, event)))
            )
            report = report.after(event)

        tell(Busy("reading its settings"))
        try:
            (job,) = load_jobs(self.settings, [self.target], self.required)
            require_writable(folder)
            ledger = load_ledger(folder)
        except UsageError as error:
            tell(Errored(str(error)))
        else:
            shard = f"@{job.stream}" * (job.stream != "1")
            run_job(replace(job, stream=self.stream + shard), ledger, tell)
        item.user_properties += [
            ("seed", self.settings.seed),
            ("scenarios", report.scenarios),
            ("status", report.status),
            ("not_tested", printable(report.not_tested())),
        ]
        if report.status == "skipped":
            pytest.skip(printable(f"{spec}: {report.skipped}"))
        if report.status != "clean":
            texts = [*map(finding_text, report.findings), summary_text([report])]
            raise failed("\n\n".join(texts))
        for warning in report.warnings():
            warnings.warn(printable(f"pagefuzz: {spec}: {warning}"), stacklevel=1)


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
        try:
            with Worker(self.target, self.settings.timeout) as worker:
                result = replay(worker, self.fixture, self.path, load_ledger(folder))
        except Unavailable as reason:
            if self.required:
                raise failed(reason.of(spec)) from None
            pytest.skip(printable(f"{spec}: {reason}"))
        except (UsageError, ToolError) as error:
            raise failed(str(error)) from None
        item.user_properties.append(("not_tested", printable(not_replayed(worker.info))))
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(printable(with_advice(result).detail))
        if result.outcome is Outcome.KNOWN:
            pytest.xfail(printable(result.detail))
        if result.outcome is not Outcome.PASSED:
            raise failed(replay_text(spec, path, self.fixture, result))
