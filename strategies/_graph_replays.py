"""Runs of steps: replays of bucketed graphs, and eager steps with padding rows anywhere."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hypothesis.errors import InvalidArgument
from hypothesis.strategies import SearchStrategy

from pagefuzz.scenario import Bucket, Layer, Pool, Row, Step, Supports
from pagefuzz.scenario._geometry import ceil_div, padding_kinds, padding_row, query_tokens
from pagefuzz.strategies._batch_mixes import NOMINAL_LAYER, Scheduler
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._masks import likely_mask_seed
from pagefuzz.strategies._page_tables import draw_pages, draw_pool, require_pages
from pagefuzz.strategies._sizes import MEDIUM, SMALL
from pagefuzz.strategies._space import Habit, Space, checked, draw_space
from pagefuzz.strategies._traffic import Scheduled

_BUCKET_SIZES = ("largest", "powers_of_two") * 2 + ("spare_row", "multiples_of_8", "exact")
_MANY_BUCKETS = ("multiples_of_8", "exact", "exact", "powers_of_two")
_HISTORIES = (SMALL, SMALL, replace(MEDIUM, classes=(("steps",), ("rows",), ("context",))))
# Every replay costs as much as its bucket, so in a longer history a large prefill is eager.
_FEW_STEPS = 4


class Replays(NamedTuple):
    pool: Pool
    # Steps with equal buckets replay one graph.
    steps: tuple[Step, ...]


def graph_replays(
    supports: Supports | None = None, *, max_steps: int | None = None, device: str = "cpu"
) -> SearchStrategy[Replays]:
    """A pool, and up to `max_steps` steps in which requests come, grow and go.

    Every step has a bucket, and is padded to it in a way that `supports` takes.
    """
    if supports is None:
        supports = Supports(graphs=True)
    supports, budget = checked(supports, device, max_steps=max_steps)
    if not supports.graphs:
        raise InvalidArgument("graph_replays needs supports with graphs=True")
    require_pages(supports)

    def draw(choose: Choices) -> Replays:
        space = draw_space(choose, supports, budget, _HISTORIES)
        space = space._replace(swarm=space.swarm | {Habit.GRAPHS})
        pools = [draw_pool(choose, space)]
        run = draw_steps(choose, space, [NOMINAL_LAYER], pools, max_steps, only_replays=True)
        return Replays(run.pools[0], run.steps)

    return drawn(draw)


class _Padding(NamedTuple):
    has_queries: bool
    has_page: bool

    def row(self, q_len: int, pools: Sequence[Pool]) -> Row:
        q_len *= self.has_queries
        return padding_row(q_len, max(1, q_len) * self.has_page, pools)


_PADDINGS = tuple(
    _Padding(*each)
    for each in ((True, False), (False, False), (True, True), (True, True), (False, True))
)


class _Planned(NamedTuple):
    """All of a step's choices are made together, so that the step can be dropped whole."""

    batch: list[Scheduled]
    is_replay: bool
    # For an eager step: each padding row's place, kind and number of queries.
    padding: list[tuple[int, _Padding, int]]
    mask_seed: int


class Run(NamedTuple):
    pools: tuple[Pool, ...]
    steps: tuple[Step, ...]
    mask_seeds: list[int]


