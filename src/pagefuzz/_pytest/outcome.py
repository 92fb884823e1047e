"""The controller's view of all searches: duplicates merged, fixtures saved, and a summary."""

from collections.abc import Collection, Hashable
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pagefuzz._pytest.settings import from_root, settings_of
from pagefuzz._report.files import noting, save_results
from pagefuzz._report.text import finding_text, printable, summary_text
from pagefuzz._search.events import Event
from pagefuzz._search.merging import Merger
from pagefuzz._search.report import BackendReport
from pagefuzz._triage.finding import Finding

_EVENTS = msgspec.msgpack.Decoder(tuple[str, Event])


class Outcomes:
    def __init__(self, config: pytest.Config, stored: Collection[str]) -> None:
        self._config, self._settings = config, settings_of(config)
        self._merger = Merger(Path(self._settings.regressions), stored)
        self._has_fixtures = bool(stored)
        self.searches = self._merger.searches
        # Each with what its text says besides the findings.
        self._failed_tests: dict[Hashable, tuple[pytest.TestReport, str]] = {}
        self.problems: list[str] = []

    def record(self, search: Hashable, encoded: bytes) -> None:
        self._merger.record(search, *_EVENTS.decode(encoded))

    def conclude(self, search: Hashable, test: pytest.TestReport) -> None:
        """Call it before JUnit takes the test's text."""
        with noting(self.problems):
            self._merger.save()
        if test.failed and (report := self.searches[search]).findings:
            rest = summary_text([report]) if test.when == "call" else test.longreprtext
            self._failed_tests[search] = (test, rest)
            self._rewrite(search)

    def finish(self, session: pytest.Session) -> None:
        def exit_status() -> int:
            if self.problems and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            return session.exitstatus

        # A later search may have found a smaller case.
        for search in self._failed_tests:
            self._rewrite(search)
        if reports := self._reports():
            if all(report.skipped for report in reports):
                self.problems.append("nothing was fuzzed, since every backend was skipped")
            save_results(self._settings, self._merger, reports, self.problems, exit_status)
        exit_status()

    def summary(self) -> str:
        reports, root = self._reports(), self._config.rootpath
        unfinished = [
            f"{finding_text(self._shown(finding))}\n"
            for search in self.searches
            for finding, is_own in self._merger.findings_of(search)
            if is_own and search not in self._failed_tests
        ]
        lines = (
            [*unfinished, f"seed {self._settings.seed}", summary_text(reports)] if reports else []
        )
        if not self._has_fixtures:
            folder = from_root(Path(self._settings.regressions), self._config)
            lines.append(f"no fixtures were there to replay in {folder}")
        if self._merger.findings() and root != self._config.invocation_params.dir:
            lines.append(f"paths and commands start from {root}")
        return printable("\n".join([*lines, *dict.fromkeys(self.problems)]))

    def _reports(self) -> list[BackendReport]:
        return [
            replace(report, findings=list(map(self._shown, report.findings)))
            for report in self._merger.reports()
        ]

    def _shown(self, finding: Finding) -> Finding:
        return replace(finding, path=str(from_root(Path(finding.path), self._config)))

    def _rewrite(self, search: Hashable) -> None:
        test, rest = self._failed_tests[search]
        texts = [
            finding_text(shown)
            if is_own
            else f"{shown.fixture.backend}: the same defect as {shown.path}"
            for finding, is_own in self._merger.findings_of(search)
            for shown in [self._shown(finding)]
        ]
        test.longrepr = printable("\n\n".join(filter(None, [*texts, rest])))
