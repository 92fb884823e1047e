"""What the commands that take a fixture or an incident have in common."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._report.text import command, printable, with_advice
from pagefuzz._store.fixture import Fixture, load_fixture, model_notes
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._verdict import PROTOCOL
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker
from pagefuzz.backends._registry import is_registered


@contextmanager
def opened_case(arguments: Namespace) -> Iterator[tuple[Fixture, Worker]]:
    """The file that `shrink` or `repro` was given, and the backend to run it on."""
    path, settings = arguments.path, arguments.settings
    fixture = load_fixture(path)
    named = arguments.backend and checked_spec(arguments.backend)
    spec = named or own_backend(path, fixture, arguments.command, settings.backends)
    print_model_notes(path)
    try:
        with Worker(Target(spec, settings.device), settings.timeout) as worker:
            yield fixture, worker
    except Unavailable as reason:
        raise UsageError(reason.of(spec)) from None


def as_it_fails(worker: Worker, fixture: Fixture, path: Path, ledger: Ledger) -> Fixture:
    """With its failure here, whatever the file recorded. It has none only if it ran and passed."""
    result, name = replay(worker, fixture, path, ledger), worker.info.name
    if result.outcome in (Outcome.SKIPPED, Outcome.UNJUDGED):
        raise UsageError(f"{path} was not run on {name}: {with_advice(result).detail}")
    if result.failure and result.failure.origin == PROTOCOL:
        raise UsageError(f"{name} does not follow the adapter protocol: {result.failure.message}")
    return replace(result.case or fixture, failure=result.failure)


def own_backend(path: Path, fixture: Fixture, verb: str, trusted: Iterable[str]) -> str:
    """A fixture is data, so code that it names runs only if the user has named it too."""
    if fixture.backend is None:
        raise UsageError(f"{path} names no backend; give one with --backend")
    if not (is_registered(fixture.backend) or fixture.backend in map(checked_spec, trusted)):
        raise UsageError(
            f"{path} names {fixture.backend}, which is not a registered backend. "
            f"If you trust that code, run: {command(verb, str(path), fixture.backend)}"
        )
    return fixture.backend


def print_model_notes(path: Path) -> None:
    for note in model_notes(path):
        print(printable(f"{path}: {note}"))
