"""A small server: requests arrive, run in batches, are preempted and finish."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from random import Random
from typing import NamedTuple

from pagefuzz.scenario import Layer, Pool
from pagefuzz.strategies._numbers import near_edge, spread
from pagefuzz.strategies._sizes import Size
from pagefuzz.strategies._space import Habit, Space, lengths_of

_CHAIN_DRAFTS = (2, 3, 4, 5, 8)
_TREE_DRAFTS = (3, 4, 7, 8, 16, 33, 64)
# In a history of no more steps than this, something happens before nearly every one.
_SHORT_HISTORY = 16
_BRIEF_HISTORY = 4


class Scheduled(NamedTuple):
    """A row that has no pages yet."""

    request: int
    q_len: int
    kv_len: int
    # In place of its own pages it has those of the first `prefix` tokens of `parent`. A request
    # that is its own parent was swapped out, and gets new pages.
    parent: int | None = None
    prefix: int = 0


class _Mix(Enum):
    DECODE = auto()
    MIXED = auto()
    PREFILL = auto()
    VERIFY = auto()
    RAGGED_VERIFY = auto()
    # Unlike rows, whose tokens add up as those of like rows would.
    RAGGED_AS_UNIFORM = auto()
    # Decodes, and one row with a few more queries.
    NEARLY_DECODE = auto()
    # The last step's query lengths, in another order.
    SAME_TOKENS = auto()


class _Event(Enum):
    """What happens before a step."""

    NOTHING = auto()
    ADMIT = auto()
    FINISH = auto()
    REPLACE = auto()
    RESIZE = auto()
    REORDER = auto()
    PREEMPT = auto()
    PAUSE = auto()
    SKIP_AHEAD = auto()
    # Other requests have a step to themselves, while the running ones wait.
    INTERRUPT = auto()
    # Other requests take over with the lengths of an earlier step, or only with their totals.
    SAME_LENGTHS = auto()
    SAME_TOTALS = auto()


_MIXES = (*_Mix, _Mix.DECODE, _Mix.DECODE, _Mix.MIXED, _Mix.MIXED, _Mix.PREFILL, _Mix.VERIFY)
_STEADY_MIXES = (_Mix.DECODE, _Mix.VERIFY)
_EVENTS = (*_Event, _Event.FINISH, _Event.FINISH, _Event.ADMIT, _Event.REPLACE)
_KEEP_THE_SIZE = (_Event.ADMIT, _Event.REPLACE, _Event.REORDER, _Event.PREEMPT, _Event.SAME_TOTALS)
_TAKEOVERS = (_Event.INTERRUPT, _Event.SAME_LENGTHS, _Event.SAME_TOTALS)


@dataclass(eq=False, slots=True)
class _Request:
    id: int
    # It finishes before it is longer than this.
    limit: int
    # Tokens in the cache, or None if that is still to be chosen.
    context: int | None = None
    # Of those, the ones that no row of this step writes, so that another request may share them.
    settled: int = 0
    # Set if its next row has these, whatever the step's mix.
    q_len: int | None = None
    kv_len: int | None = None
    parent: "_Request | None" = None


class _Phase(NamedTuple):
    """What the load is like until step `end`. A long history has several."""

    end: int
    # The chance of an event before a step.
    eventful: float
    # Steps of one kind share a graph, which is where stale state shows.
    steady: _Mix
    steadiness: float
    # With a queue of waiting requests, each that leaves is replaced at once.
    has_queue: bool


class Traffic:
    """A likely history of `size`. Its `batches` keep within all but the limit on a pool."""

    def __init__(
        self, rng: Random, space: Space, size: Size, layers: Sequence[Layer], pools: Sequence[Pool]
    ) -> None:
        self._rng, self._size, self._swarm, self._large = rng, size, space.swarm, space.sizing.large
        self._limits, self._is_uniform = space.sizing.limits, space.supports.uniform_q_len
        # Lengths cluster at the multiples of these.
        self._units = [*(pool.page_size for pool in pools), size.block]
        self._units += dict.fromkeys(length for layer in layers for length in lengths_of(layer))
        # Code that tells axes apart by their lengths fails where a batch has as many of something.
        first = next(layer for layer in layers if layer.kv_heads)
        self._counts = (
            first.q_heads,
            first.q_heads,
            first.kv_heads,
            first.head_dim,
            size.page_size,
        )
        self._verifies_trees = bool(space.supports.masks) and "mask" in space.swarm
        drafts = _TREE_DRAFTS if self._verifies_trees else _CHAIN_DRAFTS
        self.draft = rng.choice(
            [n for n in drafts if n <= size.usual_queries] or [size.usual_queries]
        )
        is_crowd = "usual_context" in self._large
        top = size.usual_context
        self._shortest = max(1, top * 3 // 4 if is_crowd else top // rng.choice((2, 16, top, top)))
        # Every request starts with so many tokens, on the pages of the first that had them.
        self._system_prompt = 0
        if Habit.SYSTEM_PROMPT in self._swarm:
            least = max(size.block, top // 4)
            self._system_prompt = near_edge(rng, least, max(least, top * 3 // 4), self._units)
        self._first_with_prompt: _Request | None = None
        # The share of later arrivals that lack it.
        self._outsiders = rng.choice((0, 0.1, 0.5))
        self._ids, self._running = count(), list[_Request]()
        # Preempted or paused, until there is room for them again.
        self._waiting = list[_Request]()
        self._is_long = size.steps > _SHORT_HISTORY
        # A request that stays in every batch, if there is one.
        self._lasting: _Request | None = None
        # Without drafts, that request gains one token in every step of its life.
        self._has_drafts = not self._is_long or self._verifies_trees or rng.random() < 1 / 3
        self.batches: list[list[Scheduled]] = []
        # The step of the large prefill.
        inner = range(1, size.steps - 1) or range(size.steps)
        self.prefill = rng.choice(inner) if max(size.queries, size.tokens) > 1 else None
        self._serve()

    def _serve(self) -> None:
        rng, steps = self._rng, self._size.steps
        has_lasting = self._is_long and rng.random() < 0.9
        events = [each for each in _EVENTS if not (has_lasting and each in _TAKEOVERS)]
        events += [_Event.RESIZE] * len(events) * (Habit.SWINGING_LOAD in self._swarm)
        if self._is_long and "rows" in self._large and Habit.SHORT_ANSWERS in self._swarm:
            # As when a server scores or classifies. Ids and slots then run out within the history.
            events += [_Event.REPLACE] * 3 * len(events)
        phase, mix = self._phase(0), _Mix.DECODE
        fullest = 0 if has_lasting or rng.random() < 0.6 else rng.randrange(steps)
        longest, resumes = None, False
        # A large batch has few steps, and must meet both the decode and the prefill kernels.
        is_brief = bool(self._large) and steps <= _BRIEF_HISTORY and self.prefill is None
        due = rng.sample((_Mix.DECODE, _Mix.MIXED), 2) if is_brief else []
        fullest = min(fullest, max(0, steps - len(due)))
        for step in range(steps):
            if step == phase.end:
                phase = self._phase(step)
            self._running = [r for r in self._running if (r.context or 0) + self.draft <= r.limit]
            event = rng.choice(events) if rng.random() < phase.eventful else _Event.NOTHING
            # A batch that was interrupted mostly comes back as it was.
            if step in (fullest, self.prefill) or (resumes and rng.random() < 0.8):
                event = _Event.NOTHING
            if not resumes:
                mix = phase.steady if rng.random() < phase.steadiness else rng.choice(_MIXES)
            if due and step >= fullest:
                mix, event = due.pop(), event if event in _KEEP_THE_SIZE else _Event.NOTHING
            if step == fullest:
                longest = self._fill()
                # Once the longest has gone, the longest context of a step varies.
                self._lasting = rng.choice(self._running) if has_lasting else None
            elif phase.has_queue:
                self._admit(self._size.rows)
            elif not self._running:
                self._admit(self._some_rows())
            requests = self._after(event) if self.batches else self._running
            is_prefill = step == self.prefill
            if is_prefill:
                may_wait = step != fullest and not has_lasting and "rows" not in self._large
                is_alone = may_wait and rng.random() < 0.5
                requests = self._with_prompts([] if is_alone else requests, longest)
            resumes = event in (_Event.INTERRUPT, _Event.PAUSE) or is_prefill
            # A chunk of a prompt mostly rides with decodes.
            rides = is_prefill and rng.random() < 0.5
            self.batches.append(self._batch(requests, _Mix.DECODE if rides else mix))

    def _phase(self, start: int) -> _Phase:
        rng, steps = self._rng, self._size.steps
        if self._is_long:
            phase = _Phase(
                end=start + spread(rng, _SHORT_HISTORY, max(_SHORT_HISTORY, steps // 2)),
                eventful=rng.choice((1, 1, 0.3, 0.3, 0.03)),
                steady=rng.choice(_STEADY_MIXES) if self._has_drafts else _Mix.DECODE,
                steadiness=rng.choice((0.75, 0.9, 1)),
                has_queue=rng.random() < 0.6,
            )
        else:
            phase = _Phase(steps, 1, rng.choice(_MIXES), rng.choice((0, 0.75)), has_queue=False)
        if self._verifies_trees and rng.random() < 0.5:
            return phase._replace(steady=_Mix.VERIFY, steadiness=max(phase.steadiness, 0.8))
        return phase

    def _new(self, context: int | None = None, q_len: int | None = None) -> _Request:
        longest = max(self._size.usual_context, (context or 0) + (q_len or 0))
        limit = min(longest + self._size.growth, self._limits["context"])
        return _Request(next(self._ids), limit, context, q_len=q_len)

    def _some_rows(self) -> int:
        rng, most = self._rng, self._size.rows
        rows = rng.choice(self._counts) if rng.random() < 0.15 else near_edge(rng, 1, most)
        return min(rows, most)

    def _admit(self, count: int) -> None:
        rng, running = self._rng, self._running
        for _ in range(min(count, self._size.rows - len(running))):
            if self._waiting and rng.random() < 0.1:
                running.append(self._waiting.pop(rng.randrange(len(self._waiting))))
                continue
            request = self._new()
            if self._is_long and rng.random() * 4 * self._size.rows < 1:
                # Lengths have a long tail.
                request.kv_len = near_edge(rng, 1, self._longest(), self._units)
                request.limit = self._new(request.kv_len).limit
            if Habit.PREFIX_SHARING in self._swarm and running and rng.random() < 0.7:
                request.parent = rng.choice((running[0], rng.choice(running)))
            running.append(request)

    def _longest(self) -> int:
        return max(self._size.context, self._size.usual_context)

    def _fill(self) -> _Request:
        """Brings the batch to its full size, and returns its longest request."""
        rng, top = self._rng, self._longest()
        self._admit(self._size.rows)
        longest = rng.choice((self._running[0], self._running[-1], rng.choice(self._running)))
        longest.context, longest.limit = None, min(top + self._size.growth, self._limits["context"])
        # Long rows are too few to spend on a length that only their cost has set.
        is_at_edge = rng.random() < (0.8 if "context" in self._large else 0.5)
        longest.kv_len = near_edge(rng, -(-top * 2 // 3), top, self._units) if is_at_edge else top
        if Habit.EQUAL_LENGTHS in self._swarm:
            kv_len = near_edge(rng, self._shortest, self._size.usual_context, self._units)
            has_outlier = "context" in self._large or rng.random() < 0.4
            for request in self._running:
                if request is not longest or not has_outlier:
                    request.context, request.kv_len = None, kv_len
        return longest

    def _after(self, event: _Event) -> list[_Request]:
        """The requests of the next step."""
        rng, running = self._rng, self._running
        mortal = [request for request in running if request is not self._lasting]
        some = rng.sample(mortal, spread(rng, 1, len(mortal))) if mortal else []
        match event:
            case _Event.ADMIT:
                self._admit(spread(rng, 1, len(running) + 2))
            case _Event.FINISH:
                self._retire(rng.choice((some, mortal))[: rng.randint(1, len(running)) - 1 or 1])
            case _Event.REPLACE:
                gone = set(some)
                running[:] = [self._new() if each in gone else each for each in running]
            case _Event.RESIZE:
                rows = rng.choice((self._some_rows(), rng.randint(1, self._size.rows)))
                self._retire(rng.sample(mortal, max(0, len(running) - rows)))
                self._admit(rows - len(running))
            case _Event.REORDER:
                rng.shuffle(running)
                if rng.random() < 0.4:
                    running.sort(key=lambda each: each.context or 0, reverse=rng.random() < 0.5)
            case _Event.PREEMPT:
                for request in some:
                    # It is recomputed from the start, or swapped back in.
                    request.context = rng.choice((0, request.context))
                    request.settled, request.parent = 0, request
                self._let_wait(some)
            case _Event.PAUSE:
                self._let_wait(some)
                paused = set(some)
                return [request for request in running if request not in paused] or running[:1]
            case _Event.SKIP_AHEAD:
                for request in some:
                    request.context = None
            case _Event.INTERRUPT:
                return [self._new() for _ in range(min(self._some_rows(), 8))]
            case _Event.SAME_LENGTHS | _Event.SAME_TOTALS:
                running[:] = self._lookalikes(event) or running
        return running

    def _let_wait(self, requests: list[_Request]) -> None:
        """In a long history, a request may be away for many steps."""
        has_room = len(self._waiting) < self._size.rows and len(self._running) > 1
        if self._is_long and requests and has_room and self._rng.random() < 0.5:
            request = requests[0]
            if request.context is not None:
                self._running.remove(request)
                self._waiting.append(request)

    def _retire(self, requests: list[_Request]) -> None:
        """One request is left at least."""
        gone = set(requests)
        self._running[:] = [r for r in self._running if r not in gone] or self._running[:1]

    def _lookalikes(self, event: _Event) -> list[_Request]:
        rng, last = self._rng, len(self.batches) - 1
        step = last if rng.random() < 0.75 else rng.randint(0, last)
        # They may be another tenant's, with a system prompt of their own.
        self._first_with_prompt = rng.choice((None, self._first_with_prompt))
        if step == self.prefill:
            return []
        q_lens = [row.q_len for row in self.batches[step]]
        contexts = [row.kv_len - row.q_len for row in self.batches[step]]
        if event is _Event.SAME_TOTALS:
            if rng.random() < 0.5:
                contexts = self._same_total(contexts, 0, max(contexts))
            else:
                q_lens = self._same_total(q_lens, 1, max(q_lens))
        rows = list(zip(contexts, q_lens, strict=True))
        if rng.random() < (0.1 if event is _Event.SAME_LENGTHS else 0.4):
            rng.shuffle(rows)
        return [self._new(*row) for row in rows]

    def _same_total(self, numbers: list[int], low: int, high: int) -> list[int]:
        """Moves some between pairs. Often the first stays as it is, as if all were like it."""
        rng, numbers = self._rng, list(numbers)
        places = range(len(numbers) > 2 and rng.random() < 0.6, len(numbers))
        for _ in range(spread(rng, 1, len(places)) if len(places) > 1 else 0):
            one, other = rng.sample(places, 2)
            most = min(numbers[one] - low, high - numbers[other])
            moved = spread(rng, 1, most) if most > 0 else 0
            numbers[one], numbers[other] = numbers[one] - moved, numbers[other] + moved
        return numbers

    def _with_prompts(self, running: list[_Request], longest: _Request | None) -> list[_Request]:
        """The prompts are answered at once, so the running batch goes on unchanged."""
        rng, size = self._rng, self._size
        length = min(size.prompt, self._limits["queries"])
        if size.queries < length:
            length = near_edge(rng, -(-length * 2 // 3), length, self._units)
        first = self._new(0, length)
        if rng.random() < 0.6 or "context" in self._large:
            # A late chunk of a long prompt.
            first = longest if longest in running and longest else self._new(size.context, length)
            first.q_len, first.limit = length, max(first.limit, length)
        prompts, left = [] if first in running else [first], size.tokens - length
        while left > 0 and len(prompts) < self._limits["rows"] - len(running):
            q_len = length if self._is_uniform else min(left, rng.randint(-(-length // 2), length))
            context = rng.choice((0, 0, rng.randint(0, min(length, size.usual_context))))
            prompts.append(self._new(context, q_len))
            left -= q_len
        batch = running + prompts if rng.random() < 0.7 else prompts + running
        if self._is_uniform:
            return [request for request in batch if request.q_len]
        return batch[: self._limits["rows"]]

    def _batch(self, requests: list[_Request], mix: _Mix) -> list[Scheduled]:
        rng, q_lens = self._rng, self._q_lens(mix, len(requests))
        for request in self._running:
            request.settled = 0 if request.parent is request else request.context or 0
        if self._lasting in requests and self.batches and not self._is_uniform:
            # Its prompt is done, so from now on it only decodes.
            at = requests.index(self._lasting)
            q_lens[at] = q_lens[at] if self._has_drafts and q_lens[at] <= self.draft else 1
        rows = [self._row(r, r.q_len or q_len) for r, q_len in zip(requests, q_lens, strict=True)]
        for request, row in zip(requests, rows, strict=True):
            is_draft = mix not in (_Mix.PREFILL, _Mix.MIXED) and 1 < row.q_len <= self.draft
            request.context = row.kv_len - (rng.randrange(row.q_len) if is_draft else 0)
            request.q_len = request.kv_len = request.parent = None
        return rows

    def _q_lens(self, mix: _Mix, rows: int) -> list[int]:
        rng, most = self._rng, self._size.usual_queries
        if mix is _Mix.DECODE:
            return [1] * rows
        if self._is_uniform and mix in (_Mix.PREFILL, _Mix.MIXED):
            return [self._prompt()] * rows
        if self._is_uniform or mix is _Mix.VERIFY:
            return [self.draft] * rows
        match mix:
            case _Mix.PREFILL:
                return [self._prompt() for _ in range(rows)]
            case _Mix.MIXED:
                kinds = (lambda: 1, self._prompt, self._prompt, lambda: rng.randint(1, self.draft))
                q_lens = [rng.choice(kinds)() for _ in range(rows)]
                return sorted(q_lens) if rng.random() < 0.3 else q_lens
            case _Mix.RAGGED_AS_UNIFORM:
                mean = min(rng.choice((self.draft, self._prompt())), max(1, most - 1))
                return self._same_total([mean] * rows, 1, most)
            case _Mix.NEARLY_DECODE:
                q_lens, total = [1] * rows, rng.choice((*self._counts, *[rows + 1, rows + 2] * 3))
                q_lens[rng.randrange(rows)] = min(most, max(2, total - rows + 1))
                return q_lens
            case _Mix.SAME_TOKENS if self.batches and len(self.batches[-1]) == rows:
                return [min(most, row.q_len) for row in rng.sample(self.batches[-1], rows)]
        return [rng.randint(1, self.draft) for _ in range(rows)]

    def _prompt(self) -> int:
        most = self._size.usual_queries
        return near_edge(self._rng, max(1, most // 8), most, self._units)

    def _row(self, request: _Request, q_len: int) -> Scheduled:
        context, parent, prefix = request.context, request.parent, 0
        room = max(0, request.limit - q_len)
        if context is None:
            context = request.kv_len - q_len if request.kv_len else self._context(q_len)
            if parent and parent is not request:
                whole = min(parent.settled, room)
                prefix = self._rng.choice((whole, whole, self._rng.randint(0, whole)))
                if not request.kv_len:
                    context = self._rng.choice((prefix, max(prefix, context)))
        is_due = self._system_prompt and parent in (None, request) and not request.settled
        if is_due and not (self.batches and self._rng.random() < self._outsiders):
            context = max(context, self._system_prompt)
            parent, prefix = self._first_with_prompt, self._system_prompt
            self._first_with_prompt = parent or request
        request.settled = context = max(0, min(context, room))
        return Scheduled(request.id, q_len, context + q_len, parent.id if parent else None, prefix)

    def _context(self, q_len: int) -> int:
        """How many tokens of a new request are already cached."""
        rng, top = self._rng, self._size.usual_context
        if self._shortest < top // 2 and rng.random() < (0.25 if q_len > 1 else 0.04):
            return 0
        kv_len = near_edge(rng, self._shortest, top, self._units)
        return kv_len - q_len if rng.random() < 0.75 else kv_len - 1
