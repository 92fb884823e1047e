"""Whole serving histories: a layer layout, and batches with their page tables and buckets."""

from collections.abc import Iterator, Sequence
from math import isqrt
from random import Random
from typing import Any, Literal, cast

from hypothesis.errors import InvalidArgument
from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz.scenario import Data, Layer, Pool, Row, Scenario, Step, Supports
from pagefuzz.scenario._edits import all_rows, map_rows, most_rows
from pagefuzz.scenario._geometry import cache_elements, context_limit
from pagefuzz.scenario._indexer import as_indexer, logit_entries
from pagefuzz.scenario._logits import within_logits
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._supports import admits, dtypes_with
from pagefuzz.scenario._types import DType
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._costs import HUGE_POOL_BYTES, Budget
from pagefuzz.strategies._graph_replays import draw_steps
from pagefuzz.strategies._layer_layouts import draw_layers, with_dense_pools
from pagefuzz.strategies._masks import with_masks
from pagefuzz.strategies._model_sets import ModelSet, draw_from, with_few_kernels
from pagefuzz.strategies._page_tables import draw_pool, require_pages
from pagefuzz.strategies._sizes import Tier
from pagefuzz.strategies._space import Habit, Space, checked, draw_space, space_of

_LONG_ROW = 1024
_AIMED, _SPIKY, _COMB = Data(), Data(values="spiky"), Data(queries="comb", values="spiky")
_DATA = (
    *[_AIMED] * 5,
    _SPIKY,
    _SPIKY,
    Data(queries="flat", values="spiky"),
    Data(queries="plain"),
    _COMB,
)
_EXTREMES: list[list[dict[str, Any]]] = [
    [{"gain": gain} for gain in (0.25, 4.0, 16.0, 100.0)],
    [{"logit_shift": sign * by} for by in (20.0, 120.0, 1500.0, 12_000.0) for sign in (1, -1)],
    [{"logit_shift": by} for by in (70_000.0, -70_000.0, -70_000.0, -200_000.0)],
    [{"value_scale": scale} for scale in (2.0**-8, 64.0, 2048.0)],
    # A sum that is not yet divided is largest where the weights are even.
    [{"value_scale": 2048.0, "queries": "flat", "values": "dense"}],
]


def scenarios(
    supports: Supports | None = None, *, device: Literal["cpu", "cuda"] = "cpu"
) -> SearchStrategy[Scenario]:
    """Valid serving histories within `supports`, of sizes that suit `device`."""
    supports, budget = checked(supports, device)
    require_pages(supports)
    return drawn(lambda choose: _draw_scenario(choose, draw_space(choose, supports, budget)))


def seeded_scenarios(
    key: str, supports: Supports, budget: Budget, models: ModelSet = (), tier: Tier | None = None
) -> Iterator[Scenario]:
    """What the search draws, with no end. The same `key` gives the same scenarios.

    With no `tier`, they are as quick as those of `scenarios`.
    """
    try:
        require_pages(supports)
    except InvalidArgument as error:
        raise UsageError(str(error)) from None
    if "shapes" in supports.compiles_on and not models:
        supports, models = with_few_kernels(Random(key), supports, budget)
    choose = Choices(rng := Random(f"{key}/{tier and tier.name}"))
    while not tier:
        yield _draw_scenario(choose, draw_space(choose, supports, budget), models)
    for large in tier.turns(rng):
        for _ in range(tier.candidates):
            yield _draw_scenario(choose, space_of(rng, supports, budget, tier, large), models)


