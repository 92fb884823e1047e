"""`pagefuzz shrink`"""

from argparse import Namespace
from pathlib import Path

from pagefuzz._cli.cases import as_it_fails, opened_case
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._report.text import command, finding_text, printable
from pagefuzz._store.files import require_writable
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.case import Case
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.triage import Triage


def run(arguments: Namespace) -> Exit:
    path, regressions = arguments.path, Path(arguments.settings.regressions)
    ledger, findings = load_ledger(ledger_folder_of(path), regressions), list[Finding]()
    require_writable(regressions)
    try:
        with opened_case(arguments) as (fixture, worker), Progress() as progress:
            spec = worker.info.name
            worker.on_compile = lambda what: progress.show(f"{spec}: compiling or loading: {what}")
            fixture = as_it_fails(worker, fixture, path, ledger)
            if failure := fixture.failure:
                known = KnownDefects(worker, ledger)
                store = FindingStore(regressions, findings)
                triage = Triage(worker, known, store, lambda what: progress.show(f"{spec}: {what}"))
                triage.shrink(Case(fixture.scenario, failure, fixture.preceded_by))
    finally:
        for finding in findings:
            print(finding_text(finding))
    if failure:
        return Exit.FINDING
    search = command("fuzz --around", str(path), spec, names_any_backend=True)
    print(printable(f"{path} passes on {spec}, so there is nothing to shrink."))
    print(printable(f"To try other data and batches near it: {search}"))
    return Exit.CLEAN
