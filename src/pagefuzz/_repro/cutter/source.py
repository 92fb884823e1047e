"""Edits Python source as text, so that its comments and layout stay as they were written."""

import ast
import re
from collections.abc import Callable, Iterable
from itertools import accumulate

Located = ast.stmt | ast.expr
# Replaces the bytes from one offset to another.
Edit = tuple[int, int, str]
Rule = Callable[["Source"], Iterable[Edit]]


class Source:
    def __init__(self, text: str) -> None:
        self.data, self.tree = text.encode(), ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self._lines = self.data.split(b"\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]

    def start(self, node: Located) -> int:
        """A definition starts at its first decorator."""
        if decorators := getattr(node, "decorator_list", None):
            return self.data.rindex(b"@", 0, self.start(decorators[0]))
        return self._starts[node.lineno - 1] + node.col_offset

    def end(self, node: Located) -> int:
        return self._starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def span(self, node: Located) -> tuple[int, int]:
        return self.start(node), self.end(node)

    def with_comments(self, node: Located) -> tuple[int, int]:
        """From the comment above the node to the end of the one beside it."""
        start = self.start(node)
        line = self.data.count(b"\n", 0, start)
        while line and self._lines[line - 1].lstrip().startswith(b"#"):
            line -= 1
            start = self.data.index(b"#", self._starts[line])
        comment = re.compile(rb"[ \t]*#.*").match(self.data, self.end(node))
        return start, comment.end() if comment else self.end(node)

    def without(self, node: ast.stmt) -> Edit:
        """Removes the node's lines and comments, and leaves no two blank lines together."""
        start, end = self.with_comments(node)
        start = self.data.rfind(b"\n", 0, start)
        is_apart = self.data.endswith((b"\n", b":"), 0, start)
        return start, end + (is_apart and self.data.startswith(b"\n\n", end)), ""

    def text(self, start: int, end: int, edits: Iterable[Edit] = ()) -> str:
        """Of edits that overlap, the first and widest is made."""
        parts = []
        for first, last, replacement in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
            if start <= first and last <= end:
                parts += [self.data[start:first].decode(), replacement]
                start = last
        return "".join(parts) + self.data[start:end].decode()

    def edited(self, edits: Iterable[Edit]) -> str:
        return self.text(0, len(self.data), edits)

    def block(self, body: list[ast.stmt], edits: Iterable[Edit] = ()) -> str:
        """Some statements and their comments."""
        return self.text(self.with_comments(body[0])[0], self.with_comments(body[-1])[1], edits)


def rewritten(text: str, *rules: Rule) -> str:
    """Applies the first rule that has edits to make, until none has."""
    while True:
        source = Source(text)
        if not (edits := next(filter(None, (list(rule(source)) for rule in rules)), None)):
            return text
        text = source.edited(edits)
