"""Reads `[tool.pagefuzz]` from pyproject.toml, and lays the flags over it."""

import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec.structs import fields, replace

from pagefuzz._errors import BadField, UsageError, require
from pagefuzz._settings import BackendSettings, Settings, declared
from pagefuzz._store.decoding import convert
from pagefuzz._store.files import blaming, read_table
from pagefuzz._worker.specs import checked_spec

_PATHS = [each.name for each in declared() if each.about.metavar in ("FILE", "DIR")]
# A flag for either of a pair replaces both keys.
_PAIRS = ({"time", "examples"}, {"model", "around"})


def load_settings(root: Path, flags: dict[str, Any], cwd: Path) -> Settings:
    """Paths in the table start from `root`, which holds it, and those in flags from `cwd`."""
    for pair in _PAIRS:
        if flags.keys() & pair:
            flags = dict.fromkeys(pair) | flags
    table = _from_table(root)
    by_backend = {
        spec: {name: value for name, value in own.items() if name not in flags}
        for spec, own in table.by_backend.items()
    }
    values = {name: getattr(table, name) for name in _PATHS}
    values = _anchored(values, root) | _anchored(flags, cwd)
    settings = replace(table, by_backend=by_backend, **values)
    number, _, count = settings.shard.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise UsageError(f"shard: {settings.shard!r} is not I/N with I from 1 to N, such as 2/4")
    if settings.model and settings.around:
        raise UsageError("`model` and `around` each choose the layers; give only one of them")
    return settings


def spec_from_root(spec: str, folder: Path, root: Path) -> str:
    """Fixtures name a backend's file from the root folder, wherever the user named it from."""
    location, _, name = spec.rpartition(":")
    if location.endswith(".py") and (folder / location).is_file():
        spec = f"{os.path.relpath(folder / location, root)}:{name}"
    with contextlib.chdir(root):
        return checked_spec(spec)


def with_checked_tables(settings: Settings, root: Path) -> Settings:
    """Each `backend.NAME` under the name that searches know that backend by."""
    tables = {}
    for name, own in settings.by_backend.items():
        try:
            tables[spec_from_root(name, root, root)] = own
        except UsageError as error:
            raise UsageError(f"[tool.pagefuzz] backend.{name}: {error}") from None
    return replace(settings, by_backend=tables)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    return values | {name: str(folder / values[name]) for name in _PATHS if values.get(name)}


def _from_table(root: Path) -> Settings:
    path = root / "pyproject.toml"
    table = read_table(path).get("tool", {}).get("pagefuzz", {}) if path.is_file() else {}
    with blaming(path):
        try:
            own = _backend_tables(table.get("backend", {}) if isinstance(table, dict) else {})
            return replace(convert(table, Settings), by_backend=own)
        except BadField as error:
            raise BadField(f"[tool.pagefuzz] {error}") from None


def _backend_tables(tables: Any) -> dict[str, dict[str, Any]]:
    """Read apart from the rest, since msgspec's errors do not name a dictionary's key."""
    require(isinstance(tables, dict), "backend", 'to name backends, write backends = ["..."]')
    by_backend = {}
    for spec, table in tables.items():
        cause = 'expected a table of one backend\'s settings, as in backend.fa3.dtypes = ["..."]'
        require(isinstance(table, dict), f"backend.{spec}", cause)
        try:
            own = convert(table, BackendSettings)
        except BadField as error:
            raise BadField(f"backend.{spec}.{error}") from None
        given = (field.name for field in fields(own) if field.encode_name in table)
        by_backend[spec] = {name: getattr(own, name) for name in given}
    return by_backend
