"""Which globals a top-level statement binds and uses. Python's compiler decides what is global."""

import ast
import dis
from collections.abc import Iterator
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Reference = ast.Name | ast.Attribute
_BINDS = ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME")


def bound_names(statement: ast.stmt) -> set[str]:
    return {x.argval for x in dis.get_instructions(_compiled(statement)) if x.opname in _BINDS}


def references(node: ast.stmt | ast.expr) -> Iterator[list[Reference]]:
    """Each use of a global, in order. For `a.b.c`, the nodes of `a`, `a.b` and `a.b.c`."""
    places, nodes = set(_global_places(_compiled(node), is_module=True)), list(ast.walk(node))
    attributes = {each.value: each for each in nodes if isinstance(each, ast.Attribute)}
    names = {(x.lineno, x.col_offset, x.id): x for x in nodes if isinstance(x, ast.Name)}
    # Python skips a local variable's annotation, but Triton does not.
    hints = {y for x in nodes if isinstance(x, ast.AnnAssign) for y in ast.walk(x.annotation)}
    for place in sorted(each for each in names if each in places or names[each] in hints):
        chain: list[Reference] = [names[place]]
        while chain[-1] in attributes:
            chain.append(attributes[chain[-1]])
        yield chain


def _compiled(node: ast.stmt | ast.expr) -> CodeType:
    statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
    return compile(ast.Module([statement], []), "<copied>", "exec", optimize=0)


def _global_places(code: CodeType, is_module: bool = False) -> Iterator[tuple[object, ...]]:
    # In a class's `TILE = TILE`, the value is the module's and the target is the class's.
    members = set()
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _global_places(each.argval)
        elif each.opname == "STORE_NAME" and not is_module:
            members.add(each.argval)
        elif "GLOBAL" in each.opname or ("_NAME" in each.opname and each.argval not in members):
            assert each.positions
            yield each.positions.lineno, each.positions.col_offset, each.argval
