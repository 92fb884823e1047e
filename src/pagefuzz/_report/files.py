"""The files that a run leaves: its fixtures, the HTML page and the JSON."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._logs import encodable
from pagefuzz._report.html import render
from pagefuzz._search.merging import Merger
from pagefuzz._search.report import BackendReport
from pagefuzz._settings import Settings
from pagefuzz._store.files import require_writable, require_writable_file, write_atomically


def require_writable_results(settings: Settings) -> None:
    """Call it before the run, not when there are results to lose."""
    require_writable(Path(settings.regressions))
    for file in filter(None, (settings.json, settings.report)):
        require_writable_file(Path(file))


def save_results(
    settings: Settings,
    merger: Merger,
    reports: Sequence[BackendReport],
    problems: list[str],
    exit_status: Callable[[], int],
) -> None:
    """A file that cannot be written adds to `problems`, and keeps no other from being written."""
    with noting(problems):
        merger.finish()
    with noting(problems):
        if settings.report:
            write_atomically(Path(settings.report), render(reports, settings.seed or 0))
    with noting(problems):
        if settings.json:
            head = {"format": 1, "seed": settings.seed, "exit": int(exit_status())}
            write_json(Path(settings.json), head | {"backends": [r.as_json() for r in reports]})


def write_json(path: Path, results: object) -> None:
    compact = msgspec.json.encode(encodable(results))
    write_atomically(path, msgspec.json.format(compact).decode() + "\n")


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        problems.append(str(error))
