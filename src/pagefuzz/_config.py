"""Reads `[tool.pagefuzz]` from pyproject.toml, and lays the flags over it."""

import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec.structs import fields, replace

from pagefuzz._errors import UsageError, require, within
from pagefuzz._settings import BackendSettings, Settings, declared
from pagefuzz._store.decoding import convert
from pagefuzz._store.files import blaming, read_table
from pagefuzz._store.model_hub import anchored_model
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
    values = {name: getattr(table, name) for name in (*_PATHS, "model")}
    values = _anchored(values, root) | _anchored(flags, cwd)
    settings = replace(table, by_backend=by_backend, **values)
    number, _, count = settings.shard.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise UsageError(f"shard: {settings.shard!r} is not I/N with I from 1 to N, such as 2/4")
    if settings.model and settings.around:
        raise UsageError("`model` and `around` each choose the layers; give only one of them")
    for name in ("tensor_parallel_size", "cache_dtype"):
        # `--around` replaces the table's model, and so what the table says of it.
        if not settings.model and getattr(settings, name) and (name in flags or not table.model):
            raise UsageError(f"{name.replace('_', '-')} describes a model; name one with `model`")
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
        with within(f"[tool.pagefuzz] backend.{name}: "):
            tables[spec_from_root(name, root, root)] = own
    return replace(settings, by_backend=tables)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    if values.get("model"):
        values = values | {"model": anchored_model(values["model"], folder)}
    return values | {name: str(folder / values[name]) for name in _PATHS if values.get(name)}


def _from_table(root: Path) -> Settings:
    path = root / "pyproject.toml"
    tools = read_table(path).get("tool") if path.is_file() else None
    table = tools.get("pagefuzz", {}) if isinstance(tools, dict) else {}
    with blaming(path), within("[tool.pagefuzz] "):
        tables = table.pop("backend", {}) if isinstance(table, dict) else {}
        require(isinstance(tables, dict), "backend", 'to name backends, write backends = ["..."]')
        own = {spec: _own_settings(spec, each) for spec, each in tables.items()}
        return replace(convert(table, Settings), by_backend=own)


def _own_settings(spec: str, table: Any) -> dict[str, Any]:
    """Read apart from the rest, since msgspec's errors do not name a dictionary's key."""
    cause = 'expected a table of one backend\'s settings, as in backend.fa3.dtypes = ["..."]'
    require(isinstance(table, dict), f"backend.{spec}", cause)
    with within(f"backend.{spec}."):
        own = convert(table, BackendSettings)
    return {each.name: getattr(own, each.name) for each in fields(own) if each.encode_name in table}
