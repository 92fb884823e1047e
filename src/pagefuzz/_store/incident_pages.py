"""An incident's pools and pages, given or made up."""

from collections.abc import Sequence
from itertools import chain, count

from msgspec.structs import replace

from pagefuzz._errors import in_range, require
from pagefuzz._store.incident import Incident
from pagefuzz.scenario import Pool, Row, Scenario
from pagefuzz.scenario._edits import all_rows, map_rows
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import (
    ceil_div,
    evictable_pages,
    padding_row,
    pool_elements,
    pool_window,
)
from pagefuzz.scenario._types import EVICTED, Filler
from pagefuzz.scenario._validate import MAX_CACHE_ELEMENTS, MAX_CONTEXT_TOKENS

# The scratch page, and two free pages for unused entries to point at.
_SPARE_PAGES = 3


def paged(draft: Scenario, incident: Incident) -> Scenario:
    """The draft has no pools, and each of its rows has its whole row of the page table, if any."""
    rows, size = list(all_rows(draft)), incident.page_size
    in_range("page_size", size, 1, MAX_CONTEXT)
    in_range("steps", sum(row.kv_len for row in rows), 1, MAX_CONTEXT_TOKENS, "tokens")
    live, has_table = [row for row in rows if not row.is_padding], incident.has_table
    needed: dict[int | None, int] = {}
    for row in live:
        needed[row.request] = max(needed.get(row.request, 0), ceil_div(row.kv_len, size))
    pool = _pool(draft, incident, sum(needed.values()))
    made_up = {} if has_table else _dealt(needed, pool)

    def pages_of(row: Row, window: int | None) -> tuple[int, ...]:
        if not has_table:
            return tuple(made_up[row.request][: ceil_div(row.kv_len, size)])
        # vLLM marks a page that fell behind the window with its null block, page 0.
        pages, unseen = _used(row, size), evictable_pages(row.q_len, row.kv_len, pool, window)
        return (*(page or EVICTED for page in pages[:unseen]), *pages[unseen:])

    def with_scratch_page(window: int | None) -> Pool:
        """The page that padding rows name, if no request owns it; else the lowest that is free."""
        owned = {page for row in live for page in pages_of(row, window)}
        dummies = (page for row in rows if row.is_padding for page in _used(row, size))
        scratch = next(page for page in chain(dummies, count()) if page >= 0 and page not in owned)
        cause = f"all {pool.pages} pages are in use, and one more is needed as a scratch page"
        require(scratch < pool.pages, "pool_pages", cause)
        return replace(pool, scratch_page=scratch)

    def with_pages(row: Row) -> Row:
        if row.is_padding:
            return padding_row(row.q_len, row.kv_len, pools)
        return replace(row, pages=tuple(pages_of(row, window) for window in windows))

    windows = [pool_window(draft.layers, n) for n in sorted({each.pool for each in draft.layers})]
    pools = tuple(map(with_scratch_page, windows))
    # A table that is wider than its longest row keeps its width.
    width, longest = max(len(row.pages[0]) for row in rows), max(row.kv_len for row in rows)
    spare = width * size - longest if width > ceil_div(longest, size) else 0
    filler = incident.filler or _filler(rows, pools[0])
    return replace(map_rows(draft, with_pages), pools=pools, spare_context=spare, filler=filler)


def _used(row: Row, page_size: int) -> tuple[int, ...]:
    return row.pages[0][: ceil_div(row.kv_len, page_size)]


def _pool(draft: Scenario, incident: Incident, needed: int) -> Pool:
    """Its size is checked here, before any table is made up."""
    size, key, pages = incident.page_size, "kv_lens", needed + _SPARE_PAGES
    if incident.pool_pages is not None:
        key, pages = "pool_pages", incident.pool_pages
        in_range(key, pages, 2, (2**31 - 1) // size)
    elif incident.has_table:
        highest = max(max((0, *_used(row, size))) for row in all_rows(draft))
        key, pages = "page_table", highest + 1 + _SPARE_PAGES
    per_page = sum(pool_elements(layer, Pool(page_size=size, pages=1)) for layer in draft.layers)
    most = min(MAX_CACHE_ELEMENTS // per_page, (2**31 - 1) // size)
    cause = f"it takes a pool of {pages} pages, and the limit for these layers is {most}"
    require(pages <= most, key, cause)
    return Pool(page_size=size, pages=pages, layout=incident.layout)


def _dealt(needed: dict[int | None, int], pool: Pool) -> dict[int | None, list[int]]:
    """Requests take pages in turn from the top, so that no row's pages are a rising run."""
    cause = f"{pool.pages} pages are too few for {sum(needed.values())} and a scratch page"
    require(sum(needed.values()) < pool.pages, "pool_pages", cause)
    owned: dict[int | None, list[int]] = {request: [] for request in needed}
    free, waiting = count(pool.pages - 1, -1), list(needed)
    while waiting:
        for request in waiting:
            owned[request].append(next(free))
        waiting = [request for request in waiting if len(owned[request]) < needed[request]]
    return owned


def _filler(rows: Sequence[Row], pool: Pool) -> Filler:
    """What the tables hold where a row has no page."""
    unused = {page for row in rows for page in row.pages[0][len(_used(row, pool.page_size)) :]}
    if min(unused, default=0) < 0 or any(EVICTED in row.pages[0] for row in rows):
        return "negative"
    return "scratch" if unused == {pool.scratch_page} else "free"
