"""Imports a backend by name, module or file, and checks that it is an adapter."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from pagefuzz.backends._function import FunctionAdapter, class_supports, read_signature
from pagefuzz.backends._protocol import METHODS, AdapterFactory, AdapterMistake
from pagefuzz.backends._registry import (
    ENGINES,
    entry_of,
    installed_version,
    is_registered,
    registered,
)
from pagefuzz.scenario import Supports

_LIKE_WRITE = re.compile("wr[it]{2}|append|store|update|save")


@dataclass(frozen=True)
class Loaded:
    factory: AdapterFactory
    supports: Supports
    version: str | None
    source: object


def load(spec: str, source: object = None, installed_first: bool = False) -> Loaded:
    """Raises what importing the backend raises, or AdapterMistake. A `source` needs no import."""
    entry = entry_of(spec)
    if source is None and entry and spec not in registered():
        source = _engine_backend(*spec.split("/"))
    elif source is None and entry is None and is_registered(spec):
        # By name, so that the backends do not depend on the selftest.
        source = importlib.import_module("pagefuzz._selftest.planted").by_name(spec)
    elif source is None:
        source = resolve(entry.target if entry else spec, installed_first)
    version = getattr(source, "version", None)
    if version is None:
        version = installed_version(entry)
    factory, supports = _as_factory(source)
    return Loaded(factory, supports, None if version is None else str(version), source)


def _engine_backend(engine: str, name: str) -> object:
    entry, releases = ENGINES[engine]
    version = installed_version(entry)
    try:
        adapter: Any = resolve(entry.target)
        return adapter(name)
    except (ImportError, AttributeError, TypeError) as error:
        if version is None or f"{version}.".startswith(tuple(f"{each}." for each in releases)):
            raise
        raise AdapterMistake(
            f"pagefuzz drives {engine} {' and '.join(releases)}, and the private interfaces of "
            f"{version} do not fit: {type(error).__name__}: {error}"
        ) from error


def resolve(target: str, installed_first: bool = False) -> object:
    location, _, name = target.rpartition(":")
    if not location:
        raise AdapterMistake(f"{target!r} must name a function or a class, as module:object")
    found: object
    if location.endswith(".py"):
        found = _import_file(Path(location), installed_first)
    else:
        sys.path.append(str(Path.cwd()))
        found = importlib.import_module(location)
    for part in name.split("."):
        if not hasattr(found, part):
            raise AdapterMistake(f"{location} defines no {name!r}{_candidates(found)}")
        found = getattr(found, part)
    return found


def _candidates(module: object) -> str:
    own = [
        name
        for name, value in inspect.getmembers_static(module, callable)
        if not name.startswith("_")
        and getattr(value, "__module__", None) == getattr(module, "__name__", "")
    ]
    return f"; it has {', '.join(own[:10])}" if own else ""


def _import_file(path: Path, installed_first: bool) -> ModuleType:
    # As when the file is run. An installed copy of the kernel would otherwise be tested instead.
    sys.path.insert(len(sys.path) if installed_first else 0, str(path.resolve().parent))
    name = f"_pagefuzz_adapter_{path.stem}" if path.stem in sys.modules else path.stem
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None
    assert module_spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def _as_factory(source: object) -> tuple[AdapterFactory, Supports]:
    if not callable(source):
        raise AdapterMistake(f"it is a {type(source).__name__}, not a function or a class")
    if not inspect.isclass(source):
        supports, names = read_signature(source)
        return partial(FunctionAdapter, source, names), supports
    for method, arguments in METHODS.items():
        form = f"{method}({', '.join(arguments)})"
        if not hasattr(source, method):
            if method != "write":
                raise AdapterMistake(f"the class has no method {form}")
        elif not _takes(source, method, arguments):
            raise AdapterMistake(f"the class's {method} cannot be called as {form}")
    if inspect.isfunction(inspect.getattr_static(source, "allocate_caches", None)):
        raise AdapterMistake("allocate_caches(model) must be a static or class method")
    _reject_lookalikes(source)
    return source, class_supports(source)


def _reject_lookalikes(source: type) -> None:
    """Both members are optional, so under another name they would go untested in silence."""
    for name, value in inspect.getmembers_static(source):
        if name.startswith("_"):
            continue
        if isinstance(value, Supports) and not hasattr(source, "supports"):
            raise AdapterMistake(f"pagefuzz reads no `{name}`; did you mean `supports`?")
        writes = inspect.isfunction(value) and _LIKE_WRITE.search(name)
        if writes and not hasattr(source, "write") and _takes(source, name, METHODS["write"]):
            raise AdapterMistake(
                f"pagefuzz calls no `{name}`, and would write the cache itself; did you mean "
                "`write`? If it is a helper, start its name with an underscore."
            )


def _takes(source: type, method: str, arguments: tuple[str, ...]) -> bool:
    if method == "__init__" and source.__init__ is object.__init__:  # type: ignore[misc]
        return False
    function = inspect.getattr_static(source, method)
    # Static methods and other descriptors bind in their own ways, and are left to the first call.
    if inspect.isfunction(function):
        try:
            inspect.signature(function, follow_wrapped=False).bind("self", *arguments)
        except TypeError:
            return False
    return True
