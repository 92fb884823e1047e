"""Edits that take out of copied code whatever only pagefuzz needs."""

import ast
import re
from collections.abc import Iterator

from pagefuzz._repro.modules import Module
from pagefuzz._repro.names import Names
from pagefuzz._repro.scopes import (
    Definition,
    Function,
    arguments_of,
    bound_names,
    dotted,
    global_references,
)

# Replaces the bytes from one offset to another.
Edit = tuple[int, int, str]


def removals(
    names: Names, module: Module, statement: ast.stmt, keeps_supports: bool
) -> Iterator[tuple[ast.AST, Edit]]:
    """Declarations, annotations with our types, and imports of what was copied."""
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and node in module.link_statements:
            yield node, (module.start(node), module.end(node), "pass")
        if isinstance(node, Function):
            for argument in arguments_of(node):
                if argument.annotation and _is_ours(names, module, argument.annotation):
                    span = module.start(argument), module.end(argument)
                    yield argument.annotation, (*span, argument.arg)
            if node.returns and _is_ours(names, module, node.returns):
                arrow = module.source.rindex(b")", 0, module.start(node.returns)) + 1
                yield (
                    node.returns,
                    (arrow, module.source.index(b":", module.end(node.returns)), ""),
                )
        for decorator in node.decorator_list if isinstance(node, Definition) else ():
            if _is_declaration(names, module, decorator):
                at = module.source.rindex(b"@", 0, module.start(decorator))
                end = re.compile(rb".*\n\s*").match(module.source, module.end(decorator))
                assert end
                yield decorator, (at, end.end(), "")
        if isinstance(node, ast.AnnAssign) and _is_ours(names, module, node.annotation):
            hint = node.annotation
            if "ClassVar" not in ast.unparse(hint):
                yield hint, (module.start(hint), module.end(hint), "object")
        elif isinstance(node, ast.ClassDef) and not keeps_supports:
            for member in node.body:
                if not isinstance(member, Definition) and bound_names([member]) == {"supports"}:
                    if len(node.body) > 1:
                        yield member, (*module.whole_lines(member), "")
                    else:
                        yield member, (module.start(member), module.end(member), "pass")


def _is_ours(names: Names, module: Module, annotation: ast.expr) -> bool:
    for chain in global_references(annotation, ()):
        found, node = names.follow(module, chain)
        if ast.unparse(node) in module.typing_only or (found and found.is_protocol):
            return True
    return False


def _is_declaration(names: Names, module: Module, decorator: ast.expr) -> bool:
    if not (isinstance(decorator, ast.Call) and dotted(decorator.func)):
        return False
    found, _ = names.follow(module, dotted(decorator.func))
    return bool(found and found.is_protocol)
