"""`pagefuzz fuzz`"""

import random
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import msgspec
from hypothesis.configuration import set_hypothesis_home_dir

from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import UsageError
from pagefuzz._report.text import finding_text, plural, summary_text
from pagefuzz._search.fuzzing import fuzz_backend
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.files import blaming, write_atomically
from pagefuzz._store.ledger import load_ledger
from pagefuzz._values import DEFAULT_SECONDS
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker
from pagefuzz.backends._registry import registered


def run(arguments: Namespace) -> Exit:
    named = list(dict.fromkeys(map(checked_spec, arguments.backend)))
    ledger = load_ledger(arguments.regressions)
    _require_writable(arguments.regressions, arguments.json)
    options = Options(
        seed=random.randrange(10**6) if arguments.seed is None else arguments.seed,
        examples=arguments.examples,
        dtypes=arguments.dtype,
        head_dims=arguments.head_dim,
        compiles=arguments.compile,
        timeout=arguments.timeout,
        regressions=arguments.regressions,
        huge_pools=True,
    )
    reports = [BackendReport(backend=spec) for spec in named or registered()]
    print(f"seed {options.seed}", flush=True)
    interrupted = False
    with Progress() as progress, tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)
        printed: set[str] = set()

        def update(report: BackendReport, activity: str) -> None:
            for finding in report.findings:
                if finding.path not in printed:
                    printed.add(finding.path)
                    progress.print(f"\n{finding_text(finding)}")
            found = plural(len(report.findings), "finding")
            checked = f"{plural(report.scenarios, 'scenario')} in {report.seconds:.0f} s"
            progress.show(f"{report.backend}: {checked}, {found}; {activity}")

        try:
            for report in reports if not named else ():
                update(report, "looking for it")
                report.skipped = _why_absent(Target(report.backend, arguments.device))
            runnable = [report for report in reports if not report.skipped]
            if seconds := arguments.time or (None if arguments.examples else DEFAULT_SECONDS):
                options = replace(options, seconds=seconds / max(1, len(runnable)))
            for report in runnable:
                fuzz_backend(
                    Target(report.backend, arguments.device),
                    options,
                    ledger,
                    report,
                    required=bool(named),
                    on_progress=lambda activity, report=report: update(report, activity),  # type: ignore[misc]
                )
                update(report, "done")
        except KeyboardInterrupt:
            interrupted = True
            for report in reports:
                update(report, "interrupted")
                if not (report.scenarios or report.findings or report.error):
                    report.skipped = report.skipped or "the run was interrupted"

    print(f"\n{summary_text(reports)}")
    status = Exit.INTERRUPTED if interrupted else exit_status(reports)
    if arguments.json:
        results = {"format": 1, "seed": options.seed, "exit": status.value, "backends": reports}
        write_atomically(arguments.json, msgspec.json.format(msgspec.json.encode(results)).decode())
    if not interrupted and all(report.skipped for report in reports):
        raise UsageError("nothing was checked, since every backend was skipped")
    return status


def exit_status(reports: list[BackendReport]) -> Exit:
    if any(report.problem() for report in reports) or all(report.skipped for report in reports):
        return Exit.ERROR
    return Exit.FINDING if any(report.findings for report in reports) else Exit.CLEAN


def _why_absent(target: Target) -> str | None:
    try:
        Worker(target).close()
    except Unavailable as reason:
        return str(reason)
    return None


def _require_writable(folder: Path, *files: Path | None) -> None:
    """Now, and not when there is a finding to lose."""
    for file in filter(None, files):
        if file.is_dir():
            raise UsageError(f"{file}: it is a folder, but a file is to be written")
    for path in (folder, *(file.parent for file in files if file)):
        with blaming(path):
            nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
            tempfile.TemporaryFile(dir=nearest).close()
