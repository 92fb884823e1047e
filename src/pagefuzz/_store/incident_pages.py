"""An incident's pools and pages, given or made up."""

from collections.abc import Sequence
from itertools import chain, count

from msgspec.structs import replace

from pagefuzz._errors import in_range, require, within
from pagefuzz._store.incident import Incident, PoolKeys
from pagefuzz.scenario import Layer, Pool, Row, Scenario
from pagefuzz.scenario._edits import all_rows, map_rows, with_pages
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import cache_elements, ceil_div, evictable_pages, pool_window
from pagefuzz.scenario._types import EVICTED, Filler
from pagefuzz.scenario._validate import MAX_CACHE_ELEMENTS, MAX_CONTEXT_TOKENS

# The scratch block, and two free ones for unused entries to point at.
_SPARE_BLOCKS = 3


def pool_keys(incident: Incident, layers: Sequence[Layer]) -> list[PoolKeys]:
    needed = 1 + max(layer.pool for layer in layers)
    given = (PoolKeys(),) * needed if incident.pools is None else incident.pools
    require(len(given) == needed, "pools", f"the layers use {needed}, and it has {len(given)}")
    pools = list(map(incident.completing, given))
    for index, keys in enumerate(pools):
        with within(f"pools[{index}]."):
            require(keys.page_size is not None, "page_size", "this key is missing")
            in_range("page_size", keys.page_size or 0, 1, MAX_CONTEXT)
            if keys.pages_per_block is not None:
                in_range("pages_per_block", keys.pages_per_block, 1, MAX_CONTEXT)
        # An engine gives each rank's page size, and a table's entry spans all the ranks.
        ranks = max((layer.cp_size or 1 for layer in layers if layer.pool == index), default=1)
        pools[index] = replace(keys, page_size=(keys.page_size or 0) * ranks)
    return pools


def paged(draft: Scenario, pools: Sequence[PoolKeys], has_tables: bool) -> Scenario:
    """The draft has no pools, and each of its rows has its whole rows of the tables, if any."""
    rows = list(all_rows(draft))
    in_range("steps", sum(row.kv_len for row in rows), 1, MAX_CONTEXT_TOKENS, "tokens")
    for index, keys in enumerate(pools):
        draft = _with_pool(draft, index, keys, has_tables)
    # A table that is wider than its longest row keeps its width.
    size, longest = draft.pools[0].page_size, max(row.kv_len for row in rows)
    width = max(len(row.pages[0]) for row in rows)
    spare = width * size - longest if width > ceil_div(longest, size) else 0
    return replace(draft, spare_context=spare, filler=_filler(rows, draft.pools))


def _with_pool(draft: Scenario, index: int, keys: PoolKeys, has_tables: bool) -> Scenario:
    size, span, rows = keys.page_size or 0, keys.pages_per_block or 1, list(all_rows(draft))
    live, window = [row for row in rows if not row.is_padding], pool_window(draft.layers, index)
    needed: dict[int | None, int] = {}
    for row in live:
        needed[row.request] = max(needed.get(row.request, 0), ceil_div(row.kv_len, size * span))
    pool = _pool(draft, index, keys, None if has_tables else sum(needed.values()))
    made_up = {} if has_tables else _dealt(needed, pool)

    def pages_of(row: Row) -> tuple[int, ...]:
        if not has_tables:
            return tuple(made_up[row.request][: ceil_div(row.kv_len, size)])
        # vLLM marks a page that fell behind the window with its null block.
        pages, unseen = (
            _used(row, index, size),
            evictable_pages(row.q_len, row.kv_len, pool, window),
        )
        null = range(pool.scratch_page, pool.scratch_page + span)
        return (*(EVICTED if page in null else page for page in pages[:unseen]), *pages[unseen:])

    scratch = keys.scratch_page
    if scratch is None:
        # The page that padding rows name, if no request owns it; else the lowest that is free.
        owned = {page // span for row in live for page in pages_of(row)}
        dummies = (
            page // span for row in rows if row.is_padding for page in _used(row, index, size)
        )
        scratch = span * next(x for x in chain(dummies, count()) if x >= 0 and x not in owned)
        cause = f"all {pool.pages} pages are in use, and one more is needed as a scratch page"
        require(scratch < pool.pages, f"pools[{index}].pool_pages", cause)

    def with_own(row: Row) -> Row:
        dummy = [scratch] * ceil_div(row.kv_len, size)
        return with_pages(row, index, dummy if row.is_padding else pages_of(row))

    pools = (*draft.pools, replace(pool, scratch_page=scratch))
    return replace(map_rows(draft, with_own), pools=pools)


def _used(row: Row, pool: int, page_size: int) -> tuple[int, ...]:
    return row.pages[pool][: ceil_div(row.kv_len, page_size)]


def _pool(draft: Scenario, index: int, keys: PoolKeys, blocks: int | None) -> Pool:
    """Its size is checked here, before any table is made up. With tables, `blocks` is None."""
    size, span, key = keys.page_size or 0, keys.pages_per_block or 1, "kv_lens"
    if blocks is None:
        highest = max(max((0, *_used(row, index, size))) for row in all_rows(draft))
        key, blocks = f"page_tables[{index}]", highest // span + 1
    pages = max((blocks + _SPARE_BLOCKS) * span, (keys.scratch_page or 0) + span)
    if keys.pool_pages is not None:
        key, pages = f"pools[{index}].pool_pages", keys.pool_pages
        in_range(key, pages, 2, (2**31 - 1) // size)
    layers = [layer for layer in draft.layers if layer.pool == index]
    per_page = sum(cache_elements(layer, Pool(page_size=size, pages=1)) for layer in layers)
    most = min(MAX_CACHE_ELEMENTS // max(1, per_page), (2**31 - 1) // size)
    cause = f"it takes a pool of {pages} pages, and the limit for these layers is {most}"
    require(pages <= most, key, cause)
    given = {name: getattr(keys, name) for name in ("layout", "storage", "scratch_page")}
    own = {name: value for name, value in given.items() if value is not None}
    return Pool(page_size=size, pages=pages, pages_per_block=span, **own)


def _dealt(needed: dict[int | None, int], pool: Pool) -> dict[int | None, list[int]]:
    """Requests take blocks in turn from the top, so that no row's pages are a rising run."""
    span = pool.pages_per_block
    wanted = sum(needed.values()) * span
    cause = f"{pool.pages} pages are too few for {wanted} and a scratch page"
    require(wanted + span <= pool.pages, "pool_pages", cause)
    owned: dict[int | None, list[int]] = {request: [] for request in needed}
    free = (first for first in count(pool.pages - span, -span) if first != pool.scratch_page)
    waiting = list(needed)
    while waiting:
        for request in waiting:
            first = next(free)
            owned[request] += range(first, first + span)
        waiting = [request for request in waiting if len(owned[request]) < needed[request] * span]
    return owned


def _filler(rows: Sequence[Row], pools: Sequence[Pool]) -> Filler:
    """What the tables hold where a row has no page."""
    if any(page < 0 for row in rows for table in row.pages for page in table):
        return "negative"
    size = pools[0].page_size
    unused = {page for row in rows for page in row.pages[0][ceil_div(row.kv_len, size) :]}
    return "scratch" if unused == {pools[0].scratch_page} else "free"
