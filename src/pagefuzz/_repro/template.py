"""Keeps only the parts of a driver that a case needs.

`%if a`, `%if a or b`, `%if not a`, `%else` and `%end` stand on lines of their own, and `%if` may
also end a single line.
"""

from collections.abc import Collection, Mapping
from string import Template


def rendered(template: str, flags: Collection[str], values: Mapping[str, object]) -> str:
    lines, active = [], [True]
    for line in template.splitlines():
        code, _, condition = line.partition("%if ")
        if line.strip() == "%end":
            active.pop()
        elif line.strip() == "%else":
            active[-1] = not active[-1]
        elif condition and not code.strip():
            active.append(_holds(condition, flags))
        elif all(active) and (not condition or _holds(condition, flags)):
            lines.append(code.rstrip())
    return Template("\n".join(lines).strip()).substitute(values)


def _holds(condition: str, flags: Collection[str]) -> bool:
    terms = condition.strip().split(" or ")
    return any((term.removeprefix("not ") in flags) != term.startswith("not ") for term in terms)
