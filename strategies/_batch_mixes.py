"""Batches: which requests run in a step, and with what lengths. A small scheduler proposes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from hypothesis.errors import InvalidArgument
from hypothesis.strategies import SearchStrategy

from pagefuzz.scenario import Layer, Pool, Supports
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._simple import plain_layer, preferred
from pagefuzz.scenario._supports import admits
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._sizes import Limits, near_edge, spread
from pagefuzz.strategies._space import Habit, Space, checked, draw_space, lengths_of

# Sizes the batches of the strategies that draw no model.
NOMINAL_LAYER = plain_layer(head_dim=64)
_CHAIN_DRAFTS = (2, 3, 4, 5, 8)
_TREE_DRAFTS = (3, 4, 7, 8, 16, 33, 64)


class Lengths(NamedTuple):
    q_len: int
    kv_len: int


class Scheduled(NamedTuple):
    """A row that has no pages yet."""

    request: int
    q_len: int
    kv_len: int
    # In place of its own pages it has those of the first `prefix` tokens of `parent`. A request
    # that is its own parent was swapped out, and gets new pages.
    parent: int | None = None
    prefix: int = 0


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


class _Mix(Enum):
    DECODE = auto()
    MIXED = auto()
    PREFILL = auto()
    VERIFY = auto()
    RAGGED_VERIFY = auto()


class _Event(Enum):
    """What happens before a step."""

    NOTHING = auto()
    ADMIT = auto()
    FINISH = auto()
    REPLACE = auto()
    REORDER = auto()
    PREEMPT = auto()
    PAUSE = auto()
    SKIP_AHEAD = auto()
    # Other requests have a step to themselves, while the running ones wait.
    INTERRUPT = auto()
    # Other requests take over with the very lengths of an earlier step.
    SAME_LENGTHS = auto()


_EVENTS = (*_Event, _Event.FINISH, _Event.FINISH, _Event.ADMIT, _Event.REPLACE)
_MIXES = (*_Mix, _Mix.DECODE, _Mix.MIXED)


def _likely_steps(rng: Random, space: Space, most: int) -> list[tuple[_Event, _Mix]]:
    count = min(1 + int(rng.expovariate(1 / 12)), rng.randint(1 + most // 4, max(1, most)))
    mixes = rng.choices(_MIXES, k=count)
    if space.profile.prefills:
        mixes = rng.choices((_Mix.PREFILL, _Mix.PREFILL, _Mix.MIXED), k=count)
    elif space.supports.masks and "mask" in space.swarm and rng.random() < 0.5:
        # An engine that verifies trees does so step after step.
        mixes = [_Mix.VERIFY if rng.random() < 0.8 else mix for mix in mixes]
    elif space.supports.graphs and Habit.GRAPHS in space.swarm and rng.random() < 0.6:
        # Steps of one kind share a graph, which is where stale state shows.
        mixes = [mixes[0] if rng.random() < 0.75 else _Mix.MIXED for _ in mixes]
    steps = [(_Event.NOTHING, mixes[0])]
    for mix in mixes[1:]:
        steps.append((rng.choice(_EVENTS), mix))
        # A batch that was interrupted mostly comes back as it was.
        if steps[-1][0] in (_Event.INTERRUPT, _Event.PAUSE) and rng.random() < 0.8:
            steps.append((_Event.NOTHING, steps[-2][1]))
    return steps


@dataclass(eq=False)
class _Request:
    # None until its first row.
    id: int | None = None
    # The `kv_len` of its last row.
    cached: int = 0
    # The rest only say what is likely. `context` is `cached` less what was rejected or preempted.
    context: int = 0
    drafted: int = 0
    # Tokens that no row of this step writes, so that another request may share them.
    settled: int = 0
    # Its context is still to be chosen: it is new, or has skipped ahead.
    unplaced: bool = True
    # Set if it is to repeat an earlier row's lengths.
    q_len: int | None = None
    parent: "_Request | None" = field(default=None, repr=False)


class Scheduler:
    """Draws one batch after another.

    A row's lengths are valid whatever came before it, so the shrinker can drop any row or step.
    The running requests and the events only make continuous batching likely.
    """

    def __init__(
        self,
        choose: Choices,
        space: Space,
        layers: Sequence[Layer],
        pools: Sequence[Pool],
        most_steps: int,
    ) -> None:
        supports, budget, profile, swarm = space
        cached = [layer for layer in layers if layer.kv_heads]
        self._supports, self._shares_prefixes = supports, Habit.PREFIX_SHARING in swarm
        self._page_size = pools[0].page_size
        self._block_sizes = [pool.page_size * pool.pages_per_block for pool in pools]
        block = max(self._block_sizes)
        self._limits = limits = Limits(supports, budget, profile, cached, block)
        # Lengths cluster at the multiples of these.
        self._units = [*(pool.page_size for pool in pools), block]
        self._units += [length for layer in cached for length in lengths_of(layer)]
        drafts = _TREE_DRAFTS if supports.masks and "mask" in swarm else _CHAIN_DRAFTS
        self.draft = choose.integer(
            1, min(limits.q_len, max(_TREE_DRAFTS)), choose.rng.choice(drafts)
        )
        self._max_q_len = max(self.draft, limits.prefill_for(limits.work))
        self._steps = _likely_steps(choose.rng, space, most_steps)
        self.likely_steps = len(self._steps)
        self._known: list[_Request] = []
        self._running: list[_Request] = []
        self._batches: list[list[Scheduled]] = []

    def draw_batch(self, choose: Choices) -> list[Scheduled]:
        choose.reseed()
        event, mix = self._steps[len(self._batches) % len(self._steps)]
        likely, work = (
            self._likely_requests(choose.rng, event),
            self._limits.work / len(self._steps),
        )
        alike = self._supports.uniform_q_len or mix is _Mix.VERIFY
        shared_q_len = self._likely_q_len(choose.rng, mix, work / len(likely))
        batch: dict[_Request, Scheduled] = {}
        cap = self._supports.max_pool_tokens
        # Of each pool's blocks, one is the scratch block.
        free = {size: cap // size - 1 for size in self._block_sizes} if cap else {}

        def draw(choose: Choices, earlier: list[None]) -> None:
            nonlocal work
            rng, left = choose.rng, max(1, len(likely) - len(earlier))
            due = likely[len(earlier)] if len(earlier) < len(likely) else _Request()
            request = self._draw_known(choose, due) or (due if due.id is None else _Request())
            if request in batch:
                request = _Request()
            # One row may take most of the step, so that lengths in a batch are far apart.
            share = work / left * (3 if left > 3 else 1)
            q_len = request.q_len or (
                shared_q_len if alike else self._likely_q_len(rng, mix, share)
            )
            if not (alike or request.q_len or request.unplaced):
                affordable = self._limits.queries_for(share, request.context + q_len)
                q_len = min(q_len, self._limits.kv_len - request.context, max(2, affordable))
            room = min([self._limits.kv_len, *(size * blocks for size, blocks in free.items())])
            q_lens = (1, min(room, self._max_q_len))
            if batch and self._supports.uniform_q_len:
                q_lens = (next(iter(batch.values())).q_len,) * 2
            if room < q_lens[0]:
                return
            q_len = choose.integer(*q_lens, q_len)
            row = batch[request] = self._draw_row(choose, request, q_len, room, share)
            request.drafted = q_len if mix in (_Mix.VERIFY, _Mix.RAGGED_VERIFY) else 0
            work = max(0, work - row.kv_len * self._limits.work_per_key(q_len))
            for size in free:
                free[size] -= ceil_div(row.kv_len, size)

        choose.several(draw, 1, self._limits.rows, len(likely))
        self._batches.append(list(batch.values()))
        return self._batches[-1]

    def _draw_known(self, choose: Choices, likely: _Request | None) -> _Request | None:
        """One of the requests that have had a row, or none."""
        number = 0 if likely is None or likely.id is None else likely.id + 1
        number = choose.integer(0, len(self._known), number)
        return self._known[number - 1] if number else None

    def _draw_row(
        self, choose: Choices, request: _Request, q_len: int, room: int, work: float
    ) -> Scheduled:
        context, prefix = request.context, 0
        if request.unplaced:
            context, prefix = self._likely_context(choose.rng, request, q_len, work)
        low = q_len
        high = min(room, max(context + q_len, self._limits.keys_for(self._limits.work, q_len)))
        jumps = choose.flag(context != request.cached, allowed=request.cached)
        if request.cached and not jumps and request.cached + q_len <= high:
            low = high = request.cached + q_len
        kv_len = choose.length(low, high, context + q_len, self._page_size)
        parent = self._draw_known(choose, request.parent)
        prefix = choose.length(0, kv_len - q_len if parent else 0, prefix, self._page_size)
        if request.id is None:
            request.id = len(self._known)
            self._known.append(request)
        request.settled, request.context, request.cached = kv_len - q_len, kv_len, kv_len
        request.unplaced, request.q_len, request.parent = False, None, None
        return Scheduled(request.id, q_len, kv_len, parent.id if parent else None, prefix)

    def _likely_requests(self, rng: Random, event: _Event) -> list[_Request]:
        for request in self._running:
            request.context -= rng.randrange(request.drafted) if request.drafted else 0
            request.drafted, request.settled = 0, request.context
        headroom = self._limits.q_len if self._supports.uniform_q_len else self.draft
        self._running = [r for r in self._running if r.context + headroom <= self._limits.kv_len]
        if event is _Event.SAME_LENGTHS and self._batches:
            rows = rng.choice([*self._batches, *self._batches[-1:] * 3])
            self._running = [
                _Request(context=row.kv_len - row.q_len, q_len=row.q_len, unplaced=False)
                for row in (rng.sample(rows, len(rows)) if rng.random() < 0.2 else rows)
            ]
        elif self._running:
            return self._apply(rng, event)
        else:
            self._admit(rng, near_edge(rng, self._limits.usual_rows, self._limits.rows))
        return self._running

    def _apply(self, rng: Random, event: _Event) -> list[_Request]:
        running = self._running
        some = rng.sample(running, spread(rng, 1, len(running)))
        match event:
            case _Event.ADMIT:
                self._admit(rng, spread(rng, 1, len(running) + 2))
            case _Event.FINISH:
                self._retire(rng.sample(running, rng.randint(1, len(running)) - 1) or some[1:])
            case _Event.REPLACE:
                self._retire(some)
                self._admit(rng, len(some))
            case _Event.REORDER:
                rng.shuffle(running)
            case _Event.PREEMPT:
                for request in some:
                    # It is recomputed from the start, or swapped back in.
                    request.context = rng.choice((0, request.context))
                    request.settled, request.parent = 0, request
            case _Event.PAUSE:
                paused = set(some[1:] or some[: len(running) - 1])
                return [request for request in running if request not in paused]
            case _Event.SKIP_AHEAD:
                for request in some:
                    request.unplaced = True
            case _Event.INTERRUPT:
                count = spread(rng, 1, min(2 * len(running), self._limits.rows))
                return [_Request() for _ in range(count)]
        return self._running

    def _admit(self, rng: Random, count: int) -> None:
        for _ in range(min(count, self._limits.rows - len(self._running))):
            parent = None
            if self._shares_prefixes and self._running and rng.random() < 0.7:
                parent = rng.choice((self._running[0], rng.choice(self._running)))
            self._running.append(_Request(parent=parent))

    def _retire(self, requests: list[_Request]) -> None:
        gone = set(requests)
        self._running = [request for request in self._running if request not in gone]

    def _likely_q_len(self, rng: Random, mix: _Mix, work: float) -> int:
        if mix is _Mix.MIXED:
            mix = rng.choice((_Mix.DECODE, _Mix.PREFILL, _Mix.PREFILL, _Mix.RAGGED_VERIFY))
        if mix is _Mix.PREFILL:
            longest = self._limits.prefill_for(work)
            return near_edge(rng, max(1, longest // 8), longest, self._units)
        if mix is _Mix.RAGGED_VERIFY:
            return rng.randint(1, self.draft)
        return self.draft if mix is _Mix.VERIFY else 1

    def _likely_context(
        self, rng: Random, request: _Request, q_len: int, work: float
    ) -> tuple[int, int]:
        """How many tokens are already cached, and how many of those are its parent's."""
        high = max(q_len, self._limits.keys_for(work, q_len))
        low = max(1, min(self._limits.usual_kv_len, high // 4)) if rng.random() < 0.85 else 1
        kv_len = near_edge(rng, low, high, self._units)
        context = kv_len - q_len if rng.random() < 0.75 else kv_len - 1
        if rng.random() < (0.25 if q_len > 1 else 0.04):
            context = 0
        elif self._shares_prefixes and not request.parent and rng.random() < 0.7:
            context = max(context, rng.randint(1, 2) * max(self._block_sizes))
        context = max(request.context, min(context, high - q_len), 0)
        if not request.parent:
            return context, 0
        whole = min(request.parent.settled, high - q_len)
        prefix = rng.choice((whole, whole, rng.randint(0, whole)))
        return rng.choice((prefix, max(prefix, context))), prefix
