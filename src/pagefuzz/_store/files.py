"""Reading users' files with errors that name the cause, and writing ours whole or not at all."""

import json
import os
import tempfile
import tomllib
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pagefuzz._errors import BadField, UsageError

MAX_FILE_BYTES = 2**28


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except BadField as error:
        raise UsageError(f"{path}: {error}") from None


def read_table(path: Path) -> dict[str, Any]:
    """A TOML file, by its suffix, or else a JSON object."""
    is_toml = path.suffix.lower() == ".toml"
    with blaming(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadField(f"it is larger than the limit, {MAX_FILE_BYTES >> 20} MiB")
        content = path.read_bytes()
        if not (is_toml or content.strip()):
            raise BadField("it is empty")
        try:
            if is_toml:
                return tomllib.loads(content.decode("utf-8-sig"))
            table = json.loads(content, object_pairs_hook=_without_repeats)
        except RecursionError:
            raise BadField("its lists or tables are nested too deeply") from None
        except BadField:
            raise
        except UnicodeDecodeError:
            raise BadField("it is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            raise BadField(f"not valid {'TOML' if is_toml else 'JSON'}: {error}") from None
    if not isinstance(table, dict):
        raise UsageError(f"{path}: expected a JSON object, in braces")
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadField(f"{key}: this key appears twice")
    return table


def require_writable(folder: Path) -> None:
    """For the start of a run, not the moment when there is a finding to lose. Creates nothing."""
    with blaming(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def require_writable_file(path: Path) -> None:
    with blaming(path):
        if path.is_dir():
            raise UsageError(f"{path}: it is a folder, but a file is to be written")
        if plain := _plain_file(path):
            require_writable(plain.parent)
        elif not os.access(path, os.W_OK):
            raise UsageError(f"{path}: it is not writable")


def write_atomically(path: Path, text: str) -> None:
    """A plain file is replaced whole or not at all. A link is followed, and a stream written to."""
    # In JSON, this escape of a byte that is not UTF-8 reads back as that byte.
    content = text.encode(errors="backslashreplace")
    with blaming(path):
        if not (plain := _plain_file(path)):
            # Appending keeps what a redirected stdout already holds, and the seek what follows.
            with path.open("ab") as stream:
                stream.write(content)
            for descriptor in _standard_streams(path) if path.is_file() else ():
                os.lseek(descriptor, 0, os.SEEK_END)
            return
        plain.parent.mkdir(parents=True, exist_ok=True)
        # Not the process id, which two containers that share the folder may have in common.
        partial = plain.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(plain)
        finally:
            partial.unlink(missing_ok=True)


def _plain_file(path: Path) -> Path | None:
    """Where `path` leads, unless that is a FIFO, a device or this process's own output."""
    try:
        path.stat()
    except FileNotFoundError:
        return path.resolve()
    return path.resolve() if path.resolve().is_file() and not _standard_streams(path) else None


def _standard_streams(path: Path) -> list[int]:
    names = {1: Path("/dev/stdout"), 2: Path("/dev/stderr")}
    return [number for number, name in names.items() if name.exists() and name.samefile(path)]
