"""How large a scenario is along each axis.

No device affords all axes large at once. So a scenario has a class, which names the few axes that
are large. Those are chosen first, and the others grow as far as its time and memory allow.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice
from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pagefuzz.scenario import Supports
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.strategies._costs import Budget, Width, Work
from pagefuzz.strategies._numbers import near_edge, spread

MOST_ROWS = 2200
# In a thousand steps.
_MOST_TABLE_ENTRIES = 2**22
_USUAL_GROWTH = 500


class Size(Struct, frozen=True):
    # Of the running batch, at its fullest.
    rows: int = 1
    # Of its longest row, and the most for any other.
    context: int = 1
    usual_context: int = 1
    # The most for a row of an ordinary step.
    usual_queries: int = 1
    # One step is a large prefill: the queries of its longest row, and those of all its rows.
    queries: int = 1
    tokens: int = 1
    steps: int = 1
    # Of the pool, that no row uses.
    spare_slots: int = 1
    layers: int = 1
    # Of a layer, on average.
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 8
    topk: int = 0
    # The large prefill's rows are this long at least, or their number would be most of its cost.
    shortest_prompt: int = 96
    # The smallest page and the largest block, in tokens.
    page_size: int = 16
    block: int = 16

    @property
    def prompt(self) -> int:
        """The length of the large prefill's other rows."""
        return max(self.queries, min(self.tokens, self.shortest_prompt))

    @property
    def growth(self) -> int:
        """How many tokens a request may gain while it runs."""
        return min(self.steps * self.usual_queries, 2 * self.steps + 4 * self.usual_queries)


class _Axis(NamedTuple):
    # Where the values of each tier start, and where those of the last end.
    small: int
    medium: int
    serving: int
    top: int


_AXES = {
    "rows": _Axis(1, 10, 33, MOST_ROWS),
    "context": _Axis(16, 1100, 4100, 2**17 + 2),
    "usual_context": _Axis(12, 600, 1400, 9000),
    "usual_queries": _Axis(2, 100, 100, 300),
    "queries": _Axis(16, 300, 2049, 2**14 + 2),
    "tokens": _Axis(1, 600, 2**14 + 1, 2**16 + 2**10),
    "steps": _Axis(1, 9, 130, 2200),
    "spare_slots": _Axis(1, 2**12, 2**16, 2**21),
    "layers": _Axis(1, 5, 65, 128),
    "heads": _Axis(1, 32, 32, 128),
    "kv_heads": _Axis(1, 8, 8, 16),
    "head_dim": _Axis(8, 128, 128, 256),
}
_OF_BATCHES = tuple(_AXES)[:8]
# Granted whatever the class, since a smaller batch shows little.
_LEAST = {"rows": 2, "context": 40, "usual_context": 20, "usual_queries": 4, "steps": 2}
_LEAST_OF_REPLAYS = {"rows": 3, "steps": 4}


@dataclass(frozen=True)
class Tier:
    name: str
    # Each names the axes that are large.
    classes: tuple[tuple[str, ...], ...]
    # The range of what a scenario may cost on a CPU. The floors of its class may take the most.
    seconds: tuple[float, float]
    # More classes, which have two turns for each turn of the others.
    common: tuple[tuple[str, ...], ...] = ()
    # How often a lone large axis may overspend, so that it reaches its top early in a search.
    boost_chance: float = 0.6
    # The other axes take the largest of so many draws.
    draws: int = 1
    # Each turn of a class is drawn so often, and the search runs the least familiar.
    candidates: int = 1
    # What wide layers may take of the time, and how much they may add to the large axes' cost.
    width_limits: tuple[float, float] = (1, 1.5)
    # By class: floors in place of the axes' own.
    floors: Mapping[tuple[str, ...], Mapping[str, int]] = field(default_factory=dict, hash=False)

    def turns(self, rng: Random) -> Iterator[tuple[str, ...]]:
        """Each class has its turn before any other of its list has a second."""
        common, others = _in_rounds(rng, self.common), _in_rounds(rng, self.classes)
        while True:
            yield from islice(common, 2 * bool(self.common))
            yield next(others)