def draw_steps(
    choose: Choices,
    space: Space,
    layers: Sequence[Layer],
    pools: Sequence[Pool],
    most: int | None = None,
    only_replays: bool = False,
) -> Run:
    supports, swarm = space.supports, space.swarm
    scheduler = Scheduler(choose, space, layers, pools, most)
    size, runner = scheduler.size, _Runner(choose, space, scheduler.traffic.draft)
    replay_share = choose.rng.choice((0.8, 0.8, 1)) * (Habit.GRAPHS in swarm)

    def draw(choose: Choices, earlier: list[_Planned]) -> _Planned:
        batch = scheduler.draw_batch(choose, len(earlier))
        rng, is_prefill = choose.rng, len(earlier) == scheduler.traffic.prefill
        share = replay_share * (0.3 * (size.steps <= _FEW_STEPS) if is_prefill else 1)
        is_replay = choose.flag(rng.random() < share, supports.graphs)
        padding = runner.draw_padding(choose, batch, Habit.PADDING_ROWS in swarm and not is_replay)
        seed = likely_mask_seed(rng) if "mask" in swarm else 0
        seed = choose.integer(0, 2**32 - 1, seed) if supports.masks else 0
        return _Planned(batch, is_replay or only_replays, padding, seed)

    most = most or max(_FEW_STEPS, min(space.sizing.wishes["steps"], 64), size.steps)
    plan = choose.several(draw, 1, most, size.steps)
    pools, batches = draw_pages(choose, space, layers, pools, [each.batch for each in plan], size)
    replayed = [rows for rows, each in zip(batches, plan, strict=True) if each.is_replay]
    replays, steps = iter(runner.replays(replayed, pools)), []
    for rows, each in zip(batches, plan, strict=True):
        for place, kind, q_len in () if each.is_replay else each.padding:
            rows.insert(place, kind.row(q_len, pools))
        steps.append(next(replays) if each.is_replay else Step(rows=tuple(rows)))
    return Run(tuple(pools), tuple(steps), [each.mask_seed for each in plan])


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class _Runner:
    """Holds the choices that an engine makes once, such as how it pads and which buckets it has."""

    def __init__(self, choose: Choices, space: Space, draft: int) -> None:
        supports, rng = space.supports, choose.rng
        self._supports, self._draft = supports, draft
        self._paddings = [
            kind
            for kind in _PADDINGS
            if padding_kinds(kind.row(1, ())) <= set(supports.padding)
            and (kind.has_queries or not supports.uniform_q_len)
        ]
        if supports.graphs:
            self._graph_padding = choose.any_of(self._paddings) if self._paddings else None
            likely = _MANY_BUCKETS if Habit.SWINGING_LOAD in space.swarm else _BUCKET_SIZES
            self._bucket_sizes = choose.pick(_BUCKET_SIZES, rng.choice(likely))
            self._pads_tokens = choose.flag(rng.random() < 0.75, supports.padding_tokens)
            may_mix = self._pads_tokens and not supports.uniform_q_len
            self._one_graph_for_all = choose.flag(rng.random() < 0.5, may_mix)

    def draw_padding(
        self, choose: Choices, batch: Sequence[Scheduled], pads: bool
    ) -> list[tuple[int, _Padding, int]]:
        likely, kinds = choose.rng.choice((0, 1, 1, 2, 3)) * pads, self._paddings
        surplus = sum(row.q_len - 1 for row in batch)
        empty = [kind for kind in kinds if not kind.has_queries]
        if pads and empty and 0 < surplus <= 3 and choose.rng.random() < 0.7:
            # The batch then has as many tokens as rows, as a decode has.
            likely, kinds = surplus, empty

        def draw(
            choose: Choices, earlier: list[tuple[int, _Padding, int]]
        ) -> tuple[int, _Padding, int]:
            rng, rows, uniform = choose.rng, len(batch) + len(earlier), self._supports.uniform_q_len
            longest = max(row.q_len for row in batch)
            q_len = rng.choice(batch).q_len if rng.random() < 0.4 else 1
            return (
                choose.integer(0, rows, rng.randint(0, rows)),
                choose.pick(self._paddings, rng.choice(kinds)),
                choose.integer(longest if uniform else 1, longest, q_len),
            )

        most = self._within_max_rows(len(batch) + 3) - len(batch) if self._paddings else 0
        return choose.several(draw, 0, most, likely)

    def replays(self, batches: list[list[Row]], pools: Sequence[Pool]) -> list[Step]:
        kinds = [self._max_q_len(live) for live in batches]
        if batches and self._one_graph_for_all:
            kinds = [max(kinds) for _ in kinds]
        steps, most_rows, most_tokens = [], Counter[int](), Counter[int]()
        for live, kind in zip(batches, kinds, strict=True):
            most_rows[kind] = max(most_rows[kind], len(live))
            most_tokens[kind] = max(most_tokens[kind], query_tokens(live))
        for live, max_q_len in zip(batches, kinds, strict=True):
            rows = list(live)
            if self._graph_padding:
                padding = self._graph_padding.row(
                    max_q_len if self._is_short(max_q_len) else 1, pools
                )
                rows += [padding] * (self._bucket_rows(len(live), most_rows[max_q_len]) - len(live))
            tokens = query_tokens(rows)
            if not self._pads_tokens:
                bucket = Bucket(rows=len(rows), tokens=tokens, max_q_len=min(max_q_len, tokens))
            else:
                most = most_tokens[max_q_len] + len(rows)
                full = len(rows) * max_q_len
                room = full if self._is_short(max_q_len) else max(max_q_len, min(full, most))
                bucket = Bucket(rows=len(rows), tokens=room, max_q_len=max_q_len)
            steps.append(Step(rows=tuple(rows), bucket=bucket))
        return steps

    def _within_max_rows(self, rows: int) -> int:
        return min(rows, self._supports.max_rows or rows)

    def _is_short(self, max_q_len: int) -> bool:
        return max_q_len <= self._draft or self._supports.uniform_q_len

    def _max_q_len(self, live: list[Row]) -> int:
        """Decode, verify and prefill graphs are separate, unless one serves all kinds."""
        longest = max(row.q_len for row in live)
        if longest == 1 or self._supports.uniform_q_len:
            return longest
        if longest <= self._draft:
            return self._draft
        limits = (self._supports.max_q_len, self._supports.max_kv_len, _power_of_two(longest))
        return min(filter(None, limits))

    def _bucket_rows(self, live: int, most: int) -> int:
        sizes = {
            "largest": most,
            "spare_row": most + 1,
            "powers_of_two": _power_of_two(live),
            "multiples_of_8": min(_power_of_two(live), 8 * ceil_div(live, 8)),
            "exact": live,
        }
        return self._within_max_rows(sizes[self._bucket_sizes])
