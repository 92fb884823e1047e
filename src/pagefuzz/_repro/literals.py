"""Writes values as Python that a person can read: runs are folded, and long lines wrapped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_WIDTH = 100
_SHORTEST_RUN = 9
_LONGEST_PERIOD = 4


@dataclass(frozen=True)
class Code:
    """Source that we wrote, as opposed to text, which is always quoted."""

    source: str


@dataclass(frozen=True)
class Call:
    function: str
    fields: dict[str, object]


def literal(value: object, indent: int = 0, used: int = 0) -> str:
    """`used` is the width of what precedes the value on its first line, past the indent."""
    parts = _parts(value)
    if parts is None:
        return value.source if isinstance(value, Code) else repr(value)
    opening, items, closing = parts
    pieces = [key + literal(item, indent + 4, len(key)) for key, item in items]
    line = opening + ", ".join(pieces) + closing
    if "\n" not in line and indent + used + len(line) < _WIDTH:
        return line
    lines = [""]
    for piece in pieces:
        # Only short pieces share a line, so that each large one starts its own.
        shares = not re.search(r"\n|struct\(", lines[-1] + piece) and piece[0] not in "'\""
        if lines[-1] and not (shares and indent + len(lines[-1]) + len(piece) + 6 <= _WIDTH):
            lines.append("")
        lines[-1] += f" {piece}," if lines[-1] else f"{piece},"
    inner = "".join(f"\n{' ' * (indent + 4)}{each}" for each in lines)
    return f"{opening}{inner}\n{' ' * indent}{closing}"


def _parts(value: object) -> tuple[str, list[tuple[str, object]], str] | None:
    if isinstance(value, Call):
        return f"{value.function}(", [(f"{k}=", v) for k, v in value.fields.items()], ")"
    if isinstance(value, dict):
        return "{", [(f"{key!r}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list):
        numbers = all(item is None or isinstance(item, int) for item in value)
        return "[", [("", item) for item in (_folded(value) if numbers else value)], "]"
    if isinstance(value, tuple) and len(value) > 1:
        return "(", [("", item) for item in value], ")"
    return None


def _folded(values: Sequence[int | None]) -> Iterator[object]:
    start = 0
    while start < len(values):
        end, source = max(_runs(values, start))
        is_long = end - start >= _SHORTEST_RUN
        yield Code(source) if is_long else values[start]
        start = end if is_long else start + 1


def _runs(values: Sequence[int | None], start: int) -> Iterator[tuple[int, str]]:
    """The end and the source of each repeat or progression that begins at `start`."""
    for period in range(1, _LONGEST_PERIOD + 1):
        unit, end = values[start : start + period], start + period
        while values[end : end + period] == unit and len(unit) == period:
            end += period
        yield min(end, len(values)), f"*{list(unit)} * {(end - start) // period}"
    first, second = [*values[start : start + 2], None][:2]
    if first is not None and second is not None and (step := second - first):
        end = start + 2
        while end < len(values) and values[end] == first + step * (end - start):
            end += 1
        stride = f", {step}" * (step != 1)
        yield end, f"*range({first}, {first + step * (end - start)}{stride})"