def _in_rounds(rng: Random, classes: Sequence[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    while True:
        yield from rng.sample(classes, len(classes))


_PAIRED = ("rows", "context", "queries", "tokens", "steps", "layers")
_SINGLES = tuple((axis,) for axis in _PAIRED)
_NARROW = (0.5, 1.15)
_CROWD = ("rows", "usual_context")
SMALL = Tier("small", ((),), (0.008, 0.06))
MEDIUM = Tier(
    "medium",
    (
        *_SINGLES,
        *[("context",), ("context", "usual_queries"), ("spare_slots",), ("rows",), ("heads",)] * 2,
        *[("context", "head_dim"), ("queries", "head_dim"), ("rows", "heads"), ("rows", "steps")],
        *[_CROWD, ("rows", "context", "heads"), ("queries", "head_dim"), _CROWD],
    ),
    (0.06, 0.4),
)
# What a server does most: it decodes a crowd, runs on, is deep, and takes long prompts.
_COMMON = (
    (*_CROWD, "context", "heads"),
    ("rows", "context", "heads"),
    ("context", "heads"),
    ("rows", "steps"),
    ("layers",),
    ("rows", "layers"),
    ("tokens", "heads"),
    ("queries", "heads"),
    ("context", "queries"),
    # Workspaces are sized in bytes of K and V, or for each row and head of every layer.
    (*_CROWD, "kv_heads", "head_dim"),
    ("rows", "layers", "kv_heads"),
    # Grids and splits count KV heads, and lists of slots count all the batch's keys.
    ("rows", "context", "kv_heads"),
    ("context", "usual_queries", "kv_heads"),
    _CROWD,
)
_RARER = (
    *[(axis,) for axis in ("rows", "context", "queries", "tokens")],
    *(pair for pair in combinations(_PAIRED, 2) if pair not in _COMMON),
    *[("rows", "heads"), ("rows", "usual_queries")],
    *[("tokens", "kv_heads"), (*_CROWD, "heads"), (*_CROWD, "steps")],
    *[("context", "kv_heads", "head_dim"), ("tokens", "kv_heads", "head_dim")],
)
_SERVING_FLOORS: dict[tuple[str, ...], dict[str, int]] = {
    # An axis that is large on its own can go furthest.
    **{(name,): {name: _AXES[name].top // 2} for name in _PAIRED},
    # Depth is cheap, so it meets state from earlier steps and contexts that are split.
    ("layers",): {"layers": 112, "steps": 4, "rows": 3, "context": 1600},
    ("rows", "steps"): {"rows": 40, "steps": 300},
    ("rows", "heads"): {"heads": _AXES["heads"].top},
    _CROWD: {"rows": 256, "usual_context": 3000},
    ("context", "usual_queries", "kv_heads"): {"usual_queries": 24},
    ("rows", "layers", "kv_heads"): {"rows": 12, "usual_context": 300},
}
SERVING = Tier(
    "serving",
    _RARER,
    (1.0, 4.5),
    _COMMON,
    boost_chance=0,
    # They are too few to spend on short rows.
    draws=3,
    candidates=4,
    width_limits=_NARROW,
    floors=_SERVING_FLOORS,
)
# Counters, free lists and rings wrap only after thousands of steps, requests or replays.
_LONG_FLOORS: dict[tuple[str, ...], dict[str, int]] = {
    # Requests must come and go beside one that stays, and two layers can differ in kind.
    # A head of a decoding request keeps its kind of aim, so one head sees little.
    ("steps", "layers"): {"steps": 4200, "layers": 2, "rows": 4, "heads": 4},
    ("steps", "rows"): {"steps": 1100, "rows": 36, "heads": 4},
    ("layers", "steps"): {"steps": 1400, "layers": 3, "rows": 6},
}
LONG = Tier(
    "long",
    (("layers", "steps"),),
    (6.0, 34.0),
    common=(("steps", "layers"), ("steps", "rows")),
    boost_chance=0,
    candidates=2,
    width_limits=_NARROW,
    floors=_LONG_FLOORS,
)
# For a test that draws a hundred scenarios or so. They shrink towards the first.
QUICK_TIERS = (SMALL, SMALL, SMALL, MEDIUM)


class Sizing:
    """The sizes that one scenario would like, and what it may cost."""

    def __init__(
        self,
        rng: Random,
        supports: Supports,
        budget: Budget,
        tier: Tier,
        large: tuple[str, ...],
        replays: bool,
    ) -> None:
        self.large, self._budget = large, budget
        low, high = (seconds * budget.pace for seconds in tier.seconds)
        self._seconds, self._most_seconds = low * (high / low) ** rng.random(), high
        is_boosted = len(large) == 1 and rng.random() < tier.boost_chance
        if is_boosted:
            self._seconds = 1.6 * high
        wishes, floors = _wishes_and_floors(rng, tier, large)
        if replays and not large:
            # Stale state shows only once a graph's batch has changed, or has left and come back.
            floors = dict(_LEAST_OF_REPLAYS)
            wishes |= {name: max(n, wishes[name]) for name, n in floors.items()}
        self.limits = _declared_limits(supports)
        self.wishes = {name: min(n, self.limits.get(name, n)) for name, n in wishes.items()}
        self._floors = {name: min(n, self.wishes[name]) for name, n in floors.items()}
        self._order = rng.sample(_OF_BATCHES, len(_OF_BATCHES))
        # With the narrowest layer. The layers and pools are then drawn to suit it.
        self._least = Size(shortest_prompt=min(Size().shortest_prompt, self.limits["queries"]))
        outline = self._with_large_axes(self._least, self.wishes)
        others = {name: self.wishes[name] for name in _OF_BATCHES if name not in large}
        self.outline = self._grown(outline, others, self._seconds / 4)
        # Wide heads would take the time that the large axes need.
        share, growth = _NARROW if is_boosted else tier.width_limits
        self._seconds_with_layers = max(share * self._seconds, growth * self._cost(self.outline))

    def affords(self, layers: int, heads: int = 1, kv_heads: int = 1, head_dim: int = 8) -> bool:
        """Whether so many layers of this shape leave room for the large axes."""
        outline = self.outline
        size = replace(
            outline,
            layers=max(layers, outline.layers),
            heads=max(heads, outline.heads),
            kv_heads=max(kv_heads, outline.kv_heads),
            head_dim=max(head_dim, outline.head_dim),
        )
        return self._cost(size) <= self._seconds_with_layers

    def fitted(
        self, width: Width, page_size: int, block: int, context: int, first: int = 0
    ) -> Size:
        """For these layers and pools.

        The longest row is to have `context` tokens at least, and has `first` before any axis grows.
        """
        head_dim = ceil_div(width.q_channels, width.heads)
        size = replace(
            self._least,
            layers=width.layers,
            heads=ceil_div(width.heads, width.layers),
            kv_heads=ceil_div(width.k_channels, width.layers * head_dim),
            head_dim=head_dim,
            topk=width.selected // width.layers,
            page_size=page_size,
            block=block,
        )
        wishes = {name: self.wishes[name] for name in _OF_BATCHES}
        wishes["context"] = min(max(wishes["context"], context), self.limits["context"])
        size = self._grown(
            size, {"context": min(first, self.limits["context"])}, self._most_seconds
        )
        size = self._with_large_axes(size, wishes)
        others = {name: wishes[name] for name in self._order if name not in self.large}
        return self._filled(size, others, max(self._seconds, 1.3 * self._cost(size)))

    def _with_large_axes(self, size: Size, wishes: Mapping[str, int]) -> Size:
        floors = {name: n for name, n in (_LEAST | self._floors).items() if name in wishes}
        floors = {name: min(n, wishes[name]) for name, n in floors.items()}
        size = self._grown(size, floors, self._most_seconds)
        large = {name: wishes[name] for name in self.large if name in wishes}
        return self._filled(size, large, max(0.7 * self._seconds, 1.2 * self._cost(size)))

    def _filled(self, size: Size, goals: Mapping[str, int], seconds: float) -> Size:
        size = self._grown(size, goals, 0.85 * seconds)
        # One costly axis may have held back the rest.
        for name, goal in goals.items():
            size = self._grown(size, {name: goal}, seconds)
        return size

    def _grown(self, size: Size, goals: Mapping[str, int], seconds: float) -> Size:
        """All axes go the same part of the way to their goals, counted in doublings."""
        ways = [(name, getattr(size, name), goal) for name, goal in goals.items()]
        ways = [(name, start, goal) for name, start, goal in ways if goal > start]
        reached, stride = 0.0, 1.0
        while ways and reached < 1 and stride > 1 / 64:
            part = reached + stride
            trial = replace(size, **{name: round(a * (b / a) ** part) for name, a, b in ways})
            if self._cost(trial) < seconds:
                size, reached = trial, part
            stride /= 2
        return size

    def _cost(self, size: Size) -> float:
        """In seconds, and infinite if it needs too much memory."""
        budget, q_channels = self._budget, size.heads * size.head_dim
        k_channels = size.kv_heads * size.head_dim
        work, layers = _work_of(size), size.layers
        row_logits = max(size.queries, size.usual_queries) * max(size.context, size.queries)
        if (
            work.slots * layers * k_channels > budget.most_cached
            or work.tokens * layers * (q_channels + size.topk / 4) > budget.most_queried
            or row_logits * size.heads > budget.most_logits
            or work.table_entries > _MOST_TABLE_ENTRIES * max(1, size.steps / 1000)
        ):
            return float("inf")
        of_layer = size.heads, q_channels, k_channels, size.topk
        return budget.seconds(work, Width(layers, *(layers * each for each in of_layer)))


def _wishes_and_floors(
    rng: Random, tier: Tier, large: tuple[str, ...]
) -> tuple[dict[str, int], dict[str, int]]:
    """By axis: how large it would like to be, and how large it is before any other grows."""
    wishes, floors = {}, dict(tier.floors.get(large, {}))
    for name, axis in _AXES.items():
        if name in large:
            floor = floors[name] = floors.get(name) or getattr(axis, tier.name, axis.serving)
            top = max(floor, axis.top)
            wishes[name] = top if rng.random() < 0.4 else near_edge(rng, floor, top)
        elif name in _OF_BATCHES and large and rng.random() < 0.2:
            wishes[name] = near_edge(rng, axis.medium, axis.top)
        elif name in _OF_BATCHES:
            is_off = name in ("queries", "tokens", "spare_slots") and rng.random() < 0.7
            draws = [spread(rng, axis.small, axis.medium) for _ in range(tier.draws)]
            wishes[name] = 1 if is_off else max(draws)
    wishes |= {name: max(floor, wishes.get(name, 1)) for name, floor in floors.items()}
    if {"queries", "tokens"} & set(large) and rng.random() < 0.7:
        # The large prefill then has a step on each side.
        floors["steps"] = max(3, floors.get("steps", 0))
        wishes["steps"] = max(3, wishes["steps"])
    if {"context", "queries"} <= set(large):
        # A long prompt is served in chunks that are short beside it.
        floors["queries"] = rng.choice((_AXES["queries"].medium, floors["queries"]))
        floors["context"] *= 2
    if "kv_heads" in large and "heads" not in large:
        floors["heads"] = wishes["heads"] = wishes["kv_heads"]
    if {"heads", "head_dim"} <= set(large):
        wishes["heads"] = rng.choice((32, 32, 32, 64, 128))
        wishes["head_dim"] = 128
        floors["kv_heads"] = wishes["kv_heads"] = 8
    return wishes, floors


def _declared_limits(supports: Supports) -> dict[str, int]:
    top = _AXES["context"].top
    # A pool holds a few rows of the longest.
    context = min(supports.max_kv_len or top, max(1, (supports.max_pool_tokens or 3 * top) // 3))
    rows, queries = supports.max_rows or MOST_ROWS, min(supports.max_q_len or context, context)
    return {
        **dict.fromkeys(("context", "usual_context"), context),
        **dict.fromkeys(("queries", "usual_queries"), queries),
        "rows": rows,
        "tokens": min(rows, MOST_ROWS) * queries,
    }


def _work_of(size: Size) -> Work:
    """Roughly, for the histories that the scheduler makes."""
    q_len = (1 + size.usual_queries) / 2
    # Only one request lasts a long history. The others are replaced.
    others = (size.rows - 1) * (0.75 * size.usual_context + min(size.growth, _USUAL_GROWTH) / 2)
    keys = max(size.context, size.usual_context) + size.growth / 2 + others
    # Batches are seldom full, and each step brings some new requests.
    full_steps = 1 + (size.steps - 1) * 0.7
    prefilled = max(size.tokens, size.queries)
    prompts = prefilled / size.prompt
    longest = max(size.context, size.usual_context, size.queries) + size.growth
    rows = full_steps * size.rows + prompts
    return Work(
        steps=size.steps,
        rows=rows,
        tokens=full_steps * size.rows * q_len + prefilled,
        keys=full_steps * keys + prefilled,
        new_keys=keys * (0.8 + 0.2 * size.steps**0.7) + prefilled,
        logits=full_steps * keys * q_len + size.queries * size.context + prefilled * size.prompt,
        table_entries=rows * longest / size.page_size,
        slots=keys + prefilled + (size.rows + prompts) * size.block + size.spare_slots,
    )
