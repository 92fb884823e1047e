"""Copies the definitions that some code uses, from however many modules, into one namespace."""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator

from pagefuzz._errors import UsageError
from pagefuzz._repro.cutter.modules import Global, Import, Module
from pagefuzz._repro.cutter.scopes import Definition, bound_names, references
from pagefuzz._repro.cutter.source import Edit, Source

# A script's records are dataclasses, and it has no msgspec.
_MSGSPEC_REPLACE, _REPLACE = Import("msgspec.structs", "replace"), Import("dataclasses", "replace")
_HINTS = ("annotation", "returns")
_FOR_TESTS = ("pagefuzz", "pytest", "hypothesis")


class Extract:
    def __init__(self, reserved: Iterable[str], keeps_supports: bool) -> None:
        self.keeps_supports = keeps_supports
        # What each of the script's globals stands for.
        self.owners: dict[str, object] = dict.fromkeys(reserved)
        self.kept: dict[Module, dict[ast.stmt, str]] = {}
        # Each with the script's name for it, and where it stood.
        self.imports: set[tuple[Import, str, Module, ast.stmt]] = set()

    def take(self, module: Module, name: str) -> str:
        """Copies a global and all that it uses. Returns what the script calls it."""
        found = module.resolve(name)
        if not isinstance(found, Global):
            cause = f"no statement of {module.name} defines {name!r}"
            raise UsageError(f"{cause}, so it cannot be copied")
        final = self._take(found)
        while effects := list(self._due_effects()):
            for owner, statement in effects:
                self._keep(owner, statement)
        return final

    def _take(self, found: Global) -> str:
        module, name = found
        final = self._claim(name, found) if name in module.definitions else None
        for source, statement in module.imports.get(name, ()):
            source = _REPLACE if source == _MSGSPEC_REPLACE else source
            final = final or self._claim(name, source.identity)
            self.imports.add((source, final, module, statement))
        for statement in module.definitions.get(name, ()):
            self._keep(module, statement)
        return final or name

    def _claim(self, name: str, owner: object) -> str:
        while hasattr(builtins, name) or self.owners.setdefault(name, owner) != owner:
            name += "_"
        return name

    def _keep(self, module: Module, statement: ast.stmt) -> None:
        if statement in self.kept.setdefault(module, {}):
            return
        self.kept[module][statement] = ""  # so that a cycle ends here
        hints = (getattr(node, field, None) for node in ast.walk(statement) for field in _HINTS)
        for name in ("*", *["annotations"] * any(hints)):
            self.imports |= {(x, name, module, at) for x, at in module.imports.get(name, ())}
        span = module.start(statement), module.with_comments(statement)[1]
        copy = Source(module.text(*span, self._removals(module, statement)))
        self.kept[module][statement] = copy.edited(self._renamings(module, statement, copy))

    def _removals(self, module: Module, statement: ast.stmt) -> Iterator[Edit]:
        """Imports of what is copied, and declarations that only pagefuzz reads."""
        for node in ast.walk(statement):
            if isinstance(node, ast.stmt) and node in module.link_statements:
                yield *module.span(node), "pass"
            for decorator in node.decorator_list if isinstance(node, Definition) else ():
                if any(each.is_protocol for each in module.used_by(decorator)[:1]):
                    end = re.compile(rb".*\n\s*").match(module.data, module.end(decorator))
                    assert end
                    yield module.data.rindex(b"@", 0, module.start(decorator)), end.end(), ""
            if isinstance(node, ast.ClassDef) and not self.keeps_supports:
                for member in node.body:
                    if re.match(r"supports\s*[:=]", module.text(*module.span(member))):
                        is_alone = len(node.body) == 1
                        yield (*module.span(member), "pass") if is_alone else module.without(member)

    def _renamings(self, module: Module, original: ast.stmt, copy: Source) -> Iterator[Edit]:
        """Takes each global that the statement names, and gives it the script's name for it."""
        (statement,) = copy.tree.body
        for chain in references(statement):
            found, node = module.follow(chain)
            if ast.unparse(chain[-1]) == "msgspec.structs.replace":
                name = self._claim("replace", _REPLACE.identity)
                self.imports.add((_REPLACE, name, module, original))
                yield *copy.span(chain[-1]), name
            elif found:
                yield *copy.span(node), self._take(found)
            elif ast.unparse(node) == "__file__":
                yield *copy.span(node), repr(str(module.path.resolve()))
        finals = {name: self._take(Global(module, name)) for name in sorted(bound_names(statement))}
        if isinstance(statement, Definition):
            heading = re.search(rb"^(?:async )?(?:def|class)\s+([^\s(:\[]+)", copy.data, re.M)
            assert heading
            yield *heading.span(1), finals[statement.name]
        for each in ast.walk(statement):
            if isinstance(each, ast.Global):
                names = (self._take(Global(module, name)) for name in each.names)
                yield *copy.span(each), f"global {', '.join(names)}"

    def _due_effects(self) -> Iterator[tuple[Module, ast.stmt]]:
        """Statements that nothing names, but that set up a library or something that was copied."""
        for module, kept in self.kept.items():
            for statement in (each for each in module.effects if each not in kept):
                decorators = getattr(statement, "decorator_list", None)
                used = module.used_by(*decorators or [statement])
                if not used or any(map(_is_for_tests, used)):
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
        used = module.used_by(*module.definitions[name])
        is_library = any(each.name in each.module.imports for each in used)
        return is_library and not any(map(_is_for_tests, used))


def _is_for_tests(found: Global) -> bool:
    sources = found.module.imports.get(found.name, ())
    return found.is_protocol or any(source.package in _FOR_TESTS for source, _ in sources)