def _draw_scenario(choose: Choices, space: Space, models: ModelSet = ()) -> Scenario:
    supports, budget = space.supports, space.budget
    layers, pools = draw_from(choose, space, models) if models else _draw_model(choose, space)
    if supports.context_parallel:
        layers, pools = _dealt_out(supports, layers, pools)
    layers = tuple(as_indexer(layer, supports) for layer in layers)
    run = draw_steps(choose, space, layers, pools)
    scenario = Scenario(
        dtype=cast(DType, choose.any_of(_dtypes_for(supports, layers, run.pools))),
        layers=layers,
        pools=run.pools,
        steps=run.steps,
        knobs={name: choose.any_of(values) for name, values in supports.knobs.items()},
    )
    scenario = replace(scenario, data=_draw_data(choose, space, scenario))
    scenario = draw_surroundings(choose, supports, scenario, Habit.JUNK in space.swarm)
    if supports.masks:
        scenario = with_masks(scenario, choose.any_of(list(supports.masks)), run.mask_seeds, budget)
    if supports.indexer:
        scenario = _with_room_for_logits(scenario, supports, budget.most_logits // 16)
    return within_logits(scenario, supports.max_logit)


def _with_room_for_logits(scenario: Scenario, supports: Supports, most: int) -> Scenario:
    """An indexer's logits are all in memory at once, as attention's never are."""
    if logit_entries(scenario) <= most:
        return scenario
    scenario = replace(scenario, spare_context=0, shared_buffers=False)
    longest = context_limit(scenario) * most // logit_entries(scenario)
    # A long prefill loses queries too, and so can keep more keys.
    longest = max(1, longest, min(max(row.q_len for row in all_rows(scenario)), isqrt(most)))
    while logit_entries(cut := _cut_to(scenario, longest)) > most and longest > 1:
        longest //= 2
    return repair(cut, supports)


def _cut_to(scenario: Scenario, longest: int) -> Scenario:
    def cut(row: Row) -> Row:
        return replace(row, q_len=min(row.q_len, longest), kv_len=min(row.kv_len, longest))

    def fitted(step: Step) -> Step:
        if not (bucket := step.bucket):
            return step
        q_len = min(bucket.max_q_len, longest)
        tokens = min(bucket.tokens, bucket.rows * q_len)
        return replace(step, bucket=replace(bucket, max_q_len=q_len, tokens=tokens))

    return map_rows(replace(scenario, steps=tuple(map(fitted, scenario.steps))), cut)


def _dtypes_for(supports: Supports, layers: Sequence[Layer], pools: Sequence[Pool]) -> list[object]:
    """A huge pool is sized for 16 bits."""
    is_huge = any(cache_elements(each, pools[each.pool]) > HUGE_POOL_BYTES // 4 for each in layers)
    taken = dtypes_with(supports, layers) or list(supports.dtypes)
    return [each for each in taken if not (is_huge and each == "float32")] or taken


def _draw_model(choose: Choices, space: Space) -> tuple[tuple[Layer, ...], list[Pool]]:
    def draw(choose: Choices, earlier: list[Pool]) -> Pool:
        return draw_pool(
            choose, space, earlier[0] if earlier and choose.rng.random() < 0.4 else None
        )

    likely = choose.rng.choice((2, 3)) if Habit.SEVERAL_POOLS in space.swarm else 1
    pools = choose.several(draw, 1, 3, likely)
    layers, used = with_dense_pools(draw_layers(choose, space, [pool.page_size for pool in pools]))
    return layers, [pools[index] for index in used]


def _dealt_out(
    supports: Supports, layers: Sequence[Layer], pools: Sequence[Pool]
) -> tuple[tuple[Layer, ...], list[Pool]]:
    """A page spans its layers' ranks. A layer keeps those that leave it a page that is taken."""
    spanning = []
    for index, pool in enumerate(pools):
        ranks, *others = {e.cp_size or 1 for e in layers if e.kv_heads and e.pool == index}
        size = pool.page_size * (1 if others or supports.max_pool_tokens else ranks)
        spanning.append(replace(pool, page_size=size))

    def fitted(layer: Layer) -> Layer:
        size, rest = divmod(spanning[layer.pool].page_size, layer.cp_size or 1)
        return (
            layer
            if admits(supports.page_sizes, size) and not rest
            else replace(layer, cp_size=None)
        )

    return tuple(map(fitted, layers)), spanning


def _has_fp8(scenario: Scenario) -> bool:
    return any(layer.cache_dtype for layer in scenario.layers)


def _draw_data(choose: Choices, space: Space, scenario: Scenario) -> Data:
    rng, longest = choose.rng, context_limit(scenario)
    # Aimed queries cover a long row's edges, and little of what lies between them.
    style = choose.pick(_DATA, rng.choice(_DATA + (_COMB,) * 7 * (longest > _LONG_ROW)))
    likely = rng.choice(rng.choice(_EXTREMES)) if Habit.EXTREME_DATA in space.swarm else {}
    if _has_fp8(scenario) and rng.random() < 0.15:
        likely = {"value_scale": 2048.0}  # few other values are past e5m2's range
    extreme = choose.pick([{}, *(each for kind in _EXTREMES for each in kind)], likely)
    style = replace(style, recipe=2) if choose.flag(rng.random() < 0.5) else style
    return replace(style, seed=choose.integer(0, 2**32 - 1, rng.getrandbits(32)), **extreme)


def draw_surroundings(
    choose: Choices, supports: Supports, scenario: Scenario, has_junk: bool
) -> Scenario:
    """How the engine treats the memory that the batch does not own."""
    rng = choose.rng

    def junk(level: str) -> bool:
        return choose.flag(has_junk and rng.random() < 0.6, level in supports.tolerates)

    limit = context_limit(scenario) - scenario.spare_context
    widest = most_rows(scenario)
    spare = choose.any_of((0, 0, 1, scenario.pools[0].page_size, min(limit, 4096), 2048 // widest))
    filler = choose.any_of(("free", "free", "scratch"))
    return replace(
        scenario,
        spare_context=min(spare, (supports.max_kv_len or limit + spare) - limit),
        filler="negative" if junk("negative_entries") else filler,
        nan_free_pages=junk("nan_free_pages"),
        nan_tails=junk("nan_tails"),
        off_grid=choose.flag(True, any(e.cache_dtype or e.token_scales for e in scenario.layers)),
        fused_qkv=choose.flag(rng.random() < 0.25, supports.strided_q),
        shared_buffers=choose.flag(rng.random() < 0.4),
        long_capture=choose.flag(rng.random() < 0.3, any(step.bucket for step in scenario.steps)),
        overlap=choose.flag(rng.random() < 0.2, len(scenario.steps) > 1),
    )
