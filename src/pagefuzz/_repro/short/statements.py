"""Turns recorded statements into what a person would write."""

import ast
from collections import Counter
from collections.abc import Collection, Iterator

from pagefuzz._repro.short.tracing import VARIABLE, Statement

_WIDTH = 100


def written(
    statements: list[Statement], names: dict[str, str], taken: Collection[str], is_error: bool
) -> Iterator[str]:
    """The last statement and what it needs. An error needs only the calls that share its data."""
    needed, kept = set[str](), list[Statement]()
    for each in reversed(statements):
        reads = _variables(each.code)
        matters = each.has_effects and (needed.intersection(reads) if is_error else reads)
        if not kept or matters or needed.intersection(each.targets):
            kept.insert(0, each)
            needed.update(reads)
    uses = Counter(variable for each in kept for variable in _variables(each.code))
    defined = {target for each in statements for target in each.targets}
    meanings = {variable: names[variable] for variable in needed - defined}
    in_use = set(taken)

    def named(variable: str) -> str:
        if not uses[variable]:
            return "_" if VARIABLE.fullmatch(variable) else variable
        stem = name = names.get(variable, "result")
        for number in range(2, len(in_use) + 3):
            name = f"{stem}{number}" if name in in_use else name
        in_use.add(name)
        return meanings.setdefault(variable, name)

    for each in kept:
        code = VARIABLE.sub(lambda match: meanings[match[0]], each.code)
        counts = [uses[target] for target in each.targets]
        if counts == [1] and not each.has_effects:
            meanings[each.targets[0]] = code
        else:
            yield wrapped(
                f"{', '.join(map(named, each.targets))} = {code}" if any(counts) else code
            )


def wrapped(statement: str) -> str:
    """A long call gets its arguments on lines of their own."""
    call = getattr(ast.parse(statement).body[0], "value", None)
    if len(statement) <= _WIDTH or not isinstance(call, ast.Call):
        return statement
    callee, *arguments = (
        ast.get_source_segment(statement, each) or ""
        for each in (call.func, *call.args, *call.keywords)
    )
    lines = [f"{statement[: call.col_offset]}{callee}(", "   "]
    for argument in arguments:
        if len(f"{lines[-1]} {argument},") > _WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {argument},"
    return "\n".join([*lines, ")"])


def _variables(code: str) -> list[str]:
    return [match[0] for match in VARIABLE.finditer(code)]
