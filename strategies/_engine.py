"""A small serving engine: it turns intentions into batches whose page tables are valid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from pagefuzz.scenario import Pool, Row
from pagefuzz.scenario._geometry import ceil_div, evictable_pages
from pagefuzz.scenario._types import EVICTED
from pagefuzz.strategies._allocator import Allocator
from pagefuzz.strategies._sizes import near_edge, spread


class Mix(Enum):
    DECODE = auto()
    MIXED = auto()
    PREFILL = auto()
    VERIFY = auto()
    RAGGED_VERIFY = auto()


class Event(Enum):
    NOTHING = auto()
    ADMIT = auto()
    FINISH = auto()
    REPLACE = auto()
    REORDER = auto()
    PREEMPT = auto()
    PAUSE = auto()
    SKIP_AHEAD = auto()
    # Other requests have a step to themselves, while the running ones wait.
    INTERLUDE = auto()
    # Other requests take over with the very lengths of an earlier step.
    LOOKALIKE = auto()


class Intention(NamedTuple):
    """What happens before one step, and what kind of step it is."""

    event: Event
    mix: Mix


@dataclass(frozen=True, kw_only=True)
class Settings:
    pools: Sequence[Pool]
    eviction_windows: Sequence[int | None]
    units: Sequence[int]  # page sizes, windows: lengths gather round their multiples
    rows: tuple[int, int]
    kv_len: tuple[int, int]
    q_len: int
    draft: int
    uniform: bool
    sharing: bool
    # A step may cost `work`. A row costs kv_len * (key_cost + q_len * logit_cost).
    work: float
    key_cost: float
    logit_cost: float


@dataclass
class _Request:
    id: int
    tables: list[list[int]]
    length: int = 0
    drafted: int = 0
    # Tokens that no row of this step writes, so that another request may share them.
    settled: int = 0
    # Set while its lengths are still free to be chosen: when it is new or has skipped ahead.
    unplaced: bool = True
    parent: "_Request | None" = field(default=None, repr=False)


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.allocators = [Allocator() for _ in settings.pools]
        self._block_sizes = [pool.page_size * pool.pages_per_block for pool in settings.pools]
        self._running: list[_Request] = []
        self._admitted = 0
        self._guests: list[_Request] = []
        self._batches: list[list[Row]] = []

    def step(self, rng: Random, intention: Intention) -> list[Row]:
        """The step's live rows. Their `pages` are allocator blocks, still to be placed."""
        for request in self._running:
            request.length -= rng.randrange(request.drafted) if request.drafted else 0
            request.drafted, request.settled = 0, request.length
        self._retire(self._guests)
        self._retire([r for r in self._running if r.length + self._headroom() > self._longest()])
        if intention.event is Event.LOOKALIKE and self._batches:
            rows = self._lookalike(rng, rng.choice([*self._batches, *self._batches[-1:] * 3]))
        else:
            rows = self._batch(rng, intention)
        self._batches.append(rows)
        return rows

    def _lookalike(self, rng: Random, earlier: list[Row]) -> list[Row]:
        leaving = list(self._running)
        if rng.random() < 0.3:
            self._retire(leaving)
        if rng.random() < 0.2:
            earlier = rng.sample(earlier, len(earlier))
        rows = []
        for row in earlier:
            request = self._new_request()
            request.length, request.unplaced = row.kv_len - row.q_len, False
            rows.append(self._extend(rng, request, row.q_len))
        self._retire(leaving)
        return rows

    def _batch(self, rng: Random, intention: Intention) -> list[Row]:
        batch = self._apply(rng, intention.event) if self._running else []
        if not batch:
            self._admit(rng, near_edge(rng, *self.settings.rows))
            batch = self._running
        shared_q_len = self._q_len(rng, intention.mix, self.settings.work / len(batch))
        rows, work = [], self.settings.work
        for index, request in enumerate(batch):
            # One row may take most of the step, so that lengths in a batch are far apart.
            share = work / (len(batch) - index) * (3 if len(batch) - index > 3 else 1)
            alike = self.settings.uniform or intention.mix is Mix.VERIFY
            q_len = shared_q_len if alike else self._q_len(rng, intention.mix, share)
            rows.append(self._schedule(rng, request, q_len, intention.mix, share, alike))
            work = max(0, work - rows[-1].kv_len * self._cost_per_key(rows[-1].q_len))
        return rows

    def _longest(self) -> int:
        return self.settings.kv_len[1]

    def _headroom(self) -> int:
        return self.settings.q_len if self.settings.uniform else self.settings.draft

    def _cost_per_key(self, q_len: int) -> float:
        return self.settings.key_cost + q_len * self.settings.logit_cost

    def _apply(self, rng: Random, event: Event) -> list[_Request]:
        running = self._running
        some = rng.sample(running, spread(rng, 1, len(running)))
        match event:
            case Event.ADMIT:
                self._admit(rng, spread(rng, 1, len(running) + 2))
            case Event.FINISH:
                self._retire(rng.sample(running, rng.randint(1, len(running)) - 1) or some[1:])
            case Event.REPLACE:
                self._retire(some)
                self._admit(rng, len(some))
            case Event.REORDER:
                rng.shuffle(running)
            case Event.PREEMPT:
                for request in some:
                    self._trim(request, 0)
                    request.length = request.settled = rng.choice((0, request.length))
            case Event.PAUSE:
                paused = {request.id for request in some[1:] or some[: len(running) - 1]}
                return [request for request in running if request.id not in paused]
            case Event.SKIP_AHEAD:
                for request in some:
                    request.unplaced = True
            case Event.INTERLUDE:
                count = spread(rng, 1, min(2 * len(running), self.settings.rows[1]))
                self._guests = [self._new_request() for _ in range(count)]
                return self._guests
        return self._running

    def _new_request(self) -> _Request:
        self._running.append(_Request(self._admitted, [[] for _ in self.allocators]))
        self._admitted += 1
        return self._running[-1]

    def _admit(self, rng: Random, count: int) -> None:
        for _ in range(min(count, self.settings.rows[1] - len(self._running))):
            parent = None
            if self.settings.sharing and self._running and rng.random() < 0.7:
                parent = rng.choice((self._running[0], rng.choice(self._running)))
            self._new_request().parent = parent

    def _retire(self, requests: list[_Request]) -> None:
        for request in requests:
            self._trim(request, 0)
        gone = {request.id for request in requests}
        self._running = [request for request in self._running if request.id not in gone]

    def _trim(self, request: _Request, tokens: int) -> None:
        for table, allocator, size in zip(
            request.tables, self.allocators, self._block_sizes, strict=True
        ):
            if spare := table[ceil_div(tokens, size) :]:
                allocator.release(spare)
                del table[-len(spare) :]

    def _q_len(self, rng: Random, mix: Mix, work: float) -> int:
        settings = self.settings
        if mix is Mix.MIXED:
            mix = rng.choice((Mix.DECODE, Mix.PREFILL, Mix.PREFILL, Mix.RAGGED_VERIFY))
        if mix is Mix.PREFILL:
            longest = max(1, min(settings.q_len, int((work / settings.logit_cost) ** 0.5)))
            return near_edge(rng, max(1, longest // 8), longest, settings.units)
        if mix is Mix.RAGGED_VERIFY:
            return rng.randint(1, settings.draft)
        return settings.draft if mix is Mix.VERIFY else 1

    def _schedule(
        self, rng: Random, request: _Request, q_len: int, mix: Mix, work: float, fixed_q_len: bool
    ) -> Row:
        if not fixed_q_len:
            q_len = min(q_len, self._longest() - request.length)
        if request.unplaced:
            self._place(rng, request, q_len, work)
        elif not fixed_q_len:
            affordable = (work / (request.length + q_len) - self.settings.key_cost) / (
                self.settings.logit_cost
            )
            q_len = max(1, min(q_len, max(2, int(affordable))))
        request.drafted = q_len if mix in (Mix.VERIFY, Mix.RAGGED_VERIFY) else 0
        return self._extend(rng, request, q_len)

    def _extend(self, rng: Random, request: _Request, q_len: int) -> Row:
        kv_len = request.length + q_len
        if any(request.tables):
            self._trim(request, request.length)
        for pool in range(len(self.allocators)):
            self._provide(rng, request, pool, q_len, kv_len)
        request.settled, request.length = request.length, kv_len
        blocks = tuple(map(tuple, request.tables))
        return Row(request=request.id, q_len=q_len, kv_len=kv_len, pages=blocks)

    def _place(self, rng: Random, request: _Request, q_len: int, work: float) -> None:
        """Chooses how much context is already cached: none, a shared prefix, or its own."""
        low, high = self.settings.kv_len
        high = max(q_len, min(high, int(work / self._cost_per_key(q_len))))
        low = max(1, min(low, high // 4)) if rng.random() < 0.85 else 1
        kv_len = near_edge(rng, low, high, self.settings.units)
        context = kv_len - q_len if rng.random() < 0.75 else kv_len - 1
        if rng.random() < (0.25 if q_len > 1 else 0.04):
            context = 0
        elif self.settings.sharing and not request.parent and rng.random() < 0.7:
            context = max(context, rng.randint(1, 2) * max(self._block_sizes))
        context = max(request.length, min(context, high - q_len), 0)
        if parent := request.parent:
            whole = min(parent.settled, high - q_len)
            prefix = rng.choice((whole, whole, rng.randint(0, whole)))
            context = rng.choice((prefix, max(prefix, context)))
            for pool, size in enumerate(self._block_sizes):
                # Both are about to write, so a partly filled block is copied and not shared.
                inherited = parent.tables[pool][: prefix // size]
                request.tables[pool] = self.allocators[pool].share(inherited)
        request.length, request.unplaced, request.parent = context, False, None

    def _provide(self, rng: Random, request: _Request, index: int, q_len: int, kv_len: int) -> None:
        """Evicts what is behind the window, and allocates what is missing."""
        table, allocator = request.tables[index], self.allocators[index]
        pool, size = self.settings.pools[index], self._block_sizes[index]
        window = self.settings.eviction_windows[index]
        unseen = evictable_pages(q_len, kv_len, pool, window) // pool.pages_per_block
        evicted = unseen if rng.random() < 0.8 else rng.randint(0, unseen)
        if evicted:
            allocator.release(table[:evicted])
            table[:evicted] = [EVICTED] * evicted
        # Only leading blocks are ever evicted, so those that are due back come first.
        back = table.count(EVICTED) - evicted
        taken = allocator.take(back + ceil_div(kv_len, size) - len(table))
        table[evicted : evicted + back] = taken[:back]
        table += taken[back:]
