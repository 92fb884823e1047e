"""What a name in a copied module refers to, followed through its imports."""

import ast
import importlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from pagefuzz._repro.cutter.modules import Module, is_neighbour
from pagefuzz._repro.cutter.scopes import Reference, references

# What describes a backend to pagefuzz, or a scenario to a backend.
_PROTOCOL = (
    "pagefuzz.scenario._",
    "pagefuzz.backends._protocol",
    "pagefuzz.backends._function",
    "pagefuzz._selftest.planted._catalog",
    "pagefuzz._repro.standalone.stand_ins",
)


class Global(NamedTuple):
    module: Module
    name: str

    @property
    def is_protocol(self) -> bool:
        return self.module.name.startswith(_PROTOCOL) and self.name in self.module.definitions


class Names:
    def __init__(self, root: ModuleType, simplified: Callable[[str], str]) -> None:
        self.root, self.simplified = root, simplified
        self.modules: dict[str, Module] = {}

    def module(self, name: str) -> Module:
        if name not in self.modules:
            loaded = sys.modules.get(name) or importlib.import_module(name)
            self.modules[name] = Module(loaded, partial(is_neighbour, self.root), self.simplified)
        return self.modules[name]

    def resolve(self, module: Module, name: str) -> Global | Module | None:
        if name in module.links and name not in module.definitions:
            source, member = module.links[name].identity
            if member is None:
                return self.module(source)
            if f"{source}.{member}" in sys.modules:
                submodule = sys.modules[f"{source}.{member}"]
                if getattr(sys.modules[source], member) is submodule:
                    return self.module(submodule.__name__)
            return self.resolve(self.module(source), member)
        if name in module.definitions or name in module.imports:
            return Global(module, name)
        if f"{module.name}.{name}" in sys.modules:
            return self.module(f"{module.name}.{name}")
        starred = (self.resolve(self.module(source), name) for source in module.stars)
        return next(filter(None, starred), None)

    def follow(self, module: Module, chain: list[Reference]) -> tuple[Global | None, Reference]:
        """What `a.b.c` names, once past any copied modules, and the part of it that does."""
        found: Global | Module | None = module
        for node in chain:
            assert isinstance(found, Module)
            found = self.resolve(found, node.id if isinstance(node, ast.Name) else node.attr)
            if not isinstance(found, Module):
                return found, node
        return None, chain[0]

    def used_by(self, module: Module, nodes: Iterable[ast.AST]) -> list[Global]:
        chains = (c for node in nodes for c in references(node, module.link_statements))
        return [found for chain in chains if (found := self.follow(module, chain)[0])]
