"""An incident's pages: the tables that it gives, or tables made up for it."""

from collections.abc import Iterator, Sequence
from itertools import count

from pagefuzz._store.decoding import require
from pagefuzz._store.incident import Lengths
from pagefuzz.scenario import Pool
from pagefuzz.scenario._geometry import ceil_div, evictable_pages
from pagefuzz.scenario._types import EVICTED, Filler

# Each row's pages, for each batch. A padding row has none here.
Tables = list[list[tuple[int, ...]]]

# The scratch page, and two free pages for unused entries to point at.
SPARE_PAGES = 3


def pages_needed(batches: Sequence[Lengths], page_size: int) -> dict[int, int]:
    """By request."""
    needed: dict[int, int] = {}
    for batch in batches:
        for request, kv_len in zip(batch.requests, batch.kv_lens, strict=True):
            if request is not None:
                needed[request] = max(needed.get(request, 0), ceil_div(kv_len, page_size))
    return needed


def made_up_tables(batches: Sequence[Lengths], pool: Pool) -> Tables:
    """Requests take pages in turn from the top, so that no row's pages are a rising run."""
    needed = pages_needed(batches, pool.page_size)
    cause = f"{pool.pages} pages are too few for {sum(needed.values())} and a scratch page"
    require(sum(needed.values()) < pool.pages, "pool_pages", cause)
    owned: dict[int | None, list[int]] = {None: [], **{request: [] for request in needed}}
    free = count(pool.pages - 1, -1)
    waiting = list(needed)
    while waiting:
        for request in waiting:
            owned[request].append(next(free))
        waiting = [request for request in waiting if len(owned[request]) < needed[request]]
    return [
        [
            tuple(owned[request][: ceil_div(kv_len, pool.page_size)])
            for request, kv_len in zip(batch.requests, batch.kv_lens, strict=True)
        ]
        for batch in batches
    ]


def given_tables(batches: Sequence[Lengths], pool: Pool, window: int | None) -> Tables:
    return [
        [_own_pages(batch, row, pool, window) for row in range(len(batch.kv_lens))]
        for batch in batches
    ]


def _own_pages(batch: Lengths, row: int, pool: Pool, window: int | None) -> tuple[int, ...]:
    assert batch.page_table is not None
    if batch.requests[row] is None:
        return ()
    pages = batch.page_table[row][: ceil_div(batch.kv_lens[row], pool.page_size)]
    # vLLM marks a page that fell behind the window with its null block, page 0.
    unseen = evictable_pages(batch.q_lens[row], batch.kv_lens[row], pool, window)
    return (*(page or EVICTED for page in pages[:unseen]), *pages[unseen:])


def _entries(
    batches: Sequence[Lengths], page_size: int
) -> Iterator[tuple[bool, int, Sequence[int]]]:
    """For each row of each table: whether it is padding, the entries it needs, and all it has."""
    for batch in batches:
        for row, entries in enumerate(batch.page_table or ()):
            yield batch.requests[row] is None, ceil_div(batch.kv_lens[row], page_size), entries


def highest_page(batches: Sequence[Lengths], page_size: int) -> int:
    rows = _entries(batches, page_size)
    return max(max((0, *entries[:needed])) for _, needed, entries in rows)


def scratch_page(batches: Sequence[Lengths], page_size: int, tables: Tables) -> int:
    """The page that padding rows name, if no request owns it; else the lowest that is free."""
    owned = {page for table in tables for pages in table for page in pages}
    rows = _entries(batches, page_size)
    dummies = [page for padding, needed, entries in rows if padding for page in entries[:needed]]
    free = (page for pages in (dummies, count()) for page in pages if page not in owned)
    return next(page for page in free if page >= 0)


def filler_of(batches: Sequence[Lengths], page_size: int, scratch: int) -> Filler:
    """What the tables hold where a row has no page."""
    unused: set[int] = set()
    for _, needed, entries in _entries(batches, page_size):
        unused.update(entries[needed:], {EVICTED}.intersection(entries))
    if min(unused, default=0) < 0:
        return "negative"
    return "scratch" if unused == {scratch} else "free"


def spare_context(batches: Sequence[Lengths], page_size: int) -> int:
    """Keeps the width of tables that are wider than their longest row."""
    width = max((len(entries) for _, _, entries in _entries(batches, page_size)), default=0)
    longest = max(max(batch.kv_lens) for batch in batches)
    return width * page_size - longest if width > ceil_div(longest, page_size) else 0
