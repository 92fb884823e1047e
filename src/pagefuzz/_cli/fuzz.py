"""`pagefuzz fuzz`"""

from argparse import Namespace
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._cli.cases import own_backend
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.model_table import model_table
from pagefuzz._cli.progress import Progress
from pagefuzz._config import with_checked_tables
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.files import require_writable_results, save_results
from pagefuzz._report.text import finding_text, plural, printable, summary_text
from pagefuzz._search.events import Busy, Errored, Event, Found, Skipped
from pagefuzz._search.job import Job, load_jobs
from pagefuzz._search.jobs import run_jobs, shared_out
from pagefuzz._search.merging import Merger, stored_names
from pagefuzz._search.model import declared_fit
from pagefuzz._search.report import BackendReport
from pagefuzz._search.sweep import Sweep
from pagefuzz._settings import Settings
from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import load_ledger
from pagefuzz._worker.gpu_slots import gpus
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker
from pagefuzz.backends._registry import registered


def run(arguments: Namespace) -> Exit:
    settings = with_checked_tables(arguments.settings, Path())
    named, folder = _named(settings, bool(arguments.backends)), Path(settings.regressions)
    ledger = load_ledger(folder)
    require_writable_results(settings)
    targets = [Target(spec, settings.device) for spec in named or registered()]
    jobs = load_jobs(settings, targets, required=bool(named))
    if settings.device == "cuda" and not gpus():
        raise UsageError("--device cuda: torch sees no CUDA GPU on this machine")

    sweep = Sweep(Path(settings.sweep)) if settings.sweep else None
    merger = Merger(folder, stored_names(folder))
    for target in targets:
        merger.record(target, target.spec, Busy("waiting"))
    printer, stopped = _Printer(merger, settings.jobs), None
    try:
        print(f"seed {settings.seed}", flush=True)
        with printer.progress:
            jobs = [job for job in jobs if job.required or _loads(job, printer)]
            run = partial(run_jobs, at_once=settings.jobs, ledger=ledger, merger=merger)
            if sweep:
                has_stopped = sweep.run(jobs, run, merger, printer.show)
            else:
                has_stopped = run(shared_out(jobs, settings.jobs), on_event=printer.show)
            stopped = Exit.FINDING if has_stopped else None
    except KeyboardInterrupt:
        stopped = Exit.INTERRUPTED
    except BrokenPipeError:
        stopped = Exit.ERROR
    return _conclude(settings, printer, stopped)


def _named(settings: Settings, by_flag: bool) -> list[str]:
    named = list(dict.fromkeys(map(checked_spec, settings.backends)))
    if settings.around and not by_flag:
        path = Path(settings.around)
        if (case := load_fixture(path)).backend:
            return [own_backend(path, case, "fuzz --around", named)]
    return named


class _Printer:
    """Shows progress, and findings as they come."""

    def __init__(self, merger: Merger, at_once: int) -> None:
        self.merger, self.progress, self._at_once = merger, Progress(), at_once
        self._advice_by_path: dict[str, str | None] = {}

    def show(self, job: Job, event: Event) -> None:
        if isinstance(event, Found):
            self.announce()
        name, totals = job.target.spec, self.merger.totals
        checked, seconds = totals[name].scenarios, totals[name].seconds
        if self._at_once > 1:
            name = plural(self._at_once, "job")
            checked = sum(total.scenarios for total in totals.values())
            seconds = max(total.seconds for total in totals.values())
        activity = event.activity if isinstance(event, Busy) else "searching"
        self.progress.show(
            f"{name}: {plural(checked, 'scenario')} in {seconds:.0f} s, "
            f"{plural(len(self._advice_by_path), 'finding')}; {activity}"
        )

    def announce(self) -> None:
        """Prints what has changed in the findings since the last time."""
        findings = {finding.path: finding for finding in self.merger.findings()}
        for path, finding in findings.items():
            if path not in self._advice_by_path:
                self.progress.print(f"\n{finding_text(finding)}")
            elif finding.advice and finding.advice != self._advice_by_path[path]:
                self.progress.print(printable(f"\nAbout {path}: {finding.advice}"))
        for path in sorted(self._advice_by_path.keys() - findings.keys()):
            self.progress.print(printable(f"\nThat is a smaller case of {path}, and replaces it."))
        self._advice_by_path = {path: finding.advice for path, finding in findings.items()}


def _loads(job: Job, printer: _Printer) -> bool:
    """Only backends that can run get a share of the time. A broken one must not stop the rest."""
    target = job.target
    printer.progress.show(f"looking for {target.spec}")
    try:
        with Worker(target) as worker:
            if job.model:
                declared_fit(job, worker.info.supports)
        return True
    except Unavailable as reason:
        printer.merger.record(target, target.spec, Skipped(str(reason)))
    except (UsageError, ToolError) as error:
        printer.merger.record(target, target.spec, Errored(str(error)))
    return False


def _conclude(settings: Settings, printer: _Printer, stopped: Exit | None) -> Exit:
    """Files come first, since the reader of the output may be gone."""
    reports, problems = printer.merger.reports(), list[str]()
    if stopped:
        cause = "stopped at its first finding" if stopped is Exit.FINDING else "was interrupted"

        def had_no_turn(report: BackendReport) -> bool:
            # One that had started when the run was interrupted may have hung in its first call.
            return not (report.scenarios if stopped is Exit.FINDING else report.device)

        reports = [
            replace(each, skipped=f"the run {cause}")
            if each.status == "inconclusive" and had_no_turn(each)
            else each
            for each in reports
        ]
    elif all(report.skipped for report in reports):
        problems.append("nothing was checked, since every backend was skipped")

    def status() -> Exit:
        return Exit.ERROR if problems else _status(reports, stopped)

    save_results(settings, printer.merger, reports, problems, status)
    printer.announce()
    print(f"\n{summary_text(reports)}", flush=True)
    if settings.model and len(reports) > 1:
        print(f"\n{model_table(reports)}", flush=True)
    if problems:
        raise UsageError("\n".join(problems))
    return status()


def _status(reports: list[BackendReport], stopped: Exit | None) -> Exit:
    statuses = {report.status for report in reports}
    if stopped is Exit.FINDING:
        # The other searches were cut short on purpose.
        return Exit.ERROR if "error" in statuses else stopped
    if stopped or statuses & {"error", "inconclusive"}:
        return stopped or Exit.ERROR
    return Exit.FINDING if "findings" in statuses else Exit.CLEAN
