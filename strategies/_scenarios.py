"""Hypothesis draws a few choices and seeds; everything else is expanded from them."""

from dataclasses import replace as replace_fields
from itertools import compress
from random import Random
from typing import Any, Literal, cast

from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from msgspec.structs import replace

from pagefuzz.scenario import Data, Layer, Pool, Row, Scenario, Supports
from pagefuzz.scenario._geometry import ceil_div, context_limit, pool_window
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._types import EVICTED, DType
from pagefuzz.strategies._allocator import place
from pagefuzz.strategies._batching import Batcher
from pagefuzz.strategies._engine import Engine, Event, Intention, Mix, Settings
from pagefuzz.strategies._features import Feature, draw_features
from pagefuzz.strategies._masks import with_masks
from pagefuzz.strategies._model import draw_model
from pagefuzz.strategies._palette import Palette, draw_from
from pagefuzz.strategies._sizes import BUDGETS, HISTORY, PROFILES, Budget, Profile, spread

_SEED_BYTES = 6
# A seed, a byte that caps the size, and for each feature a byte that forbids it when it is zero.
_DIALS = st.binary(min_size=_SEED_BYTES + 1 + len(Feature), max_size=_SEED_BYTES + 1 + len(Feature))
_EVENTS = (*Event, Event.FINISH, Event.FINISH, Event.ADMIT, Event.REPLACE)
_MIXES = (*Mix, Mix.DECODE, Mix.MIXED)
# One draw for each, since Hypothesis's own work is a third of a scenario's.
_INTENTIONS = st.lists(
    st.sampled_from([Intention(event, mix) for event in _EVENTS for mix in _MIXES]),
    min_size=1,
    max_size=HISTORY.steps,
)
# Of the larger of K and V. That is past 2³¹ elements in any dtype.
_HUGE_HALF_BYTES = 2**32
_DRAFTS = (2, 3, 4, 5, 8)
_LONG_ROW = 1024


def scenarios(
    supports: Supports | None = None, *, device: Literal["cpu", "cuda"] = "cpu"
) -> st.SearchStrategy[Scenario]:
    """Valid serving histories within `supports`, of sizes that suit `device`."""
    if device not in BUDGETS:
        raise InvalidArgument(f"device must be 'cpu' or 'cuda', not {device!r}")
    if not isinstance(supports, Supports | None):
        raise InvalidArgument(f"supports must be a pagefuzz.Supports, not {supports!r}")
    return scenarios_within(supports or Supports(), BUDGETS[device])


