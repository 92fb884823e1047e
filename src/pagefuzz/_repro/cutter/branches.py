"""Drops the branches that a case cannot take."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence

from pagefuzz._repro.cutter.scopes import Function
from pagefuzz._repro.cutter.source import Edit, Source

_JUMPS = ast.Return | ast.Raise | ast.Continue | ast.Break
# Each of these changes its function even where it never runs.
_DECLARATIONS = ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal


class Branches:
    """A rule for `rewritten`. `bindings` are all the values that some variables take together."""

    def __init__(
        self,
        bindings: Sequence[Mapping[str, object]],
        holds_in: Callable[[Function], bool] = lambda function: True,
    ) -> None:
        self.bindings, self.holds_in = bindings, holds_in
        self._truths: dict[str, bool | None] = {}

    def __call__(self, source: Source) -> Iterator[Edit]:
        for definition in source.tree.body:
            members = definition.body if isinstance(definition, ast.ClassDef) else [definition]
            for function in members:
                if isinstance(function, Function) and self.holds_in(function):
                    for node in ast.walk(function):
                        if hasattr(node, "body"):
                            yield from self._decided(source, node)
                            yield from _dead_code(source, node)

    def _decided(self, source: Source, node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.For):
            if self._truth(node.iter) is False and not node.orelse and _is_movable(source, node):
                yield *source.with_comments(node), "pass"
        elif isinstance(node, ast.If | ast.IfExp):
            test = self._reduced(node.test)
            if isinstance(test, ast.expr):
                if ast.dump(test) != ast.dump(node.test):
                    yield *source.span(node.test), ast.unparse(test)
            elif isinstance(node, ast.IfExp):
                taken = node.body if test else node.orelse
                text = source.text(*source.span(taken))
                is_bare = "\n" not in text and not isinstance(taken, ast.NamedExpr | ast.Yield)
                yield *source.span(node), text if is_bare else f"({text})"
            elif _is_movable(source, node):
                yield _taken(source, node, test)

    def _reduced(self, test: ast.expr) -> ast.expr | bool:
        """The condition's value, or what is left of it to decide."""
        if (truth := self._truth(test)) is not None:
            return truth
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self._reduced(test.operand)
            return not inner if isinstance(inner, bool) else ast.UnaryOp(test.op, inner)
        if not isinstance(test, ast.BoolOp):
            return test
        decisive, left = isinstance(test.op, ast.Or), list[ast.expr]()
        for operand in map(self._reduced, test.values):
            if isinstance(operand, ast.expr):
                left.append(operand)
            elif operand == decisive:
                return test if left else decisive  # What comes first may have effects.
        return ast.BoolOp(test.op, left) if len(left) > 1 else left[0] if left else not decisive

    def _truth(self, test: ast.expr) -> bool | None:
        text = ast.unparse(test)
        if text not in self._truths:
            self._truths[text] = None
            names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)} - {"len"}
            assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(test))
            if names and names <= self.bindings[0].keys() and not assigns:
                code = compile(text, "<condition>", "eval")
                try:
                    truths = {bool(eval(code, {}, binding)) for binding in self.bindings}
                except (ArithmeticError, AttributeError, LookupError, TypeError):
                    return None  # It has a meaning only for some, such as layers with a window.
                self._truths[text] = truths.pop() if len(truths) == 1 else None
        return self._truths[text]


def _taken(source: Source, node: ast.If, test: bool) -> Edit:
    start, end = source.start(node), source.with_comments(node)[1]
    body, is_elif = node.body if test else node.orelse, _is_elif(source, node)
    if not body:
        return source.without(node) if is_elif else (*source.with_comments(node), "pass")
    if _is_elif(source, body[0]):
        return start, source.start(body[0]) + len("elif"), "elif" if is_elif else "if"
    if is_elif:
        first, column = source.start(body[0]), body[0].col_offset
        return (
            start,
            end,
            f"else:\n{source.text(first - column, first)}{source.block(body, column)}",
        )
    return start, end, source.block(body, node.col_offset)


def _is_elif(source: Source, node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and source.data.startswith(b"elif", source.start(node))


def _starts_its_line(source: Source, node: ast.stmt) -> bool:
    return source.data[source.start(node) - node.col_offset : source.start(node)].isspace()


def _is_movable(source: Source, statement: ast.stmt) -> bool:
    """Whether its lines can be dedented or dropped, and all else keeps its meaning."""
    for node in ast.walk(statement):
        is_text = isinstance(node, ast.Constant) and node.lineno != node.end_lineno
        shares_a_line = isinstance(node, ast.stmt) and not _starts_its_line(source, node)
        if is_text or shares_a_line or isinstance(node, _DECLARATIONS):
            return False
    return True


def _dead_code(source: Source, node: ast.AST) -> Iterator[Edit]:
    """What a decided branch leaves behind."""
    for field in ("body", "orelse"):
        body = getattr(node, field, None)
        if not (isinstance(body, list) and len(body) > 1):
            continue
        for index, statement in enumerate(body):
            is_idle = isinstance(statement, ast.Pass) and (
                index or not all(isinstance(each, ast.Pass) for each in body)
            )
            is_dead = is_idle or any(isinstance(each, _JUMPS) for each in body[:index])
            if is_dead and all(_starts_its_line(source, each) for each in body):
                yield from [source.without(statement)] * _is_movable(source, statement)
