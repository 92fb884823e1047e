"""A fixture: a scenario, and the record of how a backend failed on it."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._store.files import blaming, read_table, require_format, write_atomically
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._types import Record
from pagefuzz.scenario._validate import InvalidScenario, validate

FORMAT: Literal[1] = 1


class Recurrence(Record, frozen=True, kw_only=True):
    failed: int
    runs: int


class Fixture(Record, frozen=True, kw_only=True):
    format: Literal[1]
    backend: str | None = None
    version: str | None = None
    device: str | None = None
    torch: str | None = None
    failure: Failure | None = None
    needs: tuple[str, ...] = ()
    shrunk: bool = False
    intermittent: Recurrence | None = None
    preceded_by: tuple[Scenario, ...] = ()
    scenario: Scenario


def parse_fixture(path: Path, table: dict[str, Any]) -> Fixture:
    require_format(path, table, FORMAT)
    with blaming(path):
        fixture = msgspec.convert(table, Fixture)
        named = {f"preceded_by[{i}]": earlier for i, earlier in enumerate(fixture.preceded_by)}
        for field, scenario in (named | {"scenario": fixture.scenario}).items():
            try:
                validate(scenario)
            except InvalidScenario as error:
                raise InvalidScenario(f"{field}.{error}") from None
    return fixture


def load_fixture(path: Path) -> Fixture:
    return parse_fixture(path, read_table(path))


def fixture_paths(paths: Iterable[Path]) -> list[Path]:
    """Files stand for themselves, and folders for the `*.json` under them."""
    found = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        inside = (each for each in path.rglob("*") if each.suffix.lower() == ".json")
        # Hidden files are editors' and operating systems' own, such as `._name.json`.
        visible = sorted(each for each in inside if not each.name.startswith("."))
        found += visible if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def file_name(fixture: Fixture) -> str:
    """The same case has the same name, so two runs that find it write one file."""
    backend = (fixture.backend or "any").replace(".py:", "-")
    if ":" in (fixture.backend or ""):
        backend = backend.rpartition("/")[2]
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", backend).strip("-")[:60]
    case = msgspec.json.encode([fixture.backend, fixture.preceded_by, fixture.scenario])
    check = fixture.failure.check if fixture.failure else "case"
    return f"{slug}-{check}-{hashlib.sha256(case).hexdigest()[:8]}.json"


def save_fixture(fixture: Fixture, folder: Path) -> Path:
    path = folder / file_name(fixture)
    write_atomically(path, _laid_out(msgspec.to_builtins(fixture)) + "\n")
    return path


def _laid_out(value: Any, indent: str = "") -> str:
    """JSON with one line for each row, layer and pool, so that a diff shows what changed."""
    inner = indent + "  "
    if isinstance(value, dict) and ("message" in value or any(map(_lists_objects, value.values()))):
        items = [f"{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list | tuple) and _lists_objects(value):
        items = [_laid_out(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value, ensure_ascii=False)
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"


def _lists_objects(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_lists_objects, value.values()))
    return isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value)
