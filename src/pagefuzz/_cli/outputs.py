"""The files that a command writes its results to."""

from pathlib import Path

import msgspec

from pagefuzz._logs import encodable
from pagefuzz._store.files import require_writable_file, write_atomically


def require_writable_files(*files: Path | None) -> None:
    """Call it before the run, not when there are results to lose."""
    for file in filter(None, files):
        require_writable_file(file)


def write_json(path: Path, results: object) -> None:
    compact = msgspec.json.encode(encodable(results))
    write_atomically(path, msgspec.json.format(compact).decode() + "\n")
