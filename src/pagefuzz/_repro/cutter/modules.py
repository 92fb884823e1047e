"""The source of a module whose code may be copied, indexed by the names that it binds."""

import ast
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from pagefuzz._errors import UsageError
from pagefuzz._repro.cutter.scopes import bound_names
from pagefuzz._repro.cutter.source import Source

INSTALLED = {"site-packages", "dist-packages"}


class Import(NamedTuple):
    """`from module import member`, or with no member `import module`."""

    module: str
    member: str | None = None
    # `import a.b` binds `a`, but `import a.b as c` binds `a.b`.
    binds_root: bool = False

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def identity(self) -> tuple[str, str | None]:
        return (self.package if self.binds_root else self.module, self.member)

    def clause(self, name: str) -> str:
        own = self.member or (self.package if self.binds_root else self.module)
        return (self.member or self.module) if name == own else f"{own} as {name}"


class Module(Source):
    def __init__(
        self, loaded: ModuleType, is_copied: Callable[[str], bool], simplified: Callable[[str], str]
    ) -> None:
        self.loaded, self.name = loaded, loaded.__name__
        self.path = Path(loaded.__file__ or "") if hasattr(loaded, "__file__") else Path()
        if self.path.suffix != ".py":
            raise UsageError(f"{self.name} has no Python source to copy into a script")
        super().__init__(simplified(importlib.util.decode_source(self.path.read_bytes())))

        # Imports from modules that are copied too, wherever in this one they stand.
        self.links: dict[str, Import] = {}
        self.link_statements: set[ast.AST] = set()
        self.stars: list[str] = []
        self.imports: dict[str, list[tuple[Import, ast.stmt]]] = defaultdict(list)
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.effects: list[ast.stmt] = []
        self.typing_only: set[str] = set()
        for statement in self.tree.body:
            self._index(statement, is_copied)

    def _index(self, statement: ast.stmt, is_copied: Callable[[str], bool]) -> None:
        guard = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        if guard.endswith("TYPE_CHECKING"):
            self.typing_only |= bound_names([statement])
            return
        if "__name__" in guard:
            return
        for node in ast.walk(statement):
            for name, source in self._imports_in(node):
                member_is_copied = source.member and is_copied(f"{source.module}.{source.member}")
                if is_copied(source.module) or member_is_copied:
                    self.link_statements.add(node)
                    self.links[name] = source
                    self.stars += [source.module] * (name == "*")
                elif node is statement:
                    self.imports[name].append((source, statement))
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            names = bound_names([statement], self.link_statements)
            for name in names:
                self.definitions[name].append(statement)
            is_decorated = bool(getattr(statement, "decorator_list", None))
            if not names or is_decorated or isinstance(statement, ast.For):
                self.effects.append(statement)

    def _imports_in(self, node: ast.AST) -> Iterator[tuple[str, Import]]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                source = Import(alias.name, binds_root=not alias.asname)
                yield alias.asname or source.package, source
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, self.loaded.__package__ or self.name)
            for alias in node.names:
                yield alias.asname or alias.name, Import(module, alias.name)


def is_neighbour(adapter: ModuleType, name: str) -> bool:
    """Whether a module is part of the adapter, and not of a library that the script imports."""
    if name.partition(".")[0] == "pagefuzz" or name == adapter.__name__:
        return True
    package, _, stem = name.rpartition(".")
    folder = Path(adapter.__file__ or "").resolve().parent
    beside = folder / f"{stem}.py"
    if package not in ("", adapter.__package__) or not beside.is_file():
        return False
    # A `flashinfer.py` may well import the real flashinfer.
    found = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == beside.resolve()):
        return False
    # An installed package is the library, but for its modules that are written for us.
    is_for_us = re.search(rb"^(import|from) pagefuzz", beside.read_bytes(), re.M)
    return bool(is_for_us) or not INSTALLED & set(folder.parts)
