"""`pagefuzz compare`"""

import shutil
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import cast

from msgspec.structs import asdict

from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._compare.changes import Changes
from pagefuzz._compare.comparison import Comparison
from pagefuzz._compare.remote import RemoteWorker
from pagefuzz._compare.text import changes_text
from pagefuzz._config import with_checked_tables
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.files import require_writable_results, write_json
from pagefuzz._report.text import plural
from pagefuzz._search.events import Errored, Finished
from pagefuzz._search.job import Job, load_jobs
from pagefuzz._search.report import BackendReport
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import load_ledger
from pagefuzz._worker.gpu_slots import gpus, slots
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker

_EXITS = {"clean": Exit.CLEAN, "broke": Exit.FINDING}


def run(arguments: Namespace) -> Exit:
    settings = with_checked_tables(arguments.settings, Path())
    specs = [checked_spec(each) for each in (arguments.old, arguments.new or arguments.old)]
    pythons = [each and _interpreter(each) for each in (arguments.old_python, arguments.new_python)]
    if specs[0] == specs[1] and pythons[0] == pythons[1]:
        raise UsageError("both sides are the same; name two backends, or give --old-python")
    if settings.device != "cpu" and len(slots(gpus())) == 1:
        raise UsageError("this GPU has room for one backend at a time, and a comparison needs two")
    ledger = load_ledger(Path(settings.regressions))
    require_writable_results(settings)
    # With one adapter, the sides differ only in what they have installed.
    is_one = specs[0] == specs[1]
    targets = [Target(x, settings.device, digests=True, installed_first=is_one) for x in specs]
    (job,) = load_jobs(settings, targets[1:], required=True)

    print(f"seed {settings.seed}", flush=True)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress())
        old, new = (
            stack.enter_context(closing(_started(*side, settings.timeout)))
            for side in zip(("old", "new"), targets, pythons, strict=True)
        )
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pagefuzz-")))
        try:
            comparison = Comparison(old, new, job, ledger, scratch, progress.show)
        except Unavailable as reason:
            raise UsageError(f"of what both backends take, {reason}") from None
        report, is_interrupted = _compared(comparison, job, progress)
    for finding in report.findings if pythons[1] else ():
        where = f"It broke under {pythons[1]}, so replay it in that environment."
        finding.advice = "\n".join(filter(None, (finding.advice, where)))
    changes = comparison.changes(report, pythons)
    status = Exit.INTERRUPTED if is_interrupted else _EXITS.get(changes.status, Exit.ERROR)
    try:
        _write(settings, changes, status)
    finally:
        print(f"\n{changes_text(changes, ledger)}")
    return status


def _interpreter(given: str) -> Path:
    """Not resolved, since an environment's `python` is a link out of it."""
    found = shutil.which(given) or shutil.which(Path(given, "bin", "python"))
    if not found:
        raise UsageError(f"{given}: it is not a Python interpreter or a virtual environment")
    return Path(found).absolute()


def _started(side: str, target: Target, python: Path | None, timeout: float) -> Worker:
    try:
        return (
            cast(Worker, RemoteWorker(python, target, timeout))
            if python
            else Worker(target, timeout)
        )
    except Unavailable as reason:
        raise UsageError(f"{side} side: {target.spec} cannot run there: {reason}") from None
    except (UsageError, ToolError) as error:
        raise UsageError(f"{side} side: {error}") from None


def _compared(comparison: Comparison, job: Job, progress: Progress) -> tuple[BackendReport, bool]:
    """Also returns whether it was interrupted. Whatever was found until then is kept."""
    report = BackendReport(backend=job.target.spec, unfinished=1, min_scenarios=job.min_scenarios)
    is_interrupted = False
    try:
        for event in comparison:
            report = report.after(event)
            compared = plural(report.scenarios, "scenario")
            progress.show(f"{compared} in {report.seconds:.0f} s; {len(report.findings)} broke")
        comparison.settle()
        report = report.after(Finished())
    except (Unavailable, UsageError, ToolError) as error:
        report = report.after(Errored(str(error)))
    except KeyboardInterrupt:
        is_interrupted = True
    return report.after(comparison.found()), is_interrupted


def _write(settings: Settings, changes: Changes, status: Exit) -> None:
    if settings.json:
        head = {"format": 1, "seed": settings.seed, "exit": int(status), "status": changes.status}
        results = asdict(changes) | {"broke": changes.report.findings}
        del results["report"]
        compared = changes.report.as_json()
        results["compared"] = {k: v for k, v in compared.items() if k not in ("findings", "status")}
        for group in (changes.fixed, changes.both):
            for finding in group.findings:
                finding.path = ""
        write_json(Path(settings.json), head | results)
