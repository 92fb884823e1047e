"""`pagefuzz backends --edges`"""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from pagefuzz._cli.backend_tables import table_text
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import UsageError
from pagefuzz._onboarding.edges import EdgeProbe, Outcome, Result
from pagefuzz._report.text import printable
from pagefuzz._store.ledger import Ledger, load_ledger
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.process import call
from pagefuzz._worker.worker import Worker

_NOT_PASSED_ON = "the adapter never reads this option, so this says nothing about its library"


def run(specs: list[str], arguments: Namespace) -> Exit:
    settings, exits = arguments.settings, []
    ledger = load_ledger(Path(settings.regressions))
    with Progress() as progress:
        for spec in specs:
            progress.show(f"{spec}: starting")
            try:
                with Worker(Target(spec, settings.device), settings.timeout) as worker:
                    if worker.info.supports.indexer:
                        raise Unavailable("an indexer's edges are not probed")
                    exits.append(_probe(worker, ledger, arguments.axes, progress))
            except Unavailable as reason:
                if arguments.backend:
                    raise UsageError(reason.of(spec)) from None
                progress.print(printable(f"{spec}: skipped: {reason}"))
    if set(exits) <= {Exit.ERROR}:
        raise UsageError("no backend was probed")
    if arguments.backend and Exit.ERROR in exits:
        raise UsageError("a backend that was named could not be probed")
    return Exit.FINDING if Exit.FINDING in exits else Exit.CLEAN


def _probe(worker: Worker, ledger: Ledger, compiles: list[str], progress: Progress) -> Exit:
    info, probe = worker.info, EdgeProbe(worker, ledger, compiles)
    title = " ".join(filter(None, [info.name, info.version, "on", info.device_name]))
    worker.on_compile = lambda what: progress.show(f"{info.name}: compiling or loading: {what}")
    inside = probe.inside()
    if inside.result is not Result.WORKS:
        heading = f"{title}: not probed, since a plain case inside its declaration must pass first"
        progress.print(printable(f"\n{heading}\n  {inside.result.value}: {inside.detail}\n"))
        unchecked = inside.result in (Result.NOT_TRIED, Result.REFUSED)
        return Exit.ERROR if unchecked else Exit.FINDING
    worker.keep_spares(1)
    names = call(f"read {info.name}", "pagefuzz._worker.reads:names_read", worker.target)
    outcomes = {}
    for edge in probe.edges(names):
        progress.show(f"{info.name}: {edge.what}")
        outcomes[edge.what] = probe.outside(edge, names)
    heading = printable(f"{title}: inside its declaration, {inside.detail} passed")
    progress.print(f"\n{heading}\n{_table(outcomes)}\n")
    return Exit.CLEAN


def _table(outcomes: Mapping[str, Outcome]) -> str:
    """Edges that end alike share a row."""
    alike: dict[Outcome, list[str]] = {}
    for what, outcome in sorted(outcomes.items(), key=lambda item: item[1].rank):
        alike.setdefault(outcome, []).append(what)
    rows = [
        (
            result.value,
            "\n".join(edges),
            _NOT_PASSED_ON if result is Result.NOT_PASSED_ON else detail,
        )
        for (result, detail), edges in alike.items()
    ]
    return table_text(["result", "just outside", "detail"], rows, unbroken=2)
