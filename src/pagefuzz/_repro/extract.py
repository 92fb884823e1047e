"""Copies the definitions that an adapter uses, from however many modules, into one namespace."""

import ast
import builtins
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

from pagefuzz._errors import UsageError
from pagefuzz._repro.modules import Import, Module, is_neighbour
from pagefuzz._repro.scopes import (
    Definition,
    Function,
    Reference,
    arguments_of,
    bound_names,
    dotted,
    global_references,
)

Edit = tuple[int, int, str]

# The driver's records are dataclasses, so msgspec's helpers have plain equivalents.
_REPLACE = Import("dataclasses", "replace")
_EQUIVALENTS = {("msgspec.structs", "replace"): _REPLACE}
_RECORDS = ("Batch", "Bucket", "Layer", "Limits", "Model", "Pool", "Row")
_STAND_INS = dict.fromkeys(_RECORDS, "struct") | {"KVCache": "KVCache", "supports": "declared"}
_PROTOCOL = (
    "pagefuzz.scenario._",
    "pagefuzz.backends._protocol",
    "pagefuzz.backends._function",
    "pagefuzz.backends.planted._catalog",
)
_FOR_TESTS = ("pagefuzz", "pytest", "hypothesis")


class Global(NamedTuple):
    module: Module
    name: str

    @property
    def is_protocol(self) -> bool:
        return self.module.name.startswith(_PROTOCOL) and self.name in self.module.definitions


