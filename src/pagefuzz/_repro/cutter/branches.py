"""Rules for `rewritten` that drop annotations, and the branches that a case cannot take.

They are only for our own code, where no condition has effects and no two statements share a line.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from pagefuzz._repro.cutter.source import Edit, Source


def annotations(source: Source) -> Iterator[Edit]:
    """A function that returns a NamedTuple returns a plain one."""
    for match in re.finditer(rb"  # (type: ignore\[.*?\]|fmt: skip)", source.data):
        yield *match.span(), ""
    tuples = re.findall(r"^class (\w+)\(NamedTuple\)", source.data.decode(), re.M)
    fields = {x for each in source.tree.body if isinstance(each, ast.ClassDef) for x in each.body}
    for node in source.nodes:
        match node:
            case ast.FunctionDef(returns=ast.expr() as returns):
                for argument in ast.walk(node.args):
                    if isinstance(argument, ast.arg):
                        argument.annotation = None
                start = source.data.index(b"(", source.data.index(b"def ", source.start(node)))
                yield start, source.end(returns), f"({ast.unparse(node.args)})"
            case ast.AnnAssign(value=ast.expr()) if node not in fields:
                yield source.end(node.target), source.end(node.annotation), ""
            case ast.Return(ast.Call(ast.Name() as record, keywords=[])) if record.id in tuples:
                yield *source.span(record), ""


class Branches:
    """`bindings` are all the values that some variables take together."""

    def __init__(self, bindings: Sequence[Mapping[str, object]]) -> None:
        self.bindings = bindings
        self._truths: dict[str, set[bool]] = {}

    def __call__(self, source: Source) -> Iterator[Edit]:
        return iter(list(self._decided(source)) or _dead_code(source))

    def _decided(self, source: Source) -> Iterator[Edit]:
        for node in source.nodes:
            if isinstance(node, ast.If | ast.IfExp):
                test = self._reduced(node.test)
                if isinstance(test, ast.expr):
                    if ast.dump(test) != ast.dump(node.test):
                        yield *source.span(node.test), ast.unparse(test)
                elif isinstance(node, ast.IfExp):
                    yield *source.span(node), ast.unparse(node.body if test else node.orelse)
                else:
                    yield _taken(source, node, node.body if test else node.orelse)

    def _reduced(self, test: ast.expr) -> ast.expr | bool:
        """The condition's value, or what is left of it to decide."""
        if isinstance(test, ast.Constant):  # an argument that was inlined
            return bool(test.value)
        if len(truths := self._truths_of(test)) == 1:
            return True in truths
        if not isinstance(test, ast.BoolOp):
            return test
        decisive, operands = isinstance(test.op, ast.Or), list(map(self._reduced, test.values))
        left = [operand for operand in operands if isinstance(operand, ast.expr)]
        if decisive in operands:
            return decisive
        return ast.BoolOp(test.op, left) if len(left) > 1 else left[0] if left else not decisive

    def _truths_of(self, test: ast.expr) -> set[bool]:
        """Empty if it needs other variables, or has a meaning only for some of the bindings."""
        text = ast.unparse(test)
        if text not in self._truths:
            self._truths[text] = set()
            names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)} - {"len"}
            if names and names <= self.bindings[0].keys():
                code = compile(text, "<condition>", "eval")
                with suppress(ArithmeticError, AttributeError, LookupError, TypeError):
                    self._truths[text] = {bool(eval(code, {}, each)) for each in self.bindings}
        return self._truths[text]


def _taken(source: Source, node: ast.If, body: list[ast.stmt]) -> Edit:
    """Replaces an `if` or an `elif`, and all that follows it, by one of its branches."""
    start, end, is_elif = source.start(node), source.with_comments(node)[1], _is_elif(source, node)
    if not body:
        return source.without(node) if is_elif else (*source.with_comments(node), "pass")
    if _is_elif(source, body[0]):
        return start, source.start(body[0]) + len("elif"), "elif" if is_elif else "if"
    if is_elif:
        return start, end, f"else:\n{' ' * body[0].col_offset}{source.block(body)}"
    return start, end, source.block(body).replace("\n    ", "\n")


def _is_elif(source: Source, node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and source.data.startswith(b"elif", source.start(node))


def _dead_code(source: Source) -> Iterator[Edit]:
    """What a decided branch leaves behind."""
    for node in source.nodes:
        for _, block in ast.iter_fields(node):
            for first, second in pairwise(block if isinstance(block, list) else ()):
                if isinstance(first, ast.Return) or isinstance(second, ast.Pass):
                    yield source.without(second)
                elif isinstance(first, ast.Pass):
                    yield source.without(first)
