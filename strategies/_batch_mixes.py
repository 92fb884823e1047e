"""Batches: which requests run in a step, and with what lengths."""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

from hypothesis.errors import InvalidArgument
from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Supports
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._simple import plain_layer, preferred
from pagefuzz.scenario._supports import admits
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._costs import width_of
from pagefuzz.strategies._space import Space, checked, draw_space, lengths_of
from pagefuzz.strategies._traffic import Scheduled, Traffic

# Sizes the batches of the strategies that draw no model.
NOMINAL_LAYER = plain_layer(head_dim=64)
# Of keys and logits, in a row that Hypothesis draws freely.
_MOST_ROW_ELEMENTS = 2**22
_ANY_ROW = Scheduled(request=-1, q_len=1, kv_len=1)


class Lengths(NamedTuple):
    q_len: int
    kv_len: int


def batch_mixes(
    supports: Supports | None = None, *, page_size: int | None = None, device: str = "cpu"
) -> SearchStrategy[tuple[Lengths, ...]]:
    """The `(q_len, kv_len)` of each row of one batch of decodes, prefills and verifies.

    They keep within `supports` when they are put in pages of `page_size`.
    """
    supports, budget = checked(supports, device, page_size=page_size)
    pool = Pool(page_size=page_size or preferred(supports.page_sizes, 16), pages=0)
    if not admits(supports.page_sizes, pool.page_size):
        raise InvalidArgument(f"page_size={page_size} is not among the page_sizes in `supports`")
    if 2 * pool.page_size > (supports.max_pool_tokens or 2 * pool.page_size):
        raise InvalidArgument(f"two pages of {pool.page_size} do not fit in max_pool_tokens")

    def draw(choose: Choices) -> tuple[Lengths, ...]:
        space = draw_space(choose, supports, budget)
        rows = Scheduler(choose, space, [NOMINAL_LAYER], [pool], most_steps=1).draw_batch(choose)
        return tuple(Lengths(row.q_len, row.kv_len) for row in rows)

    return drawn(draw)


class Scheduler:
    """Draws one batch after another, each like one of a likely history.

    A row's lengths are valid whatever came before it, so the shrinker can drop any row or step.
    """

    def __init__(
        self,
        choose: Choices,
        space: Space,
        layers: Sequence[Layer],
        pools: Sequence[Pool],
        most_steps: int | None,
    ) -> None:
        self._supports, self._sizing, self._width = space.supports, space.sizing, width_of(layers)
        self._page_size = pools[0].page_size
        self._block_sizes = [pool.page_size * pool.pages_per_block for pool in pools]
        page_size, block = min(pool.page_size for pool in pools), max(self._block_sizes)
        choose.reseed()
        # However small the scenario, contexts mostly reach a third page.
        third_page = (2 * block + 2) * (choose.rng.random() < 0.7)
        size = space.sizing.fitted(self._width, page_size, block, third_page)
        # A window or a selection that no context outgrows hides nothing, and a model's are long.
        edges = [
            n for each in layers for n in (*lengths_of(each), each.topk or 0) if n >= size.context
        ]
        if edges and choose.rng.random() < 0.5:
            past = choose.rng.choice(edges) * 3 // 2 + 2
            size = space.sizing.fitted(self._width, page_size, block, third_page, past)
        self.size = replace(size, steps=min(size.steps, most_steps or size.steps))
        self.traffic = Traffic(choose.rng, space, self.size, layers, pools)
        # The valid ranges only widen as the layers and the pools shrink.
        limits, wishes = space.sizing.limits, space.sizing.wishes
        affordable = space.budget.most_cached // (8 * block * self._width.k_channels)
        self._most_rows = min(limits["rows"], max(4, min(wishes["rows"], affordable)))
        queries = max(9, wishes["queries"], wishes["usual_queries"])
        self._most_queries = min(queries, isqrt(_MOST_ROW_ELEMENTS // self._width.heads))
        self._most_keys = max(128, 2 * block + 2, wishes["context"], wishes["usual_context"])
        # By request: the `kv_len` of its last row; and by likely request, the one that it became.
        self._cached: list[int] = []
        self._requests: dict[int | None, int] = {}
        # A parent is drawn among the few requests that offer their pages, so that it stays the
        # same when other rows are dropped. By likely parent: its place among them.
        self._offered: list[int | None] = [None]
        self._parents = {row.parent: 0 for batch in self.traffic.batches for row in batch}

    def draw_batch(self, choose: Choices, step: int = 0) -> list[Scheduled]:
        history, limits = self.traffic.batches, self._sizing.limits
        likely = history[choose.integer(0, len(history) - 1, step % len(history))]
        batch: dict[int, Scheduled] = {}
        cap = self._supports.max_pool_tokens
        # Of each pool's blocks, one is the scratch block.
        free = {size: cap // size - 1 for size in self._block_sizes} if cap else {}

        def draw(choose: Choices, earlier: list[None]) -> None:
            due = likely[len(earlier)] if len(earlier) < len(likely) else _ANY_ROW
            request = self._draw_known(choose, due.request)
            if request is None or request in batch:
                request = len(self._cached)
            room = min([limits["context"], *(size * blocks for size, blocks in free.items())])
            q_lens = (1, min(room, limits["queries"], max(due.q_len, self._most_queries)))
            if batch and self._supports.uniform_q_len:
                q_lens = (next(iter(batch.values())).q_len,) * 2
            if room < q_lens[0]:
                return
            q_len = choose.integer(*q_lens, due.q_len)
            row = batch[request] = self._draw_row(choose, request, q_len, room, due)
            for size in free:
                free[size] -= ceil_div(row.kv_len, size)

        choose.several(draw, 1, max(self._most_rows, len(likely)), len(likely))
        return list(batch.values())

    def _draw_known(self, choose: Choices, likely: int | None) -> int | None:
        """One of the requests that have had a row, or none."""
        number = choose.integer(0, len(self._cached), self._requests.get(likely, -1) + 1)
        return number - 1 if number else None

    def _draw_row(
        self, choose: Choices, request: int, q_len: int, room: int, due: Scheduled
    ) -> Scheduled:
        cached = self._cached[request] if request < len(self._cached) else 0
        affordable = _MOST_ROW_ELEMENTS // (self._width.k_channels + q_len * self._width.heads)
        low, high = q_len, min(room, max(q_len, due.kv_len, min(self._most_keys, affordable)))
        jumps = choose.flag(cached + q_len != due.kv_len, allowed=cached)
        if cached and not jumps and cached + q_len <= high:
            low = high = cached + q_len
        kv_len = choose.length(low, high, due.kv_len, self._page_size)
        known = self._parents.get(due.parent, 0)
        parent = self._offered[choose.integer(0, len(self._offered) - 1, known)]
        shareable = 0 if parent is None else kv_len - q_len
        prefix = choose.length(0, shareable, due.prefix, self._page_size)
        self._cached[request : request + 1] = [kv_len]
        if choose.flag(due.request in self._parents and not cached, allowed=not cached):
            self._parents[due.request] = len(self._offered)
            self._offered.append(request)
        if due is not _ANY_ROW:
            self._requests[due.request] = request
        return Scheduled(request, q_len, kv_len, parent, prefix)
