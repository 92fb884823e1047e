"""Fuzzes one backend from start to report. The command line and pytest both come through here."""

from collections.abc import Callable

from pagefuzz._errors import UsageError
from pagefuzz._search.campaign import Campaign
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker


def fuzz_backend(
    target: Target,
    options: Options,
    ledger: Ledger,
    report: BackendReport,
    *,
    required: bool,
    on_progress: Callable[[str], None] = lambda activity: None,
) -> None:
    """Fills `report` as it goes, so that an interrupted run still has one."""
    on_progress("starting")
    try:
        with Worker(target, options.timeout) as worker:
            Campaign(worker, options, ledger, report, on_progress).run()
    except Unavailable as reason:
        if required:
            report.error = f"{target.spec} cannot run here: {reason}"
        else:
            report.skipped = str(reason)
    except UsageError as error:
        report.error = str(error)
