"""The controller's view of all searches: duplicates folded, fixtures saved, and a summary."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._pytest.settings import settings_of
from pagefuzz._report.html import render
from pagefuzz._report.text import finding_text, printable, summary_text
from pagefuzz._search.merging import Merger
from pagefuzz._search.results import BackendReport, Finding
from pagefuzz._store.files import write_atomically


class SearchResult(msgspec.Struct):
    report: BackendReport
    # The files in the regressions folder when this search began.
    stored: list[str]


class Outcomes:
    def __init__(self, config: pytest.Config) -> None:
        self.settings, self.started_in = settings_of(config), config.invocation_params.dir
        self.merger = Merger(Path(self.settings.regressions))
        self.problems: list[str] = []

    def add(self, test: pytest.TestReport, encoded: str) -> None:
        result = msgspec.json.decode(encoded, type=SearchResult)
        try:
            folded = self.merger.add(result.report, result.stored)
        except UsageError as error:
            self.problems.append(str(error))
            return
        if folded:
            texts = [self._text(finding, is_new) for finding, is_new in folded]
            test.longrepr = "\n\n".join(filter(None, [*texts, result.report.problem()]))

    def finish(self, session: pytest.Session) -> None:
        reports = self.merger.reports()
        if reports and all(report.skipped for report in reports):
            self.problems.append("nothing was fuzzed, since every backend was skipped")
        if self.settings.report:
            try:
                write_atomically(
                    Path(self.settings.report), render(reports, self.settings.seed or 0)
                )
            except UsageError as error:
                self.problems.append(str(error))
        if self.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def summary(self) -> str:
        lines = [f"seed {self.settings.seed}", summary_text(self.merger.reports()), *self.problems]
        return printable("\n".join(lines))

    def _text(self, finding: Finding, is_new: bool) -> str:
        path = Path(finding.path)
        shown = path.relative_to(self.started_in) if path.is_relative_to(self.started_in) else path
        if is_new:
            return finding_text(replace(finding, path=str(shown)))
        return printable(f"{finding.fixture.backend}: the same defect as {shown}")
