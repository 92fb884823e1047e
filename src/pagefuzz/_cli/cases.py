"""What the commands that take a fixture or an incident have in common."""

from collections.abc import Iterable
from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._report.text import command, printable
from pagefuzz._store.fixture import Fixture, model_notes
from pagefuzz._worker.specs import checked_spec
from pagefuzz.backends._registry import is_registered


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
