"""The searches of one `pagefuzz fuzz`, with findings printed as they come."""

from collections.abc import Sequence
from functools import partial

from pagefuzz._cli.progress import Progress
from pagefuzz._errors import UsageError
from pagefuzz._report.text import finding_text, plural, printable
from pagefuzz._search.jobs import Job, plan_jobs, run_jobs
from pagefuzz._search.merging import Merger, stored_names, total
from pagefuzz._search.options import Options
from pagefuzz._search.producer import no_hypothesis_folder
from pagefuzz._search.results import BackendReport
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import why_absent
from pagefuzz.backends._registry import registered


class Searches:
    def __init__(self, named: Sequence[str], options: Options, ledger: Ledger) -> None:
        self.merger = Merger(options.regressions, stored_names(options.regressions))
        self._options, self._ledger, self._required = options, ledger, bool(named)
        self._unsearched = {spec: BackendReport(backend=spec) for spec in named or registered()}
        self._jobs: list[Job] = []
        self._progress = Progress()
        self._advice_by_path: dict[str, str | None] = {}

    def run(self, device: str | None, at_once: int) -> None:
        try:
            with self._progress, no_hypothesis_folder():
                targets = [Target(spec, device) for spec in self._unsearched]
                targets = [each for each in targets if self._required or self._loads(each)]
                self._jobs = plan_jobs(targets, self._options, at_once, self._required)
                if at_once > 1:
                    run_jobs(self._jobs, at_once, self._ledger, self._show_all)
                else:
                    for job in self._jobs:
                        job.run(self._ledger, partial(self._show_one, job))
                        self._show_one(job, "done")
        finally:
            for job in self._jobs:
                self.merger.update(job, job.report)

    def reports(self) -> list[BackendReport]:
        searched = {report.backend: report for report in self.merger.reports()}
        return list((self._unsearched | searched).values())

    def announce(self) -> None:
        """Prints what has changed in the findings since the last time."""
        findings = {finding.path: finding for finding in self.merger.findings()}
        for path, finding in findings.items():
            if path not in self._advice_by_path:
                self._progress.print(f"\n{finding_text(finding)}")
            elif finding.advice and finding.advice != self._advice_by_path[path]:
                self._progress.print(printable(f"\nAbout {path}: {finding.advice}"))
        for path in sorted(self._advice_by_path.keys() - findings.keys()):
            self._progress.print(printable(f"\nThat is a smaller case of {path}, and replaces it."))
        self._advice_by_path = {path: finding.advice for path, finding in findings.items()}

    def _loads(self, target: Target) -> bool:
        """One package's broken entry point must not keep the other backends from being checked."""
        self._progress.show(f"looking for {target.spec}")
        report = self._unsearched[target.spec]
        try:
            report.skipped = why_absent(target)
        except UsageError as error:
            report.error = str(error)
        return not (report.skipped or report.error)

    def _show_one(self, job: Job, activity: str) -> None:
        if self.merger.update(job, job.report):
            self.announce()
        self._progress.show(f"{_status(job.report, len(job.report.findings))}; {activity}")

    def _show_all(self, job: Job) -> None:
        if self.merger.update(job, job.report):
            self.announce()
        so_far = total(plural(len(self._jobs), "job"), (each.report for each in self._jobs))
        self._progress.show(_status(so_far, len(self._advice_by_path)))


def _status(report: BackendReport, findings: int) -> str:
    checked = f"{plural(report.scenarios, 'scenario')} in {report.seconds:.0f} s"
    return f"{report.backend}: {checked}, {plural(findings, 'finding')}"
