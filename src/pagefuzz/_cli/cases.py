"""What the commands that take a fixture or an incident have in common."""

from dataclasses import replace
from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._report.text import command, printable
from pagefuzz._store.fixture import Fixture, model_notes
from pagefuzz._triage.replay import Outcome, Replayed
from pagefuzz.backends._registry import is_registered

_ABOUT_NEGATIVE_ENTRIES = (
    '. If its kernel is given -1 entries, declare tolerates=["negative_entries"]; '
    'if not, set filler to "free" in the file'
)


def own_backend(path: Path, fixture: Fixture, verb: str) -> str:
    """A fixture is data, so code that it names runs only if the user has named it too."""
    if fixture.backend is None:
        raise UsageError(f"{path} names no backend; give one with --backend")
    if not is_registered(fixture.backend):
        raise UsageError(
            f"{path} names {fixture.backend}, which is not a registered backend. "
            f"If you trust that code, run: {command(verb, str(path), fixture.backend)}"
        )
    return fixture.backend


def print_model_notes(path: Path) -> None:
    for note in model_notes(path):
        print(printable(f"{path}: {note}"))


def with_advice(result: Replayed) -> Replayed:
    """An engine's page table often ends in -1 entries that its kernel is never given."""
    if result.outcome is Outcome.SKIPPED and result.detail.endswith("negative_entries"):
        return replace(result, detail=result.detail + _ABOUT_NEGATIVE_ENTRIES)
    return result
