"""Builds HTML in which a plain string is always text, whoever wrote it."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import TypeAlias

from pagefuzz._report.text import printable

_LONGEST_TEXT = 6000


class Html(str):
    """Markup that this package made."""


Content: TypeAlias = "str | int | Iterable[Content] | None"


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """`name` may carry classes, as in `td.worst`."""
    element, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    listed = "".join(f' {key}="{_text(str(value))}"' for key, value in attributes.items() if value)
    return Html(f"<{element}{listed}>{_joined(content)}</{element}>")


def _joined(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str | int):
        return _text(str(content))
    return "".join(map(_joined, content or ()))


def _text(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[…]\n{text[-_LONGEST_TEXT // 2 :]}"
    return escape(printable(text))


def sampled(count: int, most: int, wanted: Sequence[int | None]) -> Iterator[int | range]:
    """Every index if there are few. Else the first wanted ones, and ranges for those between."""
    valid = dict.fromkeys(index for index in wanted if index is not None and 0 <= index < count)
    shown = range(count) if count <= most else sorted(list(valid)[:most])
    for previous, index in pairwise([-1, *shown, count]):
        if between := range(previous + 1, index):
            yield between if len(between) > 1 else between[0]
        if index < count:
            yield index
