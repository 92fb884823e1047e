"""`pagefuzz shrink`"""

import shlex
from argparse import Namespace
from pathlib import Path

from pagefuzz._cli.cases import own_backend, print_model_notes
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import UsageError
from pagefuzz._report.text import finding_text, printable, with_advice
from pagefuzz._store.files import require_writable
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import Ledger, ledger_folder_of, load_ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.investigation import Case
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._triage.triage import Triage
from pagefuzz._verdict import PROTOCOL
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker


def run(arguments: Namespace) -> Exit:
    path, settings = Path(arguments.path), arguments.settings
    regressions = Path(settings.regressions)
    fixture = load_fixture(path)
    named = arguments.backend and checked_spec(arguments.backend)
    spec = named or own_backend(path, fixture, "shrink", settings.backends)
    ledger = load_ledger(ledger_folder_of(path), regressions)
    require_writable(regressions)
    print_model_notes(path)

    target, findings = Target(spec, settings.device), list[Finding]()
    try:
        with Progress() as progress, Worker(target, settings.timeout) as worker:
            worker.on_compile = lambda what: progress.show(f"{spec}: compiling or loading: {what}")
            if seen := _first_run(worker, fixture, path, ledger):
                known = KnownDefects(worker, ledger)
                store = FindingStore(regressions, findings)
                triage = Triage(worker, known, store, lambda what: progress.show(f"{spec}: {what}"))
                triage.shrink(seen)
    except Unavailable as reason:
        raise UsageError(f"{spec} cannot run here: {reason}") from None
    finally:
        for finding in findings:
            print(finding_text(finding))
    if findings:
        return Exit.FINDING
    search = ["pagefuzz", "fuzz", "--around", f"./{path}" if str(path)[0] == "-" else str(path)]
    search += ["--backend", f"./{spec}" if spec[0] == "-" else spec]
    print(printable(f"{path} passes on {spec}, so there is nothing to shrink."))
    print(printable(f"To try other data and batches near it: {shlex.join(search)}"))
    return Exit.CLEAN


def _first_run(worker: Worker, fixture: Fixture, path: Path, ledger: Ledger) -> Case | None:
    result, name = replay(worker, fixture, path, ledger), worker.info.name
    if result.outcome in (Outcome.SKIPPED, Outcome.UNJUDGED):
        raise UsageError(f"{path} was not run on {name}: {with_advice(result).detail}")
    if result.failure is None:
        return None
    if result.failure.origin == PROTOCOL:
        raise UsageError(f"{name} does not follow the adapter protocol: {result.failure.message}")
    return Case(fixture.scenario, result.failure, fixture.preceded_by)
