"""An incident's pages, given or made up. Its rows hold their whole rows of the page table."""

from collections.abc import Callable, Sequence
from itertools import chain, count

from pagefuzz._errors import require
from pagefuzz.scenario import Pool, Row
from pagefuzz.scenario._geometry import ceil_div, evictable_pages
from pagefuzz.scenario._types import EVICTED, Filler

# A live row's pages in one pool.
Pager = Callable[[Row], tuple[int, ...]]


def pages_needed(rows: Sequence[Row], page_size: int) -> dict[int | None, int]:
    """By request."""
    needed: dict[int | None, int] = {}
    for row in rows:
        if not row.is_padding:
            needed[row.request] = max(needed.get(row.request, 0), ceil_div(row.kv_len, page_size))
    return needed


def made_up_pages(rows: Sequence[Row], pool: Pool) -> Pager:
    """Requests take pages in turn from the top, so that no row's pages are a rising run."""
    needed = pages_needed(rows, pool.page_size)
    cause = f"{pool.pages} pages are too few for {sum(needed.values())} and a scratch page"
    require(sum(needed.values()) < pool.pages, "pool_pages", cause)
    owned: dict[int | None, list[int]] = {request: [] for request in needed}
    free, waiting = count(pool.pages - 1, -1), list(needed)
    while waiting:
        for request in waiting:
            owned[request].append(next(free))
        waiting = [request for request in waiting if len(owned[request]) < needed[request]]
    return lambda row: tuple(owned[row.request][: ceil_div(row.kv_len, pool.page_size)])


def given_pages(pool: Pool, window: int | None, row: Row) -> tuple[int, ...]:
    pages = used_entries(row, pool.page_size)
    # vLLM marks a page that fell behind the window with its null block, page 0.
    unseen = evictable_pages(row.q_len, row.kv_len, pool, window)
    return (*(page or EVICTED for page in pages[:unseen]), *pages[unseen:])


def used_entries(row: Row, page_size: int) -> tuple[int, ...]:
    return row.pages[0][: ceil_div(row.kv_len, page_size)]


def scratch_page(rows: Sequence[Row], page_size: int, pager: Pager) -> int:
    """The page that padding rows name, if no request owns it; else the lowest that is free."""
    owned = {page for row in rows if not row.is_padding for page in pager(row)}
    dummies = (page for row in rows if row.is_padding for page in used_entries(row, page_size))
    return next(page for page in chain(dummies, count()) if page >= 0 and page not in owned)


def filler_of(rows: Sequence[Row], page_size: int, scratch: int) -> Filler:
    """What the tables hold where a row has no page."""
    unused = {page for row in rows for page in row.pages[0][ceil_div(row.kv_len, page_size) :]}
    if min(unused, default=0) < 0 or any(EVICTED in row.pages[0] for row in rows):
        return "negative"
    return "scratch" if unused == {scratch} else "free"


def spare_context(rows: Sequence[Row], page_size: int) -> int:
    """Keeps the width of tables that are wider than their longest row."""
    width, longest = max(len(row.pages[0]) for row in rows), max(row.kv_len for row in rows)
    return width * page_size - longest if width > ceil_div(longest, page_size) else 0
