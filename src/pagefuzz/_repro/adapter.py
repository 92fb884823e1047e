"""A loaded backend's adapter, with the source that a script needs of it."""

import ast
import inspect
import platform
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pagefuzz._errors import UsageError
from pagefuzz._repro.cutter.extract import Extract
from pagefuzz._repro.cutter.modules import INSTALLED, STAND_INS, Module, Modules
from pagefuzz.backends import _loading, _registry
from pagefuzz.backends._function import read_signature
from pagefuzz.backends._protocol import Batch, Limits
from pagefuzz.scenario import Layer, Pool, Row

_providers = cache(packages_distributions)
_RECORDS = (Layer, Pool, Row, Batch, Limits)
_EVERY_FIELD = {name for record in _RECORDS for name in (*dir(record), *record.__annotations__)}


class Adapter:
    def __init__(self, spec: str, faithful: bool, reserved: Iterable[str] = ()) -> None:
        """Unless it is `faithful`, a class is given only the fields that its code names."""
        backend = _loading.load(spec)
        self.spec, self.supports, self._version = spec, backend.supports, backend.version
        self._reserved = ["CASE", "EARLIER", "FOUND", *reserved]
        source: Any = backend.source
        self.source, self.is_class = source, inspect.isclass(source)
        self.modules = Modules(self._places()[0][0])
        self._copy(keeps_supports=False)
        if "supports" in self._attributes():
            self._copy(keeps_supports=True)
        self.arguments = [] if self.is_class else read_signature(source)[1]
        # The fields of layers, pools and batches that it may read.
        self.reads = self._attributes() if self.is_class else set(self.arguments)
        self.reads |= _EVERY_FIELD if self.is_class and faithful else set()

    def _copy(self, keeps_supports: bool) -> None:
        """Sets `expression`, which stands for the adapter in the script."""
        # A class may hash or `replace` the records that it is given. A function sees none.
        reserved = [*self._reserved, *["struct"] * (not self.is_class)]
        self.extract = Extract(reserved, keeps_supports)
        if self.is_class:
            self.extract.take(STAND_INS, "struct")  # first, since literals use this very name
        copies = []
        for module, name in self._places():
            first, dot, rest = name.partition(".")
            copies.append(self.extract.take(self.modules[module.__name__], first) + dot + rest)
        self.expression = copies[0]
        if len(copies) > 1:
            self.expression = f"type({self.source.__name__!r}, ({', '.join(copies)}), {{}})"

    def _places(self) -> list[tuple[ModuleType, str]]:
        """Where the adapter is defined. For a class that only mixes others, where those are."""
        # Not `entry_of`: an engine's entry names the function that makes its backends' classes.
        entry = _registry.registered().get(self.spec)
        location, _, name = (entry.target if entry else self.spec).rpartition(":")
        if location.endswith(".py"):
            return [(_modules_by_file()[Path(location).absolute()], name)]
        if location:
            return [(sys.modules[location], name)]
        parts = [self.source]
        if isinstance(self.source, type) and not _is_global(self.source):
            parts = list(self.source.__bases__)
        if not all(map(_is_global, parts)):
            raise UsageError(f"{self.spec} is made at run time, so its source cannot be copied")
        return [(sys.modules[part.__module__], part.__name__) for part in parts]

    def _attributes(self) -> set[str]:
        """Whatever the copied code may use as the name of an attribute."""
        fields = {ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}
        texts = (text for kept in self.extract.kept.values() for text in kept.values())
        nodes = (node for text in texts for node in ast.walk(ast.parse(text)))
        return {str(getattr(node, fields[type(node)])) for node in nodes if type(node) in fields}

    @staticmethod
    def files_of(copied: Iterable[Module]) -> list[str]:
        """Those of the user's own."""
        return [str(each.path) for each in copied if not each.name.startswith("pagefuzz.")]

    def versions(self) -> dict[str, str]:
        """Of the installed libraries that it imports, and of what they run on."""
        packages = {source.package for source, *_ in self.extract.imports}
        packages |= {"triton"} & sys.modules.keys()
        names = {name for each in packages for name in _providers().get(each, ())} - {"torch"}
        # Not every distribution lists its packages.
        entry = _registry.entry_of(self.spec)
        versions = {(entry and entry.distribution) or "adapter": self._version or ""}
        versions |= {x: version(x) for x in sorted(names)} | {"torch": str(torch.__version__)}
        versions |= {"CUDA": torch.version.cuda or "", "ROCm": torch.version.hip or ""}
        return {k: v for k, v in versions.items() if v} | {"Python": platform.python_version()}

    def python_path(self) -> list[str]:
        """Loading an adapter puts its folder or the current one on the path. A script must too,
        if it imports a library from there."""
        folders: set[Path] = set()
        for file, module in _modules_by_file().items():
            if module.__name__ not in self.modules and module.__name__ != "__main__":
                depth = module.__name__.count(".") + (file.stem == "__init__")
                is_ours = module.__name__.partition(".")[0] == "pagefuzz"
                folders.update(() if is_ours else file.parents[depth : depth + 1])
        beside = Path(self.modules.root.__file__ or "").resolve().parent
        local = {folder.resolve() for folder in folders} & {beside, Path.cwd().resolve()}
        return sorted(str(folder) for folder in local if folder.name not in INSTALLED)


def _is_global(definition: object) -> bool:
    module = sys.modules[definition.__module__]
    return vars(module).get(getattr(definition, "__name__", "")) is definition


def _modules_by_file() -> dict[Path, ModuleType]:
    # Lazy modules answer any attribute, so only their own dictionaries are read.
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    files = ((vars(module).get("__file__"), module) for module in modules)
    return {Path(file): module for file, module in files if file and Path(file).is_absolute()}
