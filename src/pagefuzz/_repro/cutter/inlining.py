"""Pastes each of our functions that is called only once into its caller. That halves a script."""

import ast
from collections import Counter
from collections.abc import Iterator

from pagefuzz._repro.cutter.scopes import bound_names, references
from pagefuzz._repro.cutter.source import Edit, Source

_LONGEST_CALLER = 60
# A reader of a bug report will want to check this one by itself.
_KEPT_APART = "reference"


def inlining(source: Source) -> Iterator[Edit]:
    """Pastes the shortest. Its call must be a statement, or all that one assigns or returns."""
    uses = Counter(node.id for node in source.nodes if isinstance(node, ast.Name))
    functions = {each.name: each for each in source.tree.body if isinstance(each, ast.FunctionDef)}
    calls = []
    for caller in functions.values():
        for statement in ast.walk(caller):
            if isinstance(statement, ast.Assign | ast.Expr | ast.Return):
                match statement.value:
                    case ast.Call(ast.Name(name), keywords=[]) as call if name in functions:
                        if uses[name] == 1 and name != _KEPT_APART:
                            calls.append((functions[name], caller, statement, call))
    for function, caller, statement, call in sorted(calls, key=lambda each: _lines(each[0])):
        is_short = _lines(caller) + _lines(function) <= _LONGEST_CALLER
        if is_short and (text := _pasted(source, function, caller, statement, call)):
            yield from (source.without(function), (*source.span(statement), text))
            return


def _pasted(
    source: Source, function: ast.FunctionDef, caller: ast.AST, statement: ast.stmt, call: ast.Call
) -> str | None:
    """What takes the place of `statement`, or None if pasting could change the meaning."""
    body = function.body[ast.get_docstring(function) is not None :]
    result = body[-1].value if isinstance(body[-1], ast.Return) else None
    body = body[:-1] if result else body
    jumps = any(isinstance(x, ast.Return | ast.Yield) for each in body for x in ast.walk(each))
    if jumps or function.decorator_list or len(call.args) != len(function.args.args):
        return None

    # A parameter is replaced by its argument if that costs nothing, and is otherwise assigned it.
    assigned = {name for each in body for name in bound_names(each)}
    used = [name for each in body for name, *_ in references(each)]
    used += [name for name, *_ in references(result)] if result else []
    lines, edits, read = [], list[Edit](), set[str]()
    for parameter, argument in zip(function.args.args, call.args, strict=True):
        text, uses = ast.unparse(argument), [x for x in used if ast.unparse(x) == parameter.arg]
        if text == parameter.arg or not uses:
            continue
        read |= {name.id for name in _names(argument)} - {parameter.arg}
        is_free = isinstance(argument, ast.Name | ast.Attribute | ast.Constant)
        if is_free and parameter.arg not in assigned:
            edits += [(*source.span(use), text) for use in uses]
        else:
            lines.append(f"{parameter.arg} = {text}")
            assigned.add(parameter.arg)
    if assigned & (read | _live_names(caller, statement, call)):
        return None

    if body:
        lines.append(source.block(body, edits))
    target = source.text(source.start(statement), source.start(call))
    value = source.text(*source.span(result), edits) if result else "None"
    if (target or result) and target != f"{value} = ":
        lines.append(target + value)
    return "\n    ".join(lines).replace("\n    ", "\n" + " " * statement.col_offset) or "pass"


def _live_names(caller: ast.AST, statement: ast.stmt, call: ast.Call) -> set[str]:
    """The caller's variables that are set before the statement, and may be read after it."""
    loops = [x for x in ast.walk(caller) if isinstance(x, ast.For) and statement in ast.walk(x)]
    names, start = _names(caller) - _names(statement), min(x.lineno for x in [*loops, statement])
    before = {x.id for x in names if x.lineno < statement.lineno}
    before |= {x.arg for x in ast.walk(caller) if isinstance(x, ast.arg)}
    after = {x.id for x in (_names(caller) if loops else names) if x.lineno >= start}
    return (before & after) - {x.id for x in _names(statement) - _names(call)}


def _names(node: ast.AST) -> set[ast.Name]:
    return {each for each in ast.walk(node) if isinstance(each, ast.Name)}


def _lines(node: ast.stmt) -> int:
    return (node.end_lineno or 0) - node.lineno
