"""Writes values as Python that a person can read: runs are folded, and long lines wrapped."""

import re
from collections.abc import Container, Iterator, Sequence

import msgspec
import torch

_WIDTH = 100
_SHORTEST_RUN = 9
_LONGEST_PERIOD = 4


class _Code(str):
    """Source that we wrote, as opposed to text, which is always quoted."""

    def __repr__(self) -> str:
        return self


def literal(value: object, fields: Container[str] = (), indent: int = 0, used: int = 0) -> str:
    """Records keep only `fields`. `used` is the width of what precedes the value on its line."""
    parts = _parts(value, fields)
    if parts is None:
        if isinstance(value, torch.device):
            return f"torch.device({value.type!r})"
        return "torch.nan" if value != value else repr(value)
    opening, items, closing = parts
    pieces = [key + literal(item, fields, indent + 4, len(key)) for key, item in items]
    line = opening + ("" if isinstance(value, bytes) else ", ").join(pieces) + closing
    if "\n" not in line and indent + used + len(line) < _WIDTH:
        return line
    if isinstance(value, list) and len(value) == 1 and "struct(" in line:
        return f"[{literal(value[0], fields, indent, used + 1)}]"
    column = indent + used + len(opening)
    if opening == "struct(" and indent and all(column + len(x) < _WIDTH - 3 for x in pieces):
        return opening + f"\n{' ' * column}".join(_filled(pieces, column + 2)) + closing
    lines = pieces if isinstance(value, bytes) else _filled([*pieces, ""], indent + 4)
    inner = "".join(f"\n{' ' * (indent + 4)}{each}".rstrip() for each in lines)
    return f"{opening}{inner}\n{' ' * indent}{closing}"


def _filled(pieces: list[str], column: int) -> list[str]:
    """Short pieces share a line. Each record, sentence and large piece has its own."""
    lines, was_short = list[str](), False
    for number, piece in enumerate(pieces, 1):
        piece += "," * (number < len(pieces))
        is_short = not re.search(r"\n|^struct\(|^['\"]\S*[^:] ", piece)
        if not piece or (is_short and was_short and column + len(lines[-1] + piece) < _WIDTH):
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
        was_short = is_short
    return lines


def _parts(
    value: object, fields: Container[str]
) -> tuple[str, list[tuple[str, object]], str] | None:
    if isinstance(value, msgspec.Struct):
        return "struct(", [(f"{k}=", v) for k, v in msgspec.structs.asdict(value).items()], ")"
    if hasattr(value, "__dict__") and not isinstance(value, _Code):
        return "struct(", [(f"{k}=", v) for k, v in vars(value).items() if k in fields], ")"
    if isinstance(value, dict):
        return "{", [(f"{key!r}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list):
        numbers = all(item is None or isinstance(item, int) for item in value)
        return "[", [("", item) for item in (_folded(value) if numbers else value)], "]"
    if isinstance(value, tuple):
        items: list[tuple[str, object]] = [("", item) for item in value]
        return ("tuple([", items, "])") if len(value) == 1 else ("(", items, ")")
    if isinstance(value, bytes):
        return "(", [("", _Code(repr(value[at : at + 76]))) for at in range(0, len(value), 76)], ")"
    return None


def _folded(values: Sequence[int | None]) -> Iterator[object]:
    start = 0
    while start < len(values):
        end, source = max(_runs(values, start))
        is_long = end - start >= _SHORTEST_RUN
        yield _Code(source) if is_long else values[start]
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
