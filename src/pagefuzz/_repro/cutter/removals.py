"""Edits that take out of copied code whatever only pagefuzz needs."""

import ast
import re
from collections.abc import Iterator

from pagefuzz._repro.cutter.modules import Module
from pagefuzz._repro.cutter.names import Names
from pagefuzz._repro.cutter.scopes import (
    Definition,
    Function,
    arguments_of,
    bound_names,
    dotted,
    references,
)
from pagefuzz._repro.cutter.source import Edit


def removals(
    names: Names, module: Module, statement: ast.stmt, keeps_supports: bool
) -> Iterator[tuple[ast.AST, Edit]]:
    """Declarations, annotations with our types, and imports of what was copied."""
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and node in module.link_statements:
            yield node, (*module.span(node), "pass")
        if isinstance(node, Function):
            for argument in arguments_of(node):
                if argument.annotation and _is_ours(names, module, argument.annotation):
                    yield argument.annotation, (*module.span(argument), argument.arg)
            if node.returns and _is_ours(names, module, node.returns):
                arrow = module.data.rindex(b")", 0, module.start(node.returns)) + 1
                yield (
                    node.returns,
                    (arrow, module.data.index(b":", module.end(node.returns)), ""),
                )
        for decorator in node.decorator_list if isinstance(node, Definition) else ():
            if _is_declaration(names, module, decorator):
                at = module.data.rindex(b"@", 0, module.start(decorator))
                end = re.compile(rb".*\n\s*").match(module.data, module.end(decorator))
                assert end
                yield decorator, (at, end.end(), "")
        if isinstance(node, ast.AnnAssign) and _is_ours(names, module, node.annotation):
            hint = node.annotation
            if "ClassVar" not in ast.unparse(hint):
                yield hint, (*module.span(hint), "object")
        elif isinstance(node, ast.ClassDef) and not keeps_supports:
            for member in node.body:
                if not isinstance(member, Definition) and bound_names([member]) == {"supports"}:
                    is_alone = len(node.body) == 1
                    yield (
                        member,
                        (*module.span(member), "pass") if is_alone else module.without(member),
                    )


def _is_ours(names: Names, module: Module, annotation: ast.expr) -> bool:
    for chain in references(annotation, ()):
        found, node = names.follow(module, chain)
        if ast.unparse(node) in module.typing_only or (found and found.is_protocol):
            return True
    return False


def _is_declaration(names: Names, module: Module, decorator: ast.expr) -> bool:
    if not (isinstance(decorator, ast.Call) and dotted(decorator.func)):
        return False
    found, _ = names.follow(module, dotted(decorator.func))
    return bool(found and found.is_protocol)
