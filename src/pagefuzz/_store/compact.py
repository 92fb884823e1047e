"""Format 2, which writes a run of like steps, rows, layers or pages once. Works on JSON tables.

An item with `repeat` stands for that many, each `add_...` further than the one before. Steps that
repeat in turn are the `steps` of one item. Among pages, "5..9" is a range and "0*4" is four zeros.
A row takes as many pages as its length needs, from its own `pages`, or else from those that its
request last listed.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise, starmap
from typing import Annotated, Any

from msgspec import Meta

from pagefuzz._errors import BadField, require, within
from pagefuzz.scenario import Layer, Row, Scenario, Step
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._types import EVICTED
from pagefuzz.scenario._validate import MAX_LAYERS, MAX_ROWS, MAX_STEPS, MAX_TABLE_ENTRIES

Table = dict[str, Any]

_SHORTEST_RUN = 4
_STEP_KEYS = ("request", "kv_len", "pages")
_PAGE_RUN = re.compile(r"(-?\d{1,10})(\.\.|\*)(-?\d{1,10})")
# In page entries, so that a short file cannot ask for much more memory than a long one may.
_ITEM_SIZE, _MOST_SIZE = 16, 3 * MAX_TABLE_ENTRIES


class _Layers(Layer, frozen=True, kw_only=True):
    repeat: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 1
    add_id: int = 0


class _Rows(Row, frozen=True, kw_only=True):
    pages: tuple[tuple[Any, ...], ...] = ()
    repeat: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 1
    add_request: int = 0
    add_pages: int = 0


class _Steps(Step, frozen=True, kw_only=True):
    rows: tuple[_Rows, ...]
    repeat: Annotated[int, Meta(ge=1, le=MAX_STEPS)] = 1
    add_request: int = 0
    add_kv_len: int = 0
    add_pages: int = 0
    keep_requests: int = 0


class _Turns(_Steps, frozen=True, kw_only=True):
    rows: tuple[_Rows, ...] = ()
    steps: Annotated[tuple[_Steps, ...], Meta(min_length=1)] = ()


class CompactScenario(Scenario, frozen=True, kw_only=True):
    """The keys and types that `expanded` relies on."""

    layers: tuple[_Layers, ...]
    steps: tuple[_Turns, ...]


def _later(item: Table, times: int, adds: dict[str, int], keep: int = 0) -> Table:
    """A step's `adds` go to its live rows. With `keep`, lower requests grow and others are new."""

    def shifted(value: Any, by: int) -> Any:
        if isinstance(value, tuple):
            return tuple(shifted(each, by) for each in value)
        return value if value in (None, EVICTED) else value + by

    def of_row(request: int | None) -> dict[str, int]:
        if request is None:
            return {}
        stays = request < keep
        return {key: add for key, add in adds.items() if not keep or stays == (key == "kv_len")}

    if "steps" in item:
        return item | {"steps": [_later(step, times, adds, keep) for step in item["steps"]]}
    if "rows" in item:
        return item | {"rows": [_later(row, times, of_row(row["request"])) for row in item["rows"]]}
    later = item | {key: shifted(item.get(key), times * add) for key, add in adds.items()}
    if times and adds.keys().isdisjoint(("request", "pages")):
        later.pop("pages", None)  # the request has listed them
    return later


def compacted(scenario: Table) -> Table:
    """From `to_builtins` of a valid scenario."""
    steps = [step | {"rows": list(map(dict, step["rows"]))} for step in scenario["steps"]]
    listing: dict[int | None, Table] = {}
    for row in (row for step in steps for row in step["rows"]):
        last = listing.get(row["request"])
        pairs = zip(last["pages"], row["pages"], strict=True) if last else ()
        if last and all(old[: len(new)] == new[: len(old)] for old, new in pairs):
            last["pages"] = max(last["pages"], row.pop("pages"))
        else:
            listing[row["request"]] = row

    steps = list(_in_turns(_item_runs(steps, *_STEP_KEYS)))
    for step in _flattened(steps):
        step["rows"] = _item_runs(step["rows"], "request", "pages")
        for row in (row for row in step["rows"] if "pages" in row):
            row["pages"] = list(map(_page_runs, row["pages"]))
    return scenario | {"layers": _item_runs(scenario["layers"], "id"), "steps": steps}


def _flattened(items: Iterable[Table]) -> Iterator[Table]:
    return (step for item in items for step in item.get("steps", [item]))


def _in_turns(steps: Sequence[Table]) -> Iterator[Table]:
    """Of the steps that are in no run, pairs may be."""
    for is_run, stretch in groupby(steps, key=lambda step: "repeat" in step):
        alone = list(stretch)
        pairs = [{"steps": alone[at : at + 2]} for at in range(0, len(alone), 2)]
        for item in pairs if is_run else _item_runs(pairs, *_STEP_KEYS):
            yield from [item] if "repeat" in item else item["steps"]


