"""`pagefuzz engine`, and `pagefuzz replay` of the workloads that it saves."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._engines.fixture import load_workload
from pagefuzz._engines.protocol import ENGINES
from pagefuzz._engines.replay import replay_workload
from pagefuzz._engines.search import EngineReport, EngineSearch
from pagefuzz._engines.session import Session, checked_engine
from pagefuzz._engines.text import as_json, finding_text, replay_command, summary_text
from pagefuzz._engines.triage import EngineFinding
from pagefuzz._errors import UsageError
from pagefuzz._report.files import write_json
from pagefuzz._report.text import plural, printable
from pagefuzz._settings import Settings
from pagefuzz._store.files import require_writable_file
from pagefuzz._store.ledger import load_ledger
from pagefuzz._triage.replay import Outcome
from pagefuzz._worker.messages import Unavailable

_EXITS = {"clean": Exit.CLEAN, "findings": Exit.FINDING}


def run(arguments: Namespace) -> Exit:
    settings, spec = arguments.settings, checked_engine(arguments.engine)
    if settings.json:
        require_writable_file(Path(settings.json))
    ledger = load_ledger(Path(settings.regressions))
    print(f"seed {settings.seed}", flush=True)
    try:
        with Session(spec, arguments.engine_flags, settings.timeout, ledger=ledger) as session:
            search = EngineSearch(session, settings, draws_flags=not arguments.engine_flags)
            _follow(search, settings)
    except Unavailable as reason:
        raise UsageError(reason.of(spec)) from None
    return _EXITS.get(search.report.status, Exit.ERROR)


def _follow(search: EngineSearch, settings: Settings) -> None:
    report, shown = search.report, list[EngineFinding]()

    def tell(activity: str) -> None:
        counts = f"{plural(report.tokens, 'token')} in {report.seconds:.0f} s"
        progress.show(f"{report.engine}: {counts}, {plural(len(shown), 'finding')}; {activity}")

    try:
        with Progress() as progress:
            for finding in search.run(tell):
                shown.append(finding)
                progress.print(f"\n{finding_text(finding)}")
    finally:
        # A run that is cut short still tells what it found.
        if report.workloads:
            _conclude(report, settings, report.findings[len(shown) :])


def _conclude(report: EngineReport, settings: Settings, unshown: Sequence[EngineFinding]) -> None:
    if settings.json:
        write_json(Path(settings.json), {"format": 1, "seed": settings.seed} | as_json(report))
    for finding in unshown:
        print(f"\n{finding_text(finding)}")
    print(f"\n{summary_text(report)}", flush=True)


def replay_on_engine(path: Path, named: str | None, timeout: float) -> Outcome:
    fixture = load_workload(path)
    if not named and fixture.engine not in ENGINES:
        raise UsageError(
            f"{path} names {fixture.engine}, which is not a registered engine. "
            f"If you trust that code, run: {replay_command(fixture, str(path))}"
        )
    spec = checked_engine(named or fixture.engine)
    try:
        result = replay_workload(spec, fixture, path, timeout)
    except Unavailable as reason:
        if named:
            raise UsageError(reason.of(spec)) from None
        print(printable(f"{path} on {spec}: skipped ({reason})"), flush=True)
        return Outcome.SKIPPED
    details = {Outcome.FAILED: f"\n{result.detail}\n", Outcome.KNOWN: f" ({result.detail})"}
    text = result.outcome.value + details.get(result.outcome, "")
    print(printable(f"{path} on {spec}: {text}"), flush=True)
    return result.outcome