class Extract:
    def __init__(
        self, adapter: ModuleType, taken: Mapping[str, object], keeps_supports: bool
    ) -> None:
        """`taken` maps the driver's own names to what they stand for."""
        self.adapter, self.owners = adapter, dict(taken)
        self.modules: dict[str, Module] = {}
        self.kept: dict[Module, dict[ast.stmt, str]] = {}
        self.imports: dict[tuple[Import, str], tuple[Module, ast.stmt]] = {}
        self.stand_ins: set[str] = set()
        self.keeps_supports = keeps_supports

    def module(self, name: str) -> Module:
        if name not in self.modules:
            loaded = sys.modules.get(name) or importlib.import_module(name)
            self.modules[name] = Module(loaded, lambda other: is_neighbour(other, self.adapter))
        return self.modules[name]

    def take(self, module: str, name: str) -> str:
        """Copies a global and all that it uses. Returns what the script calls it."""
        found = self._resolve(self.module(module), name)
        if not isinstance(found, Global):
            raise UsageError(f"no statement of {module} defines {name!r}, so it cannot be copied")
        final = self._take(found)
        while effects := list(self._due_effects()):
            for owner, statement in effects:
                self._keep(owner, statement)
        return final

    def _resolve(self, module: Module, name: str) -> Global | Module | None:
        if name in module.links and name not in module.definitions:
            source, member = module.links[name].identity
            if member is None:
                return self.module(source)
            if f"{source}.{member}" in sys.modules:
                submodule = sys.modules[f"{source}.{member}"]
                if getattr(sys.modules[source], member) is submodule:
                    return self.module(submodule.__name__)
            return self._resolve(self.module(source), member)
        if name in module.definitions or name in module.imports:
            return Global(module, name)
        if f"{module.name}.{name}" in sys.modules:
            return self.module(f"{module.name}.{name}")
        starred = (self._resolve(self.module(source), name) for source in module.stars)
        return next(filter(None, starred), None)

    def _follow(self, module: Module, chain: list[Reference]) -> tuple[Global | None, Reference]:
        """What `a.b.c` names, once past any copied modules, and the part of it that does."""
        found: Global | Module | None = module
        for node in chain:
            assert isinstance(found, Module)
            found = self._resolve(found, node.id if isinstance(node, ast.Name) else node.attr)
            if not isinstance(found, Module):
                return found, node
        return None, chain[0]

    def _take(self, found: Global) -> str:
        module, name = found
        if found.is_protocol and name in _STAND_INS:
            self.stand_ins.add(_STAND_INS[name])
            return _STAND_INS[name]
        imports = [(_EQUIVALENTS.get(s.identity, s), at) for s, at in module.imports.get(name, ())]
        final = self._claim(name, found if name in module.definitions else imports[0][0].identity)
        for source, statement in imports:
            self.imports.setdefault((source, final), (module, statement))
        for statement in module.definitions.get(name, ()):
            self._keep(module, statement)
        return final

    def _claim(self, name: str, owner: object) -> str:
        while hasattr(builtins, name) or self.owners.setdefault(name, owner) != owner:
            name += "_"
        return name

    def _keep(self, module: Module, statement: ast.stmt) -> None:
        if module not in self.kept:
            self.kept[module] = {}
            for name, sources in module.imports.items():
                for source, at in sources:
                    if name == "*" or source.module == "__future__":
                        self.imports.setdefault((source, name), (module, at))
        if statement in self.kept[module]:
            return
        self.kept[module][statement] = ""
        removals = dict(self._removals(module, statement))
        edits = [*removals.values(), *self._renamings(module, statement, set(removals))]
        text, done = b"", module.start(statement)
        for start, end, replacement in sorted(edits):
            if start >= done:
                text, done = text + module.source[done:start] + replacement.encode(), end
        self.kept[module][statement] = (text + module.source[done : module.end(statement)]).decode()

    def _renamings(self, module: Module, statement: ast.stmt, gone: set[ast.AST]) -> Iterator[Edit]:
        for chain in global_references(statement, gone):
            found, node = self._follow(module, chain)
            if ast.unparse(chain[-1]) == "msgspec.structs.replace":
                name = self._claim("replace", _REPLACE.identity)
                self.imports.setdefault((_REPLACE, name), (module, statement))
                yield module.start(node), module.end(chain[-1]), name
            elif found:
                yield module.start(node), module.end(node), self._take(found)
            elif ast.unparse(node) == "__file__":
                yield module.start(node), module.end(node), repr(str(module.path.resolve()))
        for name in bound_names([statement], gone):
            self._take(Global(module, name))
        if isinstance(statement, Definition):
            heading = re.compile(
                rb"^(?:async )?(?:def|class)\s+(%b)" % statement.name.encode(), re.M
            )
            match = heading.search(module.source, module.start(statement))
            assert match
            yield *match.span(1), self._take(Global(module, statement.name))
        for node in ast.walk(statement):
            if isinstance(node, ast.Global):
                names = (
                    self._take(Global(module, name))
                    for name in node.names
                    if name in module.definitions
                )
                if renamed := ", ".join(names):
                    yield module.start(node), module.end(node), f"global {renamed}"

    def _removals(self, module: Module, statement: ast.stmt) -> Iterator[tuple[ast.AST, Edit]]:
        """What only pagefuzz needs: declarations, annotations with its types, imports of it."""
        for node in ast.walk(statement):
            if isinstance(node, ast.stmt) and node in module.link_statements:
                yield node, (module.start(node), module.end(node), "pass")
            if isinstance(node, Function):
                for argument in arguments_of(node):
                    if argument.annotation and self._is_ours(module, argument.annotation):
                        span = module.start(argument), module.end(argument)
                        yield argument.annotation, (*span, argument.arg)
                if node.returns and self._is_ours(module, node.returns):
                    arrow = module.source.rindex(b")", 0, module.start(node.returns)) + 1
                    yield (
                        node.returns,
                        (arrow, module.source.index(b":", module.end(node.returns)), ""),
                    )
            for decorator in node.decorator_list if isinstance(node, Definition) else ():
                if self._is_declaration(module, decorator):
                    at = module.source.rindex(b"@", 0, module.start(decorator))
                    end = re.compile(rb".*\n\s*").match(module.source, module.end(decorator))
                    assert end
                    yield decorator, (at, end.end(), "")
            if isinstance(node, ast.AnnAssign) and self._is_ours(module, node.annotation):
                hint = node.annotation
                if "ClassVar" not in ast.unparse(hint):
                    yield hint, (module.start(hint), module.end(hint), "object")
            elif isinstance(node, ast.ClassDef) and not self.keeps_supports:
                for member in node.body:
                    if not isinstance(member, Definition) and bound_names([member]) == {"supports"}:
                        if len(node.body) > 1:
                            yield member, (*module.whole_lines(member), "")
                        else:
                            yield member, (module.start(member), module.end(member), "pass")

    def _is_ours(self, module: Module, annotation: ast.expr) -> bool:
        for chain in global_references(annotation, ()):
            found, node = self._follow(module, chain)
            if ast.unparse(node) in module.typing_only or (found and found.is_protocol):
                return True
        return False

    def _is_declaration(self, module: Module, decorator: ast.expr) -> bool:
        if not (isinstance(decorator, ast.Call) and dotted(decorator.func)):
            return False
        found, _ = self._follow(module, dotted(decorator.func))
        return bool(found and found.is_protocol)

    def _due_effects(self) -> Iterator[tuple[Module, ast.stmt]]:
        """Statements that bind no name, but set up a library or something that was copied."""
        for module, kept in self.kept.items():
            for statement in module.effects:
                chains = global_references(statement, module.link_statements)
                used = [found for chain in chains if (found := self._follow(module, chain)[0])]
                if statement in kept or not used or any(map(_is_for_tests, used)):
                    continue
                subject = used[0]
                is_function = any(
                    isinstance(each, Function)
                    for each in subject.module.definitions.get(subject.name, ())
                )
                is_kept = subject in self.owners.values() or is_function
                if is_kept or subject.name in subject.module.imports:
                    yield module, statement


def _is_for_tests(found: Global) -> bool:
    sources = found.module.imports.get(found.name, ())
    return found.is_protocol or any(source.package in _FOR_TESTS for source, _ in sources)
