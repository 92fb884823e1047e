"""The neighbours of one case: the same model and page size, in slightly other batches."""

from collections.abc import Callable, Iterator
from random import Random

from msgspec.structs import replace

from pagefuzz._errors import BadField
from pagefuzz.scenario import Bucket, Data, Row, Scenario, Step, Supports
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import live_rows, mask_kinds, padding_kinds, padding_row
from pagefuzz.scenario._logits import within_logits
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._choices import Choices
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._masks import likely_mask_seed, with_masks
from pagefuzz.strategies._scenarios import draw_surroundings
from pagefuzz.strategies._space import lengths_of

Move = Callable[[Random, Scenario, Supports], Scenario]

_TILES = (16, 32, 64, 128, 256, 512)
_STYLES = (
    *[Data()] * 3,
    Data(values="spiky"),
    Data(queries="comb", values="spiky"),
    Data(queries="plain"),
    Data(gain=16.0),
    Data(logit_shift=120.0),
    Data(logit_shift=-1500.0),
)
# `repair` grows a bucket until its steps fit.
_ANY_BUCKET = Bucket(rows=1, tokens=1, max_q_len=1)
_MOST_MOVES = 5
_MOST_GROWTH, _ALWAYS_AFFORDABLE = 4, 2**16


def around(key: str, scenario: Scenario, supports: Supports) -> Iterator[Scenario]:
    """Valid scenarios within `supports`, each a few moves from `scenario` and with other data.

    Layers, dtype and page size never change, so no neighbour needs another compile. `supports`
    must take the scenario once it is `conformed`.
    """
    start = conformed(scenario, supports)
    has_masks = any(row.mask for row in edits.all_rows(start))
    all_moves = (*_MOVES, *[_other_masks] * 2 * has_masks)
    affordable = _MOST_GROWTH * _cost(start) + _ALWAYS_AFFORDABLE

    rng = Random(key)
    while True:
        current = start
        for move in rng.choices(all_moves, k=rng.randint(0, _MOST_MOVES)):
            moved = within_logits(
                repair(move(rng, current, supports), supports), supports.max_logit
            )
            if _cost(moved) <= affordable and _is_valid(moved) and not refusal(supports, moved):
                current = moved
        yield replace(current, data=replace(current.data, seed=rng.getrandbits(32)))


def conformed(scenario: Scenario, supports: Supports) -> Scenario:
    """Leaves out the junk, strides, graphs and padding rows that the backend does not take."""
    for key in ("layout", "storage"):
        scenario = edits.with_cache_form(scenario, key, getattr(supports, f"{key}s"))
    negative = scenario.filler == "negative" and "negative_entries" not in supports.tolerates
    scenario = replace(
        scenario,
        filler="free" if negative else scenario.filler,
        nan_free_pages=scenario.nan_free_pages and "nan_free_pages" in supports.tolerates,
        nan_tails=scenario.nan_tails and "nan_tails" in supports.tolerates,
        fused_qkv=scenario.fused_qkv and supports.strided_q,
    )
    if not supports.graphs:
        scenario = _in_bucket(scenario, None)
    taken = edits.keep_rows(scenario, lambda row: padding_kinds(row) <= set(supports.padding))
    return scenario if taken == scenario else repair(taken, supports)


