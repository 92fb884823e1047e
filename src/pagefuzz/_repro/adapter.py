"""A loaded backend's adapter, with the source that a script needs of it."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pagefuzz._errors import UsageError
from pagefuzz._repro.cutter.branches import Branches
from pagefuzz._repro.cutter.extract import STAND_INS, Extract
from pagefuzz._repro.cutter.modules import INSTALLED
from pagefuzz._repro.cutter.scopes import Function, attributes_in
from pagefuzz._repro.cutter.source import rewritten
from pagefuzz.backends import _registry
from pagefuzz.backends._function import read_signature
from pagefuzz.backends._protocol import METHODS, Batch, Limits
from pagefuzz.scenario import Layer, Pool, Row

_RESERVED = dict.fromkeys([*STAND_INS.values(), "CASE", "EARLIER", "FOUND"], "the script's")
_RECORDS = (Layer, Pool, Row, Batch, Limits)
_EVERY_FIELD = {name for record in _RECORDS for name in (*dir(record), *record.__annotations__)}
_LAYERS = r"^((self\.)?model\.layers|attention_layers\(.*\))$"
_HINT = r": (pagefuzz\.)?Layer$"


class Adapter:
    def __init__(self, spec: str, layers: Sequence[Layer] = ()) -> None:
        """With `layers`, it loses the branches that none takes, and fields that it never names."""
        backend = _registry.load(spec)
        self.spec, self.supports = spec, backend.supports
        source: Any = backend.source
        self.source, self.is_class = source, inspect.isclass(source)
        self._copy(layers, keeps_supports=False)
        keeps_supports = "supports" in attributes_in(self._code())
        makes_layers = any(_made_layers(self._code()))
        if keeps_supports or makes_layers:
            self._copy(() if makes_layers else layers, keeps_supports)
        self.arguments = [] if self.is_class else read_signature(source)[1]
        # The fields of layers, pools and batches that it may read.
        self.reads = attributes_in(self._code()) if self.is_class else set(self.arguments)
        self.reads |= _EVERY_FIELD if self.is_class and not layers else set()

    def _copy(self, layers: Sequence[Layer], keeps_supports: bool) -> None:
        """Sets `expression`, which stands for the adapter in the script."""
        places = self._places()
        rules = [Branches([{"layer": each} for each in layers], _layer_is_ours)] * bool(layers)
        self.extract = Extract(
            places[0][0], _RESERVED, lambda text: rewritten(text, *rules), keeps_supports
        )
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

    def _code(self) -> str:
        return "\n".join(text for kept in self.extract.kept.values() for text in kept.values())

    def python_path(self) -> list[str]:
        """Loading an adapter puts its folder or the current one on the path. A script must too,
        if it imports a library from there."""
        folders: set[Path] = set()
        for file, module in _modules_by_file().items():
            if module.__name__ not in self.extract.names.modules and module.__name__ != "__main__":
                depth = module.__name__.count(".") + (file.stem == "__init__")
                is_ours = module.__name__.partition(".")[0] == "pagefuzz"
                folders.update(() if is_ours else file.parents[depth : depth + 1])
        beside = Path(self.extract.root.__file__ or "").resolve().parent
        local = {folder.resolve() for folder in folders} & {beside, Path.cwd().resolve()}
        return sorted(str(folder) for folder in local if folder.name not in INSTALLED)


def _made_layers(code: str) -> Iterator[ast.keyword]:
    """Where the adapter may make a layer unlike the case's. A script calls `Layer` `struct`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and re.search("(replace|struct)_*$", ast.unparse(node.func)):
            yield from (k for k in node.keywords if k.arg in (None, *Layer.__struct_fields__))


def _layer_is_ours(function: Function) -> bool:
    """Whether `layer` is one of the case's layers throughout the function, and no engine's."""
    nodes = list(ast.walk(function))
    loops = [node for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    ours: list[ast.AST] = [e.target for e in loops if re.search(_LAYERS, ast.unparse(e.iter))]
    arguments = [argument.arg for argument in function.args.args]
    if arguments[1:] == list(METHODS.get(function.name, ())):
        ours += function.args.args
    ours += [n for n in nodes if isinstance(n, ast.arg) and re.search(_HINT, ast.unparse(n))]
    bindings = [
        node
        for node in nodes
        if (isinstance(node, ast.arg) and node.arg == "layer")
        or (isinstance(node, ast.Name) and node.id == "layer" and isinstance(node.ctx, ast.Store))
    ]
    return bool(bindings) and all(binding in ours for binding in bindings)


def _is_global(definition: object) -> bool:
    module = sys.modules[definition.__module__]
    return vars(module).get(getattr(definition, "__name__", "")) is definition


def _modules_by_file() -> dict[Path, ModuleType]:
    # Lazy modules answer any attribute, so only their own dictionaries are read.
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    files = ((vars(module).get("__file__"), module) for module in modules)
    return {Path(file): module for file, module in files if file and Path(file).is_absolute()}
