"""The files that a command writes its results to."""

from pathlib import Path

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._store.files import require_writable, write_atomically


def require_writable_files(*files: Path | None) -> None:
    """Now, and not when there are results to lose."""
    for file in filter(None, files):
        if file.is_dir():
            raise UsageError(f"{file}: it is a folder, but a file is to be written")
        require_writable(file.parent)


def write_json(path: Path, results: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(results)).decode() + "\n")
