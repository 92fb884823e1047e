"""`pagefuzz shrink`"""

import shlex
from argparse import Namespace
from pathlib import Path

from pagefuzz._cli.cases import own_backend, print_model_notes, with_advice
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import UsageError
from pagefuzz._report.text import finding_text, printable
from pagefuzz._store.files import require_writable
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import Ledger, ledger_folder_of, load_ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.investigation import Case, Investigation
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._verdict import PROTOCOL
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario._simple import one_step


def run(arguments: Namespace) -> Exit:
    path: Path = arguments.path
    fixture = load_fixture(path)
    named = arguments.backend and checked_spec(arguments.backend)
    spec = named or own_backend(path, fixture, "shrink")
    folder = ledger_folder_of(path)
    folders = dict.fromkeys((folder, arguments.regressions.resolve()))
    ledger = Ledger(defects=tuple(each for f in folders for each in load_ledger(f).defects))
    require_writable(arguments.regressions)
    print_model_notes(path)

    target, findings = Target(spec, arguments.device), list[Finding]()
    try:
        with Progress() as progress, Worker(target, arguments.timeout) as worker:
            worker.on_compile = lambda what: progress.show(f"{spec}: compiling or loading: {what}")
            if seen := _first_run(worker, fixture, path, ledger, folder):
                progress.show(f"{spec}: shrinking a failed `{seen.failure.check}` check")
                _shrink(worker, seen, ledger, FindingStore(arguments.regressions, findings))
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


def _first_run(
    worker: Worker, fixture: Fixture, path: Path, ledger: Ledger, folder: Path
) -> Case | None:
    result, name = replay(worker, fixture, path, ledger, folder), worker.info.name
    if result.outcome is Outcome.SKIPPED:
        raise UsageError(f"{path} was not run on {name}: {with_advice(result).detail}")
    if result.failure is None:
        return None
    if result.failure.origin == PROTOCOL:
        raise UsageError(f"{name} does not follow the adapter protocol: {result.failure.message}")
    return Case(fixture.scenario, result.failure, fixture.preceded_by)


def _shrink(worker: Worker, seen: Case, ledger: Ledger, casebook: FindingStore) -> None:
    """The finding is in the casebook from the start, so that an interrupt loses nothing."""
    info, defects = worker.info, ledger.for_backend(worker.info)
    met = [defect for defect in defects if defect.steps_hit(seen.scenario)]
    finding = Finding(path=casebook.write(seen.as_fixture(info)), fixture=seen.as_fixture(info))
    casebook.add(finding)

    def save(case: Case) -> None:
        previous, fixture = finding.path, case.as_fixture(info)
        finding.path, finding.fixture = casebook.write(fixture), fixture
        casebook.discard(previous)

    # Keeps the case from turning into a known defect that it did not show as given.
    shown = [each for each in met if each.covers(seen.failure) or not each.harms_nothing_else]
    steering = KnownDefects([defect for defect in defects if defect not in shown], {})
    simplest = one_step(info.supports)
    usual_seconds = 0.0
    if seen.failure.check == "hang" and not steering.is_off_limits(simplest):
        verdict = worker.run(simplest)
        usual_seconds = 0.0 if verdict.failures else verdict.backend_seconds
    investigation = Investigation(
        worker, info.supports, steering, lambda scenario, failure: False, usual_seconds
    )
    save(investigation.run(seen, save))
    if known := [defect.id for defect in met if defect.steps_hit(finding.fixture.scenario)]:
        finding.advice = f"It meets the condition of a known defect: {', '.join(known)}."