def _cost(scenario: Scenario) -> int:
    return sum(row.kv_len * (1 + row.q_len // 16) for row in edits.all_rows(scenario))


def _is_valid(scenario: Scenario) -> bool:
    try:
        validate(scenario)
    except BadField:
        return False
    return True


def _in_bucket(scenario: Scenario, bucket: Bucket | None) -> Scenario:
    return edits.map_steps(scenario, lambda step: replace(step, bucket=bucket))


def _edit_rows(rng: Random, scenario: Scenario, edit: Callable[[list[Row]], list[Row]]) -> Scenario:
    index = rng.randrange(len(scenario.steps))
    step = scenario.steps[index]
    return edits.with_step(scenario, index, replace(step, rows=tuple(edit(list(step.rows)))))


def _inserted(rng: Random, rows: list[Row], new: list[Row]) -> list[Row]:
    at = rng.choice((len(rows), rng.randint(0, len(rows))))
    return rows[:at] + new + rows[at:]


def _near(rng: Random, length: int, scenario: Scenario) -> int:
    if rng.random() < 0.4:
        return max(1, length + rng.choice((-2, -1, 1, 2, 3)))
    own = [pool.page_size for pool in scenario.pools]
    own += [each for layer in scenario.layers for each in lengths_of(layer)]
    unit = rng.choice(rng.choice((own, _TILES)))
    return max(1, (length // unit + rng.randint(0, 1)) * unit + rng.choice((-1, 0, 1)))


def _other_data(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    return replace(scenario, data=rng.choice(_STYLES))


def _other_contexts(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    """A request moves by the same amount in every step, so its history keeps its shape."""
    rows = {row.request: row for row in edits.all_rows(scenario) if not row.is_padding}
    moved = rng.sample(list(rows.values()), rng.choice((1, 1, len(rows))))
    shifts = {row.request: _near(rng, row.kv_len, scenario) - row.kv_len for row in moved}

    def shifted(row: Row) -> Row:
        shift = shifts.get(row.request)
        return replace(row, kv_len=max(row.q_len, row.kv_len + shift)) if shift else row

    return edits.map_rows(scenario, shifted)


def _other_queries(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    def edit(rows: list[Row]) -> list[Row]:
        chosen = rng.choice([row for row in rows if not row.is_padding])
        q_len = rng.choice((1, chosen.q_len + 1, _near(rng, chosen.q_len, scenario)))
        every = supports.uniform_q_len or rng.random() < 0.3
        return [
            replace(row, q_len=q_len, kv_len=row.kv_len and max(row.kv_len, q_len))
            if row.q_len and (every or row is chosen)
            else row
            for row in rows
        ]

    return _edit_rows(rng, scenario, edit)


def _other_masks(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    """Of the kinds that the case has."""
    kinds = mask_kinds(scenario.steps)
    seeds = [likely_mask_seed(rng) for _ in scenario.steps]
    return with_masks(scenario, rng.choice(kinds), seeds, BUDGETS["cpu"]) if kinds else scenario


def _reordered(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    return _edit_rows(rng, scenario, lambda rows: rng.sample(rows, len(rows)))


def _fewer_rows(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    def edit(rows: list[Row]) -> list[Row]:
        dropped = rng.choice((1, len(rows) // 2, len(rows) - 1))
        return list(edits.without(tuple(rows), set(rng.sample(range(len(rows)), dropped))))

    return _edit_rows(rng, scenario, edit)


def _more_rows(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    """New requests like those that are there. Some share a prefix with one of them."""
    unused = 1 + max(row.request or 0 for row in edits.all_rows(scenario))

    def edit(rows: list[Row]) -> list[Row]:
        live, new = [row for row in rows if not row.is_padding], []
        for offset in range(rng.choice((1, 1, 2, len(live)))):
            like = rng.choice(live)
            kv_len = max(like.q_len, _near(rng, rng.randint(1, like.kv_len), scenario))
            pages = like.pages if rng.random() < 0.3 else ((),) * len(like.pages)
            new.append(replace(like, request=unused + offset, kv_len=kv_len, pages=pages))
        return _inserted(rng, rows, new)

    return _edit_rows(rng, scenario, edit)


def _other_padding(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    def edit(rows: list[Row]) -> list[Row]:
        live = [row for row in rows if not row.is_padding]
        q_len = live[0].q_len if supports.uniform_q_len else 1
        kinds = [
            padding_row(q, kv, scenario.pools) for q, kv in ((q_len, q_len), (q_len, 0), (0, 0))
        ]
        taken = [row for row in kinds if padding_kinds(row) <= set(supports.padding)]
        to_power_of_two = (1 << len(live).bit_length()) - len(live)
        count = rng.choice((0, 1, 2, to_power_of_two)) if taken else 0
        return _inserted(rng, live, rng.sample(taken, min(1, count)) * count)

    return _edit_rows(rng, scenario, edit)


def _other_pages(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    for index, pool in enumerate(scenario.pools):
        used = edits.named_blocks(scenario, index)
        blocks = max(pool.pages // pool.pages_per_block, len(used) + rng.choice((0, 2, 8)))
        order = range(blocks)
        places = rng.choice((order, order[::-1], rng.sample(order, len(used))))
        moves = dict(zip(used, places, strict=False))
        scenario = edits.move_blocks(scenario, index, moves, blocks)
    return scenario


def _graph_or_eager(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    if any(step.bucket for step in scenario.steps):
        return _in_bucket(scenario, None)
    graphs = _in_bucket(scenario, _ANY_BUCKET)
    return _other_padding(rng, graphs, supports) if rng.random() < 0.5 else graphs


def _next_steps(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    """Decode goes on in the last step's graph, and now and then a request finishes."""
    steps = list(scenario.steps)
    for _ in range(rng.randint(1, 3)):
        rows = live_rows(steps[-1])
        q_len = rows[0].q_len if supports.uniform_q_len else 1
        if len(rows) > 1 and rng.random() < 0.3:
            rows.pop(rng.randrange(len(rows)))
        grown = (replace(row, q_len=q_len, kv_len=row.kv_len + q_len) for row in rows)
        steps.append(Step(rows=tuple(grown), bucket=steps[-1].bucket))
    return replace(scenario, steps=tuple(steps))


def _other_surroundings(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    return draw_surroundings(Choices(rng), supports, scenario, has_junk=True)


def _other_knobs(rng: Random, scenario: Scenario, supports: Supports) -> Scenario:
    drawn = {name: rng.choice(values) for name, values in supports.knobs.items()}
    return replace(scenario, knobs=scenario.knobs | drawn)


_MOVES: tuple[Move, ...] = (
    _other_contexts,
    _other_data,
    _other_contexts,
    _other_queries,
    _reordered,
    _fewer_rows,
    _more_rows,
    _other_padding,
    _other_pages,
    _graph_or_eager,
    _next_steps,
    _other_surroundings,
    _other_knobs,
)