def _item_runs(items: Sequence[Table], *keys: str) -> list[Table]:
    def live(item: Table) -> list[Table]:
        rows = (row for step in _flattened([item]) for row in step.get("rows", ()))
        return [row for row in rows if row["request"] is not None]

    def number(value: Any) -> int:
        return max(value[0], default=0) if isinstance(value, tuple) else value or 0

    def change(one: Table, other: Table) -> tuple[dict[str, int], int] | None:
        rows = list(zip(live(one), live(other), strict=False))
        pairs = rows or [(one, other)]
        shared = ((key, a[key], b[key]) for a, b in pairs for key in keys if key in a and key in b)
        adds = {key: add for key, old, new in shared if (add := number(new) - number(old))}
        staying = [a["request"] for a, b in rows if a["request"] == b["request"]]
        keep = 1 + max(staying, default=-1) if adds.get("request", 0) > 0 else 0
        return (adds, keep) if _later(one, 1, adds, keep) == other else None

    def written(first: Table, repeat: int, change: tuple[dict[str, int], int]) -> Table:
        adds, keep = change
        run = first | {"repeat": repeat} | {f"add_{key}": add for key, add in adds.items()}
        return run | ({"keep_requests": keep} if keep else {})

    return list(_runs(items, change, written))


def _page_runs(pages: Sequence[int]) -> list[int | str]:
    def written(first: int, count: int, stride: int) -> str:
        return f"{first}..{first + stride * (count - 1)}" if stride else f"{first}*{count}"

    return list(_runs(pages, lambda a, b: b - a if abs(b - a) <= 1 else None, written))


def _runs(
    items: Sequence[Any], change: Callable[[Any, Any], Any], written: Callable[..., Any]
) -> Iterator[Any]:
    """Neighbours are a run for as long as `change` is the same for each pair, and is not None."""
    last = done = 0
    for step, pairs in groupby(starmap(change, pairwise(items))):
        first, last = max(last, done), last + len(list(pairs))
        if step is not None and (count := last - first + 1) >= _SHORTEST_RUN:
            yield from (*items[done:first], written(items[first], count, step))
            done = last + 1
    yield from items[done:]


def expanded(scenario: Table) -> Table:
    """From a table that is a `CompactScenario`. The result may be invalid still."""
    size = 0

    def grow(by: int, field: str) -> None:
        nonlocal size
        size += by
        require(size <= _MOST_SIZE, field, "it stands for more rows and pages than can be run")

    def pages_of(parts: list[Any]) -> Iterator[int]:
        for pages in map(_page_run, parts):
            grow(len(pages), "pages")
            yield from pages

    def unrolled(table: Table, key: str) -> Iterator[Table]:
        for index, item in enumerate(map(dict, table[key])):
            repeat, keep = item.pop("repeat", 1), item.pop("keep_requests", 0)
            adds = {name[4:]: item.pop(name) for name in list(item) if name.startswith("add_")}
            with within(f"{key}[{index}]."):
                if "pages" in item:
                    item["pages"] = tuple(tuple(pages_of(own)) for own in item["pages"])
                if "rows" in item:
                    item["rows"] = list(unrolled(item, "rows"))
                if "steps" in item:
                    require(len(item) == 1, "steps", "`rows` and `bucket` belong inside them")
                    item["steps"] = list(unrolled(item, "steps"))
                elif key == "steps":
                    require("rows" in item, "rows", "it is missing")
            grow((repeat - 1) * _size(item), f"{key}[{index}]")
            yield from map(partial(_later, item, adds=adds, keep=keep), range(repeat))

    listed: dict[int | None, Any] = {}

    def paged(row: Table, field: str) -> Table:
        pages = listed[row["request"]] = row.get("pages") or listed.get(row["request"], ())
        cause = f"it needs one list of pages a pool ({len(sizes)}), or an earlier row that has them"
        require(len(pages) == len(sizes), f"{field}: request {row['request']}", cause)
        taken = [own[: ceil_div(row["kv_len"], n)] for own, n in zip(pages, sizes, strict=True)]
        grow(sum(map(len, taken)), field)
        return row | {"pages": taken}

    sizes = [max(1, pool["page_size"]) for pool in scenario["pools"]]
    steps = [
        step | {"rows": [paged(row, f"steps[{index}]") for row in step["rows"]]}
        for index, step in enumerate(_flattened(unrolled(scenario, "steps")))
    ]
    return scenario | {"layers": list(unrolled(scenario, "layers")), "steps": steps}


def _page_run(part: Any) -> Sequence[int]:
    if type(part) is int:
        return (part,)
    if not (match := _PAGE_RUN.fullmatch(str(part))):
        raise BadField(f'pages: {part!r:.80} is not a page, nor a run such as "5..9" or "0*4"')
    first, last = int(match[1]), int(match[3])
    if match[2] == "*":
        require(0 < last <= MAX_CONTEXT, "pages", f"{part!r}: a row has 1 to {MAX_CONTEXT} pages")
        return (first,) * last
    stride = 1 if first <= last else -1
    return range(first, last + stride, stride)


def _size(item: Table) -> int:
    pages = sum(map(len, item.get("pages") or ()))
    return _ITEM_SIZE + pages + sum(map(_size, item.get("rows") or item.get("steps", ())))
