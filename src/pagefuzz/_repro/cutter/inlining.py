"""Makes our own code shorter: no annotations, and no function that is called only once."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from pagefuzz._repro.cutter.scopes import Function, arguments_of, bound_names, dotted, references
from pagefuzz._repro.cutter.source import Edit, Source, moved

_LONGEST_CALLER = 60
# These may evaluate a call never, or more than once.
_LAZY = ast.comprehension | ast.IfExp | ast.BoolOp | ast.Lambda


def without_annotations(source: Source) -> Iterator[Edit]:
    """A rule for `rewritten`. A function that returns a NamedTuple returns a plain one."""
    for match in re.finditer(rb"  # (type: ignore\[.*?\]|fmt: skip)", source.data):
        yield *match.span(), ""
    tuples = re.findall(r"^class (\w+)\(NamedTuple\)", source.data.decode(), re.M)
    for node in ast.walk(source.tree):
        match node:
            case ast.FunctionDef(returns=ast.expr() as returns):
                for argument in arguments_of(node):
                    argument.annotation = None
                start = source.data.index(b"(", source.data.index(b"def ", source.start(node)))
                yield start, source.end(returns), f"({ast.unparse(node.args)})"
            case ast.AnnAssign(value=ast.expr()):
                yield source.end(node.target), source.end(node.annotation), ""
            case ast.Return(ast.Call(ast.Name() as record, keywords=[])) if record.id in tuples:
                yield *source.span(record), ""


def inlining(source: Source, kept: Collection[str], taken: Collection[str]) -> list[Edit]:
    """A rule for `rewritten`, shortest function first. `taken` are the script's other globals."""
    parents = {node: each for each in ast.walk(source.tree) for node in ast.iter_child_nodes(each)}
    names = {node.id: node for node in parents if isinstance(node, ast.Name)}
    uses = Counter(node.id for node in parents if isinstance(node, ast.Name))
    functions = [each for each in source.tree.body if isinstance(each, ast.FunctionDef)]
    for function in sorted(functions, key=_lines):
        if uses[function.name] == 1 and function.name not in kept and not function.decorator_list:
            path: list[ast.AST] = [names[function.name]]
            while parents[path[-1]] is not source.tree:
                path.append(parents[path[-1]])
            if edit := _pasted(source, function, path, taken):
                return [source.without(function), edit]
    return []


def _pasted(
    source: Source, function: ast.FunctionDef, path: list[ast.AST], taken: Collection[str]
) -> Edit | None:
    """`path` leads from the function's name up to the top-level statement that calls it."""
    name, call, *_, caller = path
    statement = next(node for node in path if isinstance(node, ast.stmt))
    body = function.body[ast.get_docstring(function) is not None :]
    result = body[-1].value if body and isinstance(body[-1], ast.Return) else None
    body, outer = body[: len(body) - bool(result)], path[2 : path.index(statement) + 1]
    if not (
        isinstance(call, ast.Call)
        and call.func is name
        and len(call.args) == len(function.args.args)
        and isinstance(statement, ast.Assign | ast.Expr | ast.Return)
        and isinstance(caller, ast.stmt)
        and _lines(caller) + _lines(function) <= _LONGEST_CALLER
        and not any(
            isinstance(node, _LAZY) for each in outer for node in ast.iter_child_nodes(each)
        )
        and not any(isinstance(node, ast.Return) for each in body for node in ast.walk(each))
    ):
        return None

    # A parameter is replaced by its argument if that costs nothing, and is otherwise assigned it.
    assigned, used = bound_names(body), _names([*body, *filter(None, [result])])
    lines, edits, read = [], list[Edit](), set[str]()
    for parameter, argument in zip(function.args.args, call.args, strict=True):
        text, uses = source.text(*source.span(argument)), [n for n in used if n.id == parameter.arg]
        if text == parameter.arg or not uses:
            continue
        read |= {each.id for each in _names([argument])} - {parameter.arg}
        is_brief = len(uses) == 1 and isinstance(argument, ast.Subscript | ast.Dict | ast.Tuple)
        is_free = dotted(argument) or isinstance(argument, ast.Constant) or is_brief
        if is_free and parameter.arg not in assigned:
            edits += [(*source.span(use), text) for use in uses]
        else:
            lines.append(f"{parameter.arg} = {text}")
            assigned.add(parameter.arg)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    live = _live_names(caller, statement, path) if isinstance(caller, Function) else set(taken)
    if assigned & (read | (live - bound_names(targets))):
        return None

    column = statement.col_offset
    lines += [source.block(body, column, edits)] if body else []
    if result and [ast.unparse(result)] != [ast.unparse(each) for each in targets]:
        value = moved(
            source.text(*source.span(result), edits), column - function.body[0].col_offset
        )
        is_argument = call in getattr(path[2], "args", ()) and not isinstance(result, ast.Tuple)
        is_atom = isinstance(result, ast.Name | ast.Call | ast.Tuple) and value == ast.unparse(
            result
        )
        is_bare = call is statement.value or is_argument or is_atom
        edit = *source.span(call), value if is_bare else f"({value})"
        lines.append(source.text(*source.span(statement), [edit]))
    return *source.span(statement), f"\n{' ' * column}".join(lines) or "pass"


def _live_names(caller: Function, statement: ast.stmt, path: list[ast.AST]) -> set[str]:
    """The caller's variables that are set before the call, and may be read after it."""
    loops = [node.lineno for node in path if isinstance(node, ast.For | ast.While)]
    names = _names(caller.body, ignored=[] if loops else [path[1]])
    before = {name.id for name in names if name.lineno < statement.lineno}
    after = {name.id for name in names if name.lineno >= min(loops, default=statement.lineno)}
    return after & (before | {argument.arg for argument in arguments_of(caller)})


def _names(nodes: Iterable[ast.AST], ignored: Collection[ast.AST] = ()) -> list[ast.Name]:
    chains = (chain for node in nodes for chain in references(node, ignored))
    return [name for name, *_ in chains if isinstance(name, ast.Name)]


def _lines(node: ast.stmt) -> int:
    return (node.end_lineno or 0) - node.lineno
