"""Copies the definitions that some code uses, from however many modules, into one namespace."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

from pagefuzz._errors import UsageError
from pagefuzz._repro.cutter.modules import Import, Module
from pagefuzz._repro.cutter.names import Global, Names
from pagefuzz._repro.cutter.removals import removals
from pagefuzz._repro.cutter.scopes import (
    Definition,
    bound_names,
    references,
)
from pagefuzz._repro.cutter.source import Edit

# The driver's records are dataclasses, so msgspec's helpers have plain equivalents.
_REPLACE = Import("dataclasses", "replace")
_EQUIVALENTS: dict[tuple[str, str | None], Import] = {("msgspec.structs", "replace"): _REPLACE}
_RECORDS = ("Batch", "Bucket", "Layer", "Limits", "Model", "Pool", "Row", "struct")
STAND_INS = dict.fromkeys(_RECORDS, "struct") | {"KVCache": "KVCache", "supports": "declared"}
_HINTS = ("annotation", "returns")
_FOR_TESTS = ("pagefuzz", "pytest", "hypothesis")


class Extract:
    def __init__(
        self,
        root: ModuleType,
        taken: Mapping[str, object],
        simplified: Callable[[str], str] = str,
        keeps_supports: bool = True,
    ) -> None:
        """`taken` has the script's other names. Each module is `simplified` before it is read."""
        self.root, self.owners = root, dict(taken)
        self.names = Names(root, simplified)
        self.kept: dict[Module, dict[ast.stmt, str]] = {}
        self.imports: dict[tuple[Import, str], tuple[Module, ast.stmt]] = {}
        self.stand_ins: set[str] = set()
        self.keeps_supports = keeps_supports

    def take(self, module: str, name: str) -> str:
        """Copies a global and all that it uses. Returns what the script calls it."""
        found = self.names.resolve(self.names.module(module), name)
        if not isinstance(found, Global):
            raise UsageError(f"no statement of {module} defines {name!r}, so it cannot be copied")
        final = self._take(found)
        while effects := list(self._due_effects()):
            for owner, statement in effects:
                self._keep(owner, statement)
        return final

    def _take(self, found: Global) -> str:
        module, name = found
        if (
            found.is_protocol
            and name in STAND_INS
            and not self.root.__name__.endswith(".stand_ins")
        ):
            self.stand_ins.add(STAND_INS[name])
            return STAND_INS[name]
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
        self.kept.setdefault(module, {})
        hints = (getattr(n, field, None) for n in ast.walk(statement) for field in _HINTS)
        for name in ("*", *["annotations"] * any(hints)):
            for source, at in module.imports.get(name, ()):
                self.imports.setdefault((source, name), (module, at))
        if statement in self.kept[module]:
            return
        self.kept[module][statement] = ""
        removed = dict(removals(self.names, module, statement, self.keeps_supports))
        edits = [*removed.values(), *self._renamings(module, statement, set(removed))]
        span = module.start(statement), module.with_comments(statement)[1]
        self.kept[module][statement] = module.text(*span, edits)

    def _renamings(self, module: Module, statement: ast.stmt, gone: set[ast.AST]) -> Iterator[Edit]:
        for chain in references(statement, gone):
            found, node = self.names.follow(module, chain)
            if ast.unparse(chain[-1]) == "msgspec.structs.replace":
                name = self._claim("replace", _REPLACE.identity)
                self.imports.setdefault((_REPLACE, name), (module, statement))
                yield module.start(node), module.end(chain[-1]), name
            elif found:
                yield *module.span(node), self._take(found)
            elif ast.unparse(node) == "__file__":
                yield *module.span(node), repr(str(module.path.resolve()))
        for name in bound_names([statement], gone):
            self._take(Global(module, name))
        if isinstance(statement, Definition):
            heading = re.compile(
                rb"^(?:async )?(?:def|class)\s+(%b)" % statement.name.encode(), re.M
            )
            match = heading.search(module.data, module.start(statement))
            assert match
            yield *match.span(1), self._take(Global(module, statement.name))
        for each in ast.walk(statement):
            if isinstance(each, ast.Global):
                names = (
                    self._take(Global(module, name))
                    for name in each.names
                    if name in module.definitions
                )
                if renamed := ", ".join(names):
                    yield *module.span(each), f"global {renamed}"

    def _due_effects(self) -> Iterator[tuple[Module, ast.stmt]]:
        """Statements that nothing names, but that set up a library or something that was copied."""
        for module, kept in self.kept.items():
            for statement in module.effects:
                decorators = getattr(statement, "decorator_list", None)
                used = self.names.used_by(module, decorators or [statement])
                if statement in kept or not used or any(map(_is_for_tests, used)):
                    continue
                if decorators:
                    is_due = self._registers(decorators[0], used[0])
                elif isinstance(statement, ast.For | ast.With | ast.If | ast.Try):
                    is_due = any(map(self._is_set_up, used))
                else:
                    is_due = self._is_set_up(used[0])
                if is_due:
                    yield module, statement

    def _registers(self, decorator: ast.expr, root: Global) -> bool:
        """As `@torch.library.custom_op(...)` and `@copied.register_fake` do."""
        text = ast.unparse(decorator).partition("(")[0]
        is_copied = root in self.owners.values()
        return text.startswith("torch.library.") or (is_copied and "register" in text)

    def _is_set_up(self, subject: Global) -> bool:
        module, name = subject
        if subject in self.owners.values() or name in module.imports:
            return True
        # A function, or an object of a library such as `torch.library.Library(...)`.
        definitions = module.definitions[name]
        used = self.names.used_by(module, definitions)
        is_library = any(each.name in each.module.imports for each in used)
        return is_library and not any(map(_is_for_tests, used))


def _is_for_tests(found: Global) -> bool:
    sources = found.module.imports.get(found.name, ())
    return found.is_protocol or any(source.package in _FOR_TESTS for source, _ in sources)
