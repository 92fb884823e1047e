"""Format 2, which writes a run of like steps, rows, layers or pages once.

An item with `repeat` stands for that many, each `add_...` further than the one before. Among
pages, "5..9" is a range, "0*4" is four zeros, and "..." is the request's pages as last written.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from pagefuzz._errors import require
from pagefuzz.scenario import Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._types import EVICTED, Record
from pagefuzz.scenario._validate import MAX_LAYERS, MAX_ROWS, MAX_STEPS, MAX_TABLE_ENTRIES

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_SHORTEST_RUN = 4
_AS_BEFORE = "..."
_PAGE_RUN = re.compile(r"(-?\d{1,10})(\.\.|\*)(-?\d{1,10})")
# In page entries, so that a short file cannot ask for more memory than a long one may.
_ROW_SIZE, _MOST_SIZE = 16, 2 * MAX_TABLE_ENTRIES


class _Layers(Layer, frozen=True, kw_only=True):
    repeat: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)] = 1
    add_id: int = 0


class _Rows(Row, frozen=True, kw_only=True):
    pages: tuple[tuple[Any, ...], ...]
    repeat: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] = 1
    add_request: int = 0
    add_pages: tuple[int, ...] = ()  # one for each pool


class _Steps(Step, frozen=True, kw_only=True):
    """Rows that grow list their last pages, and each step has as many as its lengths take."""

    rows: tuple[_Rows, ...]
    repeat: Annotated[int, msgspec.Meta(ge=1, le=MAX_STEPS)] = 1
    add_request: int = 0
    add_kv_len: int = 0


class CompactScenario(Scenario, frozen=True, kw_only=True):
    layers: tuple[_Layers, ...]
    steps: tuple[_Steps, ...]


def recast(item: Record, kind: type[R], **changes: Any) -> R:
    shared = (name for name in kind.__struct_fields__ if name in item.__struct_fields__)
    return kind(**{name: getattr(item, name) for name in shared} | changes)


def _later_layer(layer: Layer, times: int, add_id: int) -> Layer:
    return replace(layer, id=layer.id + times * add_id)


def _later_row(row: Row, times: int, add_request: int, add_pages: tuple[int, ...]) -> Row:
    pages = tuple(
        tuple(page if page == EVICTED else page + times * add for page in own)
        for own, add in zip(row.pages, add_pages or [0] * len(row.pages), strict=True)
    )
    request = None if row.request is None else row.request + times * add_request
    return replace(row, request=request, pages=pages)


def _later_step(
    pools: Sequence[Pool], step: Step, times: int, add_request: int, add_kv_len: int
) -> Step:
    def later(row: Row) -> Row:
        if row.request is None:
            return row
        kv_len, pages = row.kv_len + times * add_kv_len, row.pages
        if add_kv_len:
            needed = (ceil_div(kv_len, max(1, pool.page_size)) for pool in pools)
            pages = tuple(own[:count] for own, count in zip(pages, needed, strict=True))
        return replace(row, request=row.request + times * add_request, kv_len=kv_len, pages=pages)

    return replace(step, rows=tuple(map(later, step.rows)))


def compacted(scenario: Scenario) -> CompactScenario:
    """`scenario` must be valid."""
    written: dict[int | None, tuple[tuple[int, ...], ...]] = {}

    def layer_change(a: Layer, b: Layer) -> dict[str, Any]:
        return {"add_id": b.id - a.id}

    def row_change(a: Row, b: Row) -> dict[str, Any]:
        pairs = zip(a.pages, b.pages, strict=True)
        added = tuple(ours[-1] - theirs[-1] if ours and theirs else 0 for theirs, ours in pairs)
        requests = (b.request or 0) - (a.request or 0)
        return {"add_request": requests, "add_pages": added if any(added) else ()}

    def step_change(a: Step, b: Step) -> dict[str, Any]:
        one, other = (next(row for row in each.rows if not row.is_padding) for each in (a, b))
        requests = (other.request or 0) - (one.request or 0)
        return {"add_request": requests, "add_kv_len": max(0, other.kv_len - one.kv_len)}

    def compact_rows(rows: Sequence[Row]) -> Iterator[_Rows]:
        for run, keys in _runs(rows, row_change, _later_row):
            before = written.get(run[0].request, ((),) * len(scenario.pools))
            yield recast(
                run[0], _Rows, pages=tuple(map(_compact_pages, run[0].pages, before)), **keys
            )
            written.update((row.request, row.pages) for row in run if not row.is_padding)

    steps = []
    # Backwards, since a later step has pages that an earlier one does not tell.
    for run, keys in _runs(scenario.steps, step_change, partial(_later_step, scenario.pools), -1):
        ends = zip(run[0].rows, run[-1].rows, strict=True)
        rows = compact_rows([replace(first, pages=last.pages) for first, last in ends])
        steps.append(recast(run[0], _Steps, rows=tuple(rows), **keys))
    runs = _runs(scenario.layers, layer_change, _later_layer)
    layers = tuple(recast(run[0], _Layers, **keys) for run, keys in runs)
    return recast(scenario, CompactScenario, layers=layers, steps=tuple(steps))


def _runs(
    items: Sequence[T],
    change: Callable[[T, T], dict[str, Any]],
    later: Callable[..., T],
    way: int = 1,
) -> Iterator[tuple[Sequence[T], dict[str, Any]]]:
    """Each run, and the keys that make it from its first item."""
    start = 0
    while start < len(items):
        end = start + 1
        keys = change(items[start], items[end]) if end < len(items) else {}
        while end < len(items):
            one, other = (items[end - 1], items[end])[::way]
            if later(one, way, **keys) != other:
                break
            end += 1
        end = end if end - start >= _SHORTEST_RUN else start + 1
        yield items[start:end], {"repeat": end - start, **keys} if end > start + 1 else {}
        start = end


def _compact_pages(pages: tuple[int, ...], before: tuple[int, ...]) -> tuple[int | str, ...]:
    if len(before) >= _SHORTEST_RUN and pages[: len(before)] == before:
        return (_AS_BEFORE, *_compact_pages(pages[len(before) :], ()))
    parts: list[int | str] = []
    start = done = 0
    for stride, pairs in groupby(after - page for page, after in pairwise(pages)):
        first, start = max(start, done), start + len(list(pairs))
        if abs(stride) <= 1 and start - first + 1 >= _SHORTEST_RUN:
            run = f"..{pages[start]}" if stride else f"*{start - first + 1}"
            parts += [*pages[done:first], f"{pages[first]}{run}"]
            done = start + 1
    return (*parts, *pages[done:])


def expanded(scenario: CompactScenario, field: str) -> Scenario:
    """It may be invalid still."""
    written: dict[int | None, tuple[tuple[int, ...], ...]] = {}
    size = 0

    def grow(by: int, where: str) -> None:
        nonlocal size
        size += by
        require(size <= _MOST_SIZE, where, "it stands for more rows and pages than can be run")

    def pages_of(parts: tuple[Any, ...], before: tuple[int, ...], where: str) -> Iterator[int]:
        for part in parts:
            pages = before if part == _AS_BEFORE and before else _page_run(part, where)
            grow(len(pages), where)
            yield from pages

    def rows_of(run: _Rows, where: str) -> list[Row]:
        pools = len(scenario.pools)
        require(len(run.pages) == pools, f"{where}.pages", f"expected one list a pool ({pools})")
        cause = f"expected one number a pool ({pools})"
        require(len(run.add_pages) in (0, pools), f"{where}.add_pages", cause)
        pairs = zip(run.pages, written.get(run.request, ((),) * pools), strict=True)
        row = recast(
            run, Row, pages=tuple(tuple(pages_of(*pair, f"{where}.pages")) for pair in pairs)
        )
        grow((run.repeat - 1) * _size([row]), where)
        rows = [_later_row(row, n, run.add_request, run.add_pages) for n in range(run.repeat)]
        written.update((each.request, each.pages) for each in rows if not each.is_padding)
        return rows

    steps: list[Step] = []
    for index, run in enumerate(scenario.steps):
        where = f"{field}.steps[{index}]"
        rows = [
            row for n, each in enumerate(run.rows) for row in rows_of(each, f"{where}.rows[{n}]")
        ]
        grow((run.repeat - 1) * (_ROW_SIZE + _size(rows)), where)
        later = partial(_later_step, scenario.pools, recast(run, Step, rows=tuple(rows)))
        steps += (later(n, run.add_request, run.add_kv_len) for n in range(run.repeat))
    grow(_ROW_SIZE * sum(run.repeat for run in scenario.layers), f"{field}.layers")
    layers = tuple(
        _later_layer(recast(run, Layer), n, run.add_id)
        for run in scenario.layers
        for n in range(run.repeat)
    )
    return recast(scenario, Scenario, layers=layers, steps=tuple(steps))


def _page_run(part: Any, where: str) -> Sequence[int]:
    if type(part) is int:
        return (part,)
    match = _PAGE_RUN.fullmatch(str(part))
    cause = f'{part!r:.80} is not a page, a range such as "5..9", a run such as "0*4", or "..."'
    require(match, where, cause + " after an earlier row of the request")
    assert match
    first, last = int(match[1]), int(match[3])
    if match[2] == "*":
        require(0 < last <= MAX_CONTEXT, where, f"{part!r}: a row has 1 to {MAX_CONTEXT} pages")
        return (first,) * last
    stride = 1 if first <= last else -1
    return range(first, last + stride, stride)


def _size(rows: Sequence[Row]) -> int:
    return sum(_ROW_SIZE + sum(map(len, row.pages)) for row in rows)