@st.composite
def scenarios_within(
    draw: st.DrawFn, supports: Supports, budget: Budget, palette: Palette | None = None
) -> Scenario:
    dials = draw(_DIALS)
    intentions = draw(_INTENTIONS)
    # Most of Hypothesis's examples are small mutations of the last one. Size and features follow
    # from all that was drawn, so each mutation is a new scenario; the dials let it shrink them.
    rng = Random(f"{dials[:_SEED_BYTES].hex()} {intentions}")
    size, *switches = dials[_SEED_BYTES:]
    profile = PROFILES[rng.randrange(len(PROFILES)) % (size + 1)]
    # Only graphs carry much from step to step, so long histories nearly always have them.
    usual = {Feature.GRAPHS} if profile is HISTORY and rng.random() < 0.7 else set()
    features = (draw_features(rng) | usual).intersection(compress(Feature, switches))
    count = min(len(intentions), rng.randint(1 + profile.steps // 4, profile.steps))
    intentions = rng.sample(intentions, count)
    if palette:
        layers, pools = draw_from(palette, rng, supports, features, profile)
    else:
        layers, pools = draw_model(rng, supports, features, profile)
    scenario = _expand(rng, supports, budget, profile, features, intentions, layers, pools)
    # Only a declared cap on the pool can be overrun: the history decides how many pages it needs.
    assume(not supports.max_pool_tokens or not refusal(supports, scenario))
    return scenario


def _expand(
    rng: Random,
    supports: Supports,
    budget: Budget,
    profile: Profile,
    features: frozenset[Feature],
    intentions: list[Intention],
    layers: tuple[Layer, ...],
    pools: list[Pool],
) -> Scenario:
    settings = _settings(rng, supports, budget, profile, features, layers, pools)
    graphs = supports.graphs and Feature.GRAPHS in features
    if profile.prefills:
        mixes = (Mix.PREFILL, Mix.PREFILL, Mix.MIXED)
        intentions = [each._replace(mix=rng.choice(mixes)) for each in intentions]
    elif supports.masks and Feature.MASKS in features and rng.random() < 0.5:
        # An engine that verifies trees does so step after step.
        intentions = [e._replace(mix=Mix.VERIFY) if rng.random() < 0.8 else e for e in intentions]
    elif graphs and rng.random() < 0.6:
        # Steps of one kind share a graph, which is where stale state shows.
        usual = intentions[0].mix
        intentions = [
            e._replace(mix=usual if rng.random() < 0.75 else Mix.MIXED) for e in intentions
        ]
    intentions = _with_returns(rng, intentions)
    engine = Engine(replace_fields(settings, work=settings.work / len(intentions)))
    batches = [engine.step(rng, intention) for intention in intentions]

    for index, allocator in enumerate(engine.allocators):
        total = _pool_blocks(
            rng, supports, budget, features, layers, pools, index, allocator.blocks
        )
        blocks, scratch = place(rng, allocator.blocks, total)
        span = pools[index].pages_per_block
        pools[index] = replace(pools[index], pages=total * span, scratch_page=scratch * span)
        batches = [[_paged(row, index, pools[index], blocks) for row in rows] for rows in batches]

    batcher = Batcher(rng, supports, pools, settings.draft)
    replayed = [graphs and rng.random() < 0.8 for _ in batches]
    replays = iter(batcher.replays([rows for rows, r in zip(batches, replayed, strict=True) if r]))
    steps = tuple(
        next(replays) if replay else batcher.eager(rows, Feature.PADDING_ROWS in features)
        for rows, replay in zip(batches, replayed, strict=True)
    )
    scenario = Scenario(
        dtype=cast(DType, rng.choice(list(supports.dtypes))),
        layers=layers,
        pools=tuple(pools),
        steps=steps,
        data=_data(rng, features, max(row.kv_len for rows in batches for row in rows)),
        knobs={name: rng.choice(values) for name, values in supports.knobs.items()},
    )
    scenario = replace(scenario, **_surroundings(rng, supports, features, scenario))
    if supports.masks and Feature.MASKS in features:
        return with_masks(rng, scenario, supports.masks, budget)
    return scenario


def _with_returns(rng: Random, intentions: list[Intention]) -> list[Intention]:
    """A batch that was interrupted mostly comes back as it was."""
    planned = intentions[:1]
    for intention in intentions[1:]:
        planned.append(intention)
        if intention.event in (Event.INTERLUDE, Event.PAUSE) and rng.random() < 0.8:
            planned.append(Intention(Event.NOTHING, planned[-2].mix))
    return planned


def _settings(
    rng: Random,
    supports: Supports,
    budget: Budget,
    profile: Profile,
    features: frozenset[Feature],
    layers: tuple[Layer, ...],
    pools: list[Pool],
) -> Settings:
    cached = [layer for layer in layers if layer.kv_heads]
    key_cost = sum(layer.kv_heads * layer.head_dim for layer in cached)
    block = max(pool.page_size * pool.pages_per_block for pool in pools)
    windows = [layer.window for layer in cached if layer.window]
    # However small the profile, contexts reach a third page.
    wanted = max(profile.kv_len[1], 2 * block + 2)
    pool_cap = supports.max_pool_tokens and max(1, supports.max_pool_tokens // 3)
    caps = (wanted, budget.context, budget.row // key_cost, supports.max_kv_len, pool_cap)
    kv_len = min(filter(None, caps))
    # Each row takes a block at least.
    pool_tokens = min(budget.pool // (4 * key_cost), supports.max_pool_tokens or budget.pool)
    rows = min(
        filter(None, (profile.rows[1], max(2, pool_tokens // block // 2), supports.max_rows))
    )
    q_len = min(profile.q_len, supports.max_q_len or kv_len, kv_len)
    # Trees are wider than chains of drafts.
    drafts = (3, 4, 7, 8, 16, 33, 64) if supports.masks and Feature.MASKS in features else _DRAFTS
    evicts = Feature.EVICTION in features
    return Settings(
        pools=tuple(pools),
        eviction_windows=[pool_window(layers, i) if evicts else None for i in range(len(pools))],
        units=[*(pool.page_size for pool in pools), block, *windows],
        rows=(min(profile.rows[0], rows), rows),
        kv_len=(max(min(profile.kv_len[0], kv_len), block // 16), kv_len),
        q_len=q_len,
        draft=min(q_len, rng.choice(drafts)),
        uniform=supports.uniform_q_len,
        sharing=Feature.SHARING in features,
        work=min(budget.work * profile.work_share, pool_tokens * key_cost * 4),
        key_cost=key_cost,
        logit_cost=sum(layer.q_heads * (1 + layer.head_dim / 32) for layer in cached),
    )


def _pool_blocks(
    rng: Random,
    supports: Supports,
    budget: Budget,
    features: frozenset[Feature],
    layers: tuple[Layer, ...],
    pools: list[Pool],
    index: int,
    used: int,
) -> int:
    tokens = pools[index].page_size * pools[index].pages_per_block
    cached = [layer for layer in layers if layer.kv_heads]
    block_elements = tokens * sum(each.kv_heads * each.head_dim for each in cached)
    affordable = budget.pool // (2 * block_elements)
    total = used + 1 + rng.choice((0, 1, 2, 5, min(used, affordable // 4)))
    if Feature.LARGE_POOL in features:
        total = max(total, spread(rng, max(1, affordable // 16), max(1, affordable)))
        if budget.huge_pools and len(cached) == 1 and rng.random() < 0.3 and block_elements > 64:
            (layer,) = cached
            widest = tokens * layer.kv_heads * max(layer.head_dim, layer.value_dim)
            total = used + 2 + _HUGE_HALF_BYTES // (widest * (1 if layer.cache_dtype else 2))
    if supports.max_pool_tokens:
        total = min(total, supports.max_pool_tokens // tokens)
    return max(total, used + 1)


def _paged(row: Row, index: int, pool: Pool, blocks: list[int]) -> Row:
    span = pool.pages_per_block
    pages = [EVICTED if block == EVICTED else blocks[block] for block in row.pages[index]]
    if span > 1:
        offsets = range(span)
        pages = [EVICTED if at == EVICTED else at * span + by for at in pages for by in offsets]
    own = tuple(pages[: ceil_div(row.kv_len, pool.page_size)])
    return replace(row, pages=(*row.pages[:index], own, *row.pages[index + 1 :]))


def _data(rng: Random, features: frozenset[Feature], longest: int) -> Data:
    styles = [
        *[Data()] * 5,
        *[Data(values="spiky")] * 2,
        Data(queries="flat", values="spiky"),
        # Aims cover a long row's edges, and little of what lies between them.
        *[Data(queries="comb", values="spiky")] * (8 if longest > _LONG_ROW else 1),
        Data(queries="plain"),
    ]
    data = replace(rng.choice(styles), seed=rng.getrandbits(32))
    if Feature.EXTREME_DATA not in features:
        return data
    extremes: list[dict[str, Any]] = [
        {"gain": rng.choice((0.25, 4.0, 16.0, 100.0))},
        {"logit_shift": rng.choice((-1, 1)) * rng.choice((20.0, 120.0, 1500.0, 12_000.0))},
        {"logit_shift": rng.choice((-70_000.0, -70_000.0, 70_000.0, -200_000.0))},
        {"value_scale": rng.choice((2.0**-8, 64.0, 2048.0))},
        # A sum that is not yet divided is largest where the weights are even.
        {"value_scale": 2048.0, "queries": "flat", "values": "dense"},
    ]
    return replace(data, **rng.choice(extremes))


def _surroundings(
    rng: Random, supports: Supports, features: frozenset[Feature], scenario: Scenario
) -> dict[str, Any]:
    """How the engine treats the memory round the batch."""

    def junk(level: str) -> bool:
        return Feature.JUNK in features and level in supports.tolerates and rng.random() < 0.6

    limit = context_limit(scenario)
    widest = max(len(step.rows) for step in scenario.steps)
    spare = rng.choice((0, 0, 1, scenario.pools[0].page_size, min(limit, 4096), 2048 // widest))
    graphs = any(step.bucket for step in scenario.steps)
    return {
        "spare_context": min(spare, (supports.max_kv_len or limit + spare) - limit),
        "filler": "negative"
        if junk("negative_entries")
        else rng.choice(("free", "free", "scratch")),
        "nan_free_pages": junk("nan_free_pages"),
        "nan_tails": junk("nan_tails"),
        "fused_qkv": supports.strided_q and rng.random() < 0.25,
        "shared_buffers": rng.random() < 0.4,
        "long_capture": graphs and rng.random() < 0.3,
        "overlap": len(scenario.steps) > 1 and rng.random() < 0.2,
    }
