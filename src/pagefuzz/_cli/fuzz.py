"""`pagefuzz fuzz`"""

import random
import tempfile
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
from hypothesis.configuration import set_hypothesis_home_dir

from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._cli.replay import own_backend
from pagefuzz._errors import UsageError
from pagefuzz._report.html import render
from pagefuzz._report.text import plural, printable, summary_text
from pagefuzz._search.fuzzing import fuzz_backend
from pagefuzz._search.jobs import Job, run_jobs
from pagefuzz._search.merging import Merger, total
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.files import require_writable, write_atomically
from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import Ledger, load_ledger
from pagefuzz._store.model_config import read_model
from pagefuzz._values import DEFAULT_SECONDS
from pagefuzz._worker.messages import Target
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import why_absent
from pagefuzz.backends._registry import registered


def run(arguments: Namespace) -> Exit:
    named = list(dict.fromkeys(map(checked_spec, arguments.backend)))
    ledger = load_ledger(arguments.regressions)
    _require_writable(arguments.regressions, arguments.json, arguments.report)
    options = _options(arguments)
    if arguments.around:
        case = load_fixture(arguments.around)
        options = replace(options, around=case.scenario)
        if case.backend and not named:
            named = [own_backend(arguments.around, case, "fuzz --around")]
    print(f"seed {options.seed}", flush=True)

    reports = [BackendReport(backend=spec) for spec in named or registered()]
    interrupted = False
    with Progress() as progress, tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)
        try:
            for report in reports if not named else ():
                progress.show(f"looking for {report.backend}")
                report.skipped = why_absent(Target(report.backend, arguments.device))
            search = _side_by_side if arguments.jobs > 1 else _one_by_one
            search(_Run(arguments, options, ledger, progress, home, reports))
        except KeyboardInterrupt:
            interrupted = True
            for report in reports:
                progress.announce(report.findings)
                if not (report.scenarios or report.findings):
                    report.skipped = report.skipped or "the run was interrupted"

    print(f"\n{summary_text(reports)}")
    status = Exit.INTERRUPTED if interrupted else exit_status(reports)
    if arguments.json:
        results = {"format": 1, "seed": options.seed, "exit": status.value, "backends": reports}
        write_atomically(arguments.json, msgspec.json.format(msgspec.json.encode(results)).decode())
    if arguments.report:
        write_atomically(arguments.report, render(reports, options.seed))
    if not interrupted and all(report.skipped for report in reports):
        raise UsageError("nothing was checked, since every backend was skipped")
    return status


def _options(arguments: Namespace) -> Options:
    model = read_model(arguments.model) if arguments.model else None
    for note in model.notes if model else ():
        print(printable(f"{arguments.model}: {note}"))
    return Options(
        seed=random.randrange(10**6) if arguments.seed is None else arguments.seed,
        seconds=arguments.time or (None if arguments.examples else DEFAULT_SECONDS),
        examples=arguments.examples,
        stream=arguments.shard,
        dtypes=arguments.dtype or ([model.dtype] if model and model.dtype else []),
        head_dims=arguments.head_dim,
        compiles=arguments.compile,
        timeout=arguments.timeout,
        regressions=arguments.regressions,
        huge_pools=True,
        model=model.layers if model else None,
    )


@dataclass(frozen=True)
class _Run:
    arguments: Namespace
    options: Options
    ledger: Ledger
    progress: Progress
    home: str
    reports: list[BackendReport]

    def runnable(self) -> list[BackendReport]:
        return [report for report in self.reports if not report.skipped]

    def target(self, report: BackendReport) -> Target:
        return Target(report.backend, self.arguments.device)

    def share(self, turns: int) -> Options:
        """The options of a search that is one of `turns` in a row."""
        return replace(self.options, seconds=self.options.seconds and self.options.seconds / turns)


def _one_by_one(run: _Run) -> None:
    def update(report: BackendReport, activity: str) -> None:
        run.progress.announce(report.findings)
        run.progress.show(f"{_status(report)}; {activity}")

    runnable = run.runnable()
    for report in runnable:
        fuzz_backend(
            run.target(report),
            run.share(len(runnable)),
            run.ledger,
            report,
            required=bool(run.arguments.backend),
            on_progress=partial(update, report),
        )
        update(report, "done")


def _side_by_side(run: _Run) -> None:
    runnable, at_once = run.runnable(), run.arguments.jobs
    count = -(-len(runnable) // at_once) * at_once
    jobs = []
    for index, report in enumerate(runnable):
        streams = len(range(index, count, len(runnable)))
        for stream in range(streams):
            options = run.share(count // at_once)
            examples = options.examples and -(-options.examples // streams)
            options = replace(options, stream=f"{options.stream}.{stream}", examples=examples)
            jobs.append(Job(run.target(report), options, bool(run.arguments.backend)))
    merger = Merger(run.options.regressions)
    stored = [path.name for path in run.options.regressions.glob("*")]

    def update(job: Job) -> None:
        if job.finished:
            run.progress.announce(finding for finding, _ in merger.add(job.report, stored))
        so_far = total(f"{len(jobs)} jobs", (each.report for each in jobs))
        so_far.findings = [finding for each in jobs for finding in each.report.findings]
        run.progress.show(_status(so_far))

    try:
        run_jobs(jobs, at_once, run.ledger, run.home, update)
    finally:
        merged = {report.backend: report for report in merger.reports()}
        run.reports[:] = [merged.get(report.backend, report) for report in run.reports]


def _status(report: BackendReport) -> str:
    checked = f"{plural(report.scenarios, 'scenario')} in {report.seconds:.0f} s"
    return f"{report.backend}: {checked}, {plural(len(report.findings), 'finding')}"


def exit_status(reports: list[BackendReport]) -> Exit:
    if any(report.problem() for report in reports) or all(report.skipped for report in reports):
        return Exit.ERROR
    return Exit.FINDING if any(report.findings for report in reports) else Exit.CLEAN


def _require_writable(folder: Path, *files: Path | None) -> None:
    """Now, and not when there is a finding to lose."""
    require_writable(folder)
    for file in filter(None, files):
        if file.is_dir():
            raise UsageError(f"{file}: it is a folder, but a file is to be written")
        require_writable(file.parent)
