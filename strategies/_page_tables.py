"""Pools, and the pages that an allocator gives to the rows of a run of batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from random import Random
from typing import NamedTuple, cast

from hypothesis.errors import InvalidArgument
from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Row, Supports
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import ceil_div, evictable_pages, pool_window
from pagefuzz.scenario._types import EVICTED, Layout, Storage
from pagefuzz.strategies._batch_mixes import NOMINAL_LAYER, Scheduler
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._costs import HUGE_POOL_BYTES, width_of
from pagefuzz.strategies._numbers import likely_size, usual, valid_sizes
from pagefuzz.strategies._sizes import Size
from pagefuzz.strategies._space import Habit, Space, checked, draw_space
from pagefuzz.strategies._traffic import Scheduled

_PAGE_SIZES = (16, 16, 16, 1, 1, 2, 4, 4, 8, 8, 32, 32, 64, 128, 256, 3, 5, 7, 24, 48, 512)
_POPULAR_PAGE_SIZES = (16, 16, 16, 1, 32, 64, 128, 256)
_PAGES_PER_BLOCK = (2, 2, 3, 4, 8)
_ORDERS = ("in_order", "reversed", "nearly_contiguous", "scattered", "scattered")


class PageTable(NamedTuple):
    pool: Pool
    # A row's page ids are `row.pages[0]`.
    rows: tuple[Row, ...]


def page_tables(
    supports: Supports | None = None,
    *,
    lengths: Iterable[tuple[int, int]] | None = None,
    window: int | None = None,
    device: str = "cpu",
) -> SearchStrategy[PageTable]:
    """A pool within `supports`, and the rows of one batch with their pages in it.

    The rows have the given `(q_len, kv_len)`, or else drawn ones. They may share pages that none
    of them writes. With a `window`, a page that no query sees may be -1.
    """
    supports, budget = checked(supports, device, window=window)
    given = None if lengths is None else _checked_lengths(lengths)
    kv_lens = [kv_len for _, kv_len in given or [(1, 1)]]
    require_pages(supports, kv_lens)
    layers = [replace(NOMINAL_LAYER, window=window)]

    def draw(choose: Choices) -> PageTable:
        space = draw_space(choose, supports, budget)
        pools = [draw_pool(choose, space, kv_lens=kv_lens)]
        scheduler = Scheduler(choose, space, layers, pools, most_steps=1)
        if given:
            batch = [_draw_prefix(choose, space, i, *row) for i, row in enumerate(given)]
        else:
            batch = scheduler.draw_batch(choose)
        (pool,), (rows,) = draw_pages(choose, space, layers, pools, [batch], scheduler.size)
        return PageTable(pool, tuple(rows))

    return drawn(draw)


def _checked_lengths(lengths: object) -> list[tuple[int, int]]:
    rows = list(lengths) if isinstance(lengths, Iterable) else []
    for row in rows or [lengths]:
        is_pair = isinstance(row, Sequence) and [type(each) for each in row] == [int, int]
        if not (is_pair and 1 <= row[0] <= row[1] <= MAX_CONTEXT):
            rule = f"(q_len, kv_len) pairs with 1 <= q_len <= kv_len <= {MAX_CONTEXT}"
            raise InvalidArgument(f"lengths must list one or more {rule}, not {row!r}")
    return rows


def _draw_prefix(choose: Choices, space: Space, row: int, q_len: int, kv_len: int) -> Scheduled:
    shares = Habit.PREFIX_SHARING in space.swarm and choose.rng.random() < 0.7
    parent = choose.integer(0, row, shares * choose.rng.randint(1, max(1, row)))
    return Scheduled(row, q_len, kv_len, parent - 1 if parent else None, kv_len - q_len)


def _holds(supports: Supports, block: int, kv_lens: Sequence[int]) -> bool:
    """Whether the largest pool holds these rows and a scratch block."""
    cap = supports.max_pool_tokens
    return not cap or sum(ceil_div(kv_len, block) for kv_len in kv_lens) < cap // block


def _page_sizes(supports: Supports, kv_lens: Sequence[int]) -> Sequence[int]:
    sizes = valid_sizes(supports.page_sizes, max(_PAGE_SIZES))
    return [n for n in sizes if _holds(supports, n, kv_lens)] if supports.max_pool_tokens else sizes


def require_pages(supports: Supports, kv_lens: Sequence[int] = (1,)) -> None:
    if not _page_sizes(supports, kv_lens):
        raise InvalidArgument(
            f"no batch fits in max_pool_tokens={supports.max_pool_tokens} beside a scratch page, "
            "at any of the page_sizes in `supports`"
        )


def draw_pool(
    choose: Choices, space: Space, like: Pool | None = None, kv_lens: Sequence[int] = (1,)
) -> Pool:
    """All but the number of pages and the scratch page, which follow from the batches."""
    supports, like = space.supports, like or _likely_pool(choose.rng, space)
    page_size = choose.pick(_page_sizes(supports, kv_lens), like.page_size)
    spans = [n for n in sorted({1, *_PAGES_PER_BLOCK}) if _holds(supports, n * page_size, kv_lens)]
    return Pool(
        page_size=page_size,
        pages=0,
        pages_per_block=choose.pick(spans, like.pages_per_block),
        layout=cast(Layout, choose.pick(list(supports.layouts), like.layout)),
        storage=cast(Storage, choose.pick(list(supports.storages), like.storage)),
    )


def _likely_pool(rng: Random, space: Space) -> Pool:
    supports, swarm = space.supports, space.swarm
    # Page ids get large only where pages are small, and each row takes a page at least.
    wishes = space.sizing.wishes
    draws = rng.choice((1, 3, 8)) if wishes["spare_slots"] > 2**12 else 1 + (wishes["rows"] > 32)
    common = _POPULAR_PAGE_SIZES if Habit.POPULAR_SIZES in swarm else _PAGE_SIZES
    page_size = min(likely_size(rng, supports.page_sizes, common, 100) for _ in range(draws))
    span = rng.choice(_PAGES_PER_BLOCK) if Habit.BLOCKS in swarm else 1
    if supports.max_pool_tokens and page_size * 8 * span > supports.max_pool_tokens:
        page_size, span = min(usual(supports.page_sizes, _PAGE_SIZES)), 1
    pool = Pool(page_size=page_size, pages=0, pages_per_block=span)
    if Habit.STRIDED_CACHE not in swarm:
        return pool
    layout, storage = (rng.choice(list(each)) for each in (supports.layouts, supports.storages))
    return replace(pool, layout=layout, storage=storage)


def draw_pages(
    choose: Choices,
    space: Space,
    layers: Sequence[Layer],
    pools: Sequence[Pool],
    batches: Sequence[Sequence[Scheduled]],
    size: Size,
) -> tuple[list[Pool], list[list[Row]]]:
    """The pools at their final sizes, and the batches with their pages."""
    sized, tables = [], []
    for index, pool in enumerate(pools):
        choose.reseed()
        window, span = pool_window(layers, index), pool.pages_per_block
        evicts = choose.flag(Habit.EVICTION in space.swarm, allowed=window)
        allocator = _Allocator(choose.rng, pool, window if evicts else None)
        blocks = allocator.serve(batches, space.supports.max_pool_tokens)
        total = _draw_pool_size(choose, space, layers, pool.page_size * span, allocator.used, size)
        places, scratch = _draw_places(choose, allocator.used, total)
        sized.append(replace(pool, pages=total * span, scratch_page=scratch * span))
        # The last entry is where EVICTED, which is -1, leads.
        places.append(EVICTED)
        # A request's table seldom changes, so its rows share one tuple.
        pages_of = cache(partial(_pages, places, span))
        tables.append([pages_of(each, ceil_div(r.kv_len, pool.page_size)) for r, each in blocks])
    pages = zip(*tables, strict=True)
    return sized, [
        [Row(request=r.request, q_len=r.q_len, kv_len=r.kv_len, pages=next(pages)) for r in batch]
        for batch in batches
    ]


def _pages(places: list[int], span: int, blocks: tuple[int, ...], count: int) -> tuple[int, ...]:
    pages = list(map(places.__getitem__, blocks))
    if span > 1:
        offsets = range(span)
        pages = [EVICTED if at == EVICTED else at * span + by for at in pages for by in offsets]
    return tuple(pages[:count])


def _draw_pool_size(
    choose: Choices, space: Space, layers: Sequence[Layer], block: int, used: int, size: Size
) -> int:
    """In blocks of `block` tokens."""
    rng, cached = choose.rng, [layer for layer in layers if layer.kv_heads]
    block_elements = block * width_of(layers).k_channels
    affordable = space.budget.most_cached // (16 * block_elements)
    spare = min(rng.choice((0, 1, 2, 5, used)), max(1, affordable // 4))
    spare = max(spare, size.spare_slots // block)
    most = max(5, affordable, spare)
    may_be_huge = space.budget.huge_pools and len(cached) == 1 and block_elements > 64
    if may_be_huge and size.spare_slots > 2**12 and size.steps < 10 and rng.random() < 0.5:
        (layer,) = cached
        widest = block * layer.kv_heads * max(layer.head_dim, layer.value_dim)
        huge = 1 + HUGE_POOL_BYTES // (widest * (1 if layer.cache_dtype else 2))
        # The used blocks come on top, and other workers share the GPU.
        spare, most = (huge, huge) if used < huge // 8 else (spare, most)
    if cap := space.supports.max_pool_tokens:
        most = min(most, cap // block - used - 1)
    return used + 1 + choose.integer(0, most, spare)


def _draw_places(choose: Choices, used: int, total: int) -> tuple[list[int], int]:
    """Where each of `used` blocks lies in a pool of `total`, and where the scratch block does."""
    rng = choose.rng
    scratch = choose.any_of((0, 0, total - 1))
    free = range(1, total) if scratch == 0 else range(total - 1)
    # In a large pool, live pages are at the far end.
    at_end = choose.flag(total > 2 * used + 8 or rng.random() < 0.5)
    places = list(free[-used:] if at_end else free[:used])
    match choose.any_of(_ORDERS):
        case "scattered":
            places = rng.sample(free, used)
        case "reversed":
            places.reverse()
        case "nearly_contiguous" if used > 1:
            for _ in range(rng.choice((1, 1, 1 + used // 8))):
                at = rng.randrange(used - 1)
                places[at], places[at + 1] = places[at + 1], places[at]
    return places, scratch


class _Allocator:
    """Counts references, and numbers blocks as they are first needed."""

    def __init__(self, rng: Random, pool: Pool, window: int | None) -> None:
        self._rng, self._pool, self._window = rng, pool, window
        self._size = pool.page_size * pool.pages_per_block
        self.used = 0
        self._free: list[int] = []
        # Otherwise the last one freed. With the lowest, new requests get the tables of old ones.
        self._reuses_lowest = rng.random() < 0.25
        # How many hold a block besides its first holder.
        self._sharers: Counter[int] = Counter()
        self._tables = defaultdict[int, list[int]](list)

    def serve(
        self, batches: Sequence[Sequence[Scheduled]], max_tokens: int | None
    ) -> list[tuple[Scheduled, tuple[int, ...]]]:
        """Each row with its blocks."""
        last_step: dict[int | None, int] = {}
        for step, batch in enumerate(batches):
            last_step |= {request: step for row in batch for request in (row.request, row.parent)}
        served, seen = [], set()
        # Tokens of each request that the current step does not write.
        settled: dict[int, int] = {}
        for step, batch in enumerate(batches):
            totals = sum(row.q_len for row in batch), sum(row.kv_len for row in batch)
            if max_tokens and self._blocks_after(batch) >= max_tokens // self._size:
                # Out of pages, so all that wait are swapped out.
                self._drop(sorted(self._tables.keys() - {row.request for row in batch}))
            else:
                # Requests may leave a step late, so that the same lengths get other pages.
                delay = totals in seen and self._rng.random() < 0.7
                self._drop([each for each in self._tables if last_step[each] + delay < step])
            seen.add(totals)
            for row in batch:
                settled[row.request] = row.kv_len - row.q_len
                self._keep(row.request, settled[row.request] if row.parent is None else 0)
            if self._reuses_lowest:
                self._free.sort(reverse=True)
            served += [(row, tuple(self._extend(row, settled))) for row in batch]
            settled |= {row.request: row.kv_len for row in batch}
        return served

    def _blocks_after(self, batch: Sequence[Scheduled]) -> int:
        """At most."""
        return self.used - len(self._free) + sum(ceil_div(r.kv_len, self._size) for r in batch)

    def _drop(self, requests: Iterable[int]) -> None:
        for request in requests:
            self._release(self._tables.pop(request))

    def _keep(self, request: int, tokens: int) -> None:
        """Frees what lies past `tokens`. A shared block that is about to be written is copied."""
        if table := self._tables.get(request):
            whole = tokens // self._size
            is_shared = whole < len(table) and self._sharers.get(table[whole])
            kept = whole if is_shared else ceil_div(tokens, self._size)
            self._release(table[kept:])
            del table[kept:]

    def _extend(self, row: Scheduled, settled: dict[int, int]) -> list[int]:
        """Shares a prefix, evicts what is behind the window, and allocates what is missing."""
        table, pool = self._tables[row.request], self._pool
        if row.parent is not None:
            whole = min(row.prefix, settled[row.parent]) // self._size
            table += self._tables.get(row.parent, [])[:whole]
            self._sharers.update(block for block in table if block != EVICTED)
        evicted = evictable_pages(row.q_len, row.kv_len, pool, self._window) // pool.pages_per_block
        if evicted:
            evicted = evicted if self._rng.random() < 0.8 else self._rng.randint(0, evicted)
            self._release(table[table.count(EVICTED) : evicted])
            table[:evicted] = [EVICTED] * evicted
        # Only leading blocks are ever evicted, so those that are due back come first.
        back = table.count(EVICTED) - evicted if self._window else 0
        taken = self._take(back + ceil_div(row.kv_len, self._size) - len(table))
        table[evicted : evicted + back] = taken[:back]
        table += taken[back:]
        return table

    def _take(self, count: int) -> list[int]:
        reused = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - len(reused) :]
        first, self.used = self.used, self.used + count - len(reused)
        return [*reused, *range(first, self.used)]

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._sharers.get(block):
                self._sharers[block] -= 1
            elif block != EVICTED:
                self._free.append(block)
