"""A loaded backend's adapter, with the source that a script needs of it."""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pagefuzz._errors import UsageError
from pagefuzz._repro import driver, one_call
from pagefuzz._repro.extract import Extract
from pagefuzz._repro.modules import INSTALLED
from pagefuzz.backends import _registry
from pagefuzz.backends._function import read_signature

_NAMING_FIELDS = {ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}


class Adapter:
    def __init__(self, spec: str) -> None:
        backend = _registry.load(spec)
        self.spec, self.supports = spec, backend.supports
        source: Any = backend.source
        self.source = source
        self.is_class = inspect.isclass(self.source)
        self.writes = self.is_class and hasattr(self.source, "write")
        self.arguments = [] if self.is_class else read_signature(source)[1]
        self._copy(keep_supports=False)
        if "supports" in self._attributes():
            self._copy(keep_supports=True)
        # The fields of layers, pools and batches that it may read.
        self.reads = self._attributes() if self.is_class else set(self.arguments)

    def _copy(self, keep_supports: bool) -> None:
        """Sets `expression`, which stands for the adapter in the script."""
        places = self._places()
        taken: dict[str, object] = dict.fromkeys(driver.GLOBALS.split(), "the driver's")
        taken |= {word: source.identity for word, source in driver.IMPORTS.items()}
        # The driver calls the adapter from inside `run`, where a local name would hide it.
        code = re.sub(r'#.*|%.*|".*?"|[.$]\w+', "", driver.RUN + one_call.RUN)
        for _, name in places:
            if (first := name.partition(".")[0]) in re.findall(r"\w+", code):
                taken[first] = "the driver's"
        self.extract = Extract(places[0][0], taken, keep_supports)
        copies = []
        for module, name in places:
            first, dot, rest = name.partition(".")
            copies.append(self.extract.take(module.__name__, first) + dot + rest)
        self.expression = copies[0]
        if len(copies) > 1:
            self.expression = f"type({self.source.__name__!r}, ({', '.join(copies)}), {{}})"

    def _places(self) -> list[tuple[ModuleType, str]]:
        """Where the adapter is defined. For a class that only mixes others, where those are."""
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
        code = "\n".join(text for kept in self.extract.kept.values() for text in kept.values())
        nodes = (node for node in ast.walk(ast.parse(code)) if type(node) in _NAMING_FIELDS)
        return {str(getattr(node, _NAMING_FIELDS[type(node)])) for node in nodes}

    def python_path(self) -> list[str]:
        """Loading an adapter puts its folder or the current one on the path. A script must too,
        if it imports a library from there."""
        folders: set[Path] = set()
        for file, module in _modules_by_file().items():
            if module.__name__ not in self.extract.names.modules and module.__name__ != "__main__":
                depth = module.__name__.count(".") + (file.stem == "__init__")
                is_ours = module.__name__.partition(".")[0] == "pagefuzz"
                folders.update(() if is_ours else file.parents[depth : depth + 1])
        beside = Path(self.extract.adapter.__file__ or "").resolve().parent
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
