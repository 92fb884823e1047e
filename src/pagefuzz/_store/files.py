"""Reading users' files with errors that name the cause, and writing ours whole or not at all."""

import codecs
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._store.decoding import BadField
from pagefuzz.scenario._validate import InvalidScenario


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    except (msgspec.ValidationError, BadField, InvalidScenario) as error:
        raise UsageError(f"{path}: {error}") from None


def read_table(path: Path) -> dict[str, Any]:
    """A TOML file, by its suffix, or else a JSON object."""
    with blaming(path):
        text = codecs.decode(path.read_bytes(), "utf-8-sig")
        if path.suffix.lower() == ".toml":
            return tomllib.loads(text)
        table = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(table, dict):
        raise UsageError(f"{path}: expected a JSON object, not a {type(table).__name__}")
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise msgspec.ValidationError(f"the key `{max(keys, key=keys.count)}` appears twice")
    return dict(pairs)


def require_format(path: Path, table: dict[str, Any], newest: int) -> None:
    version = table.get("format", newest)
    if isinstance(version, int) and version > newest:
        raise UsageError(
            f"{path}: format {version} is newer than this pagefuzz reads ({newest}); upgrade it"
        )


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    with blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
