"""A few given models to draw from: a user's own, or as many as a backend can afford to compile."""

import dataclasses
from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Scenario, Step, Supports
from pagefuzz.scenario._features import LENGTHS, MAX_CONTEXT, SWARM_FEATURES
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._simple import one_step
from pagefuzz.strategies._choices import Choices
from pagefuzz.strategies._costs import Budget
from pagefuzz.strategies._layer_layouts import likely_layer, with_dense_pools
from pagefuzz.strategies._numbers import valid_sizes
from pagefuzz.strategies._page_tables import draw_pool
from pagefuzz.strategies._sizes import SMALL
from pagefuzz.strategies._space import Habit, Space, lengths_of, space_of

ModelSet = tuple[tuple[Layer, ...], ...]

_LARGEST_PAGE = 512
# About one query head in eight aims at a key behind its window.
_HEADS_PAST_A_WINDOW = 64
_KEYS_PAST_A_WINDOW = 40


def with_few_kernels(rng: Random, supports: Supports, budget: Budget) -> tuple[Supports, ModelSet]:
    """One model of a full and a local layer, with one kind of pool and one value of each knob."""
    strided = frozenset([Habit.STRIDED_CACHE] if rng.random() < 0.5 else [])
    space = space_of(rng, supports, budget, SMALL)
    # It serves a whole round, and a few larger pages would leave no memory for any batch.
    first, *rest = valid_sizes(supports.page_sizes, _LARGEST_PAGE)
    sizes = supports.page_sizes and [first, *(size for size in rest if size <= _LARGEST_PAGE)]
    modest = dataclasses.replace(supports, page_sizes=sizes)
    pool = draw_pool(Choices(rng), space._replace(supports=modest, swarm=strided))
    others: list[Habit | str] = [e.field for e in SWARM_FEATURES if e.field not in LENGTHS]
    layers = []
    for index, local in enumerate(((), LENGTHS)):
        swarm = frozenset([*local, *(e for e in (*others, Habit.ODD_SCALES) if rng.random() < 0.3)])
        layer = likely_layer(rng, space._replace(swarm=swarm), pool.page_size)
        layers.append(replace(layer, id=index, pool=index))
    narrowed = dataclasses.replace(
        supports,
        page_sizes=[pool.page_size],
        layouts=[pool.layout],
        storages=[pool.storage],
        knobs={name: [rng.choice(values)] for name, values in supports.knobs.items()},
    )
    return narrowed, (tuple(layers),)


def past_local_lengths(models: ModelSet, supports: Supports, budget: Budget) -> Iterator[Scenario]:
    """Decodes past each window and chunk. Drawn contexts may take minutes to outgrow a model's."""
    layers = (layer for model in models for layer in model if layer.kv_heads and lengths_of(layer))
    widest_first = sorted(layers, key=lambda layer: -layer.kv_heads)
    longest = supports.max_kv_len or MAX_CONTEXT
    for layer in {(*lengths_of(x), x.head_dim): x for x in widest_first}.values():
        kv_len = min(longest, max(lengths_of(layer)) + _KEYS_PAST_A_WINDOW)
        # One context of one layer can have more memory than a whole batch gets.
        if kv_len * layer.kv_heads * layer.head_dim <= 5 * budget.most_cached:
            alone = replace(layer, pool=0, shares_cache=None)
            one = one_step(supports, [(1, kv_len)], layer=alone)
            requests = range(ceil_div(_HEADS_PAST_A_WINDOW, layer.q_heads))[: supports.max_rows]
            forks = tuple(replace(one.steps[0].rows[0], request=n) for n in requests)
            yield repair(replace(one, steps=(Step(rows=forks),)), supports)


def draw_from(
    choose: Choices, space: Space, models: ModelSet
) -> tuple[tuple[Layer, ...], list[Pool]]:
    """Some of one model's layers, with a pool for each kind of layer or one for all."""
    rng, model = choose.rng, choose.any_of(models)
    kinds: dict[tuple[int, bool], list[Layer]] = {}
    for layer in model:
        kinds.setdefault((layer.pool, bool(layer.kv_heads)), []).append(layer)
    cached = [group for (_, has_cache), group in kinds.items() if has_cache]
    count = rng.randint(1, 4) if Habit.UNLIKE_LAYERS in space.swarm else 1
    count = count if space.sizing.affords(count) else 1
    groups = (rng.sample(cached, len(cached)) * count)[:count]
    if Habit.CACHELESS_LAYERS in space.swarm:
        groups += [group for group in kinds.values() if group not in cached]
    chosen = [rng.choice(group) for group in groups]
    if "layers" in space.sizing.large:
        chosen += model[: space.sizing.outline.layers]
    wanted = {id for layer in chosen for id in (layer.id, layer.shares_cache)}
    several = Habit.SEVERAL_POOLS in space.swarm
    layers, used = with_dense_pools(
        [replace(layer, pool=layer.pool * several) for layer in model if layer.id in wanted]
    )
    return layers, [draw_pool(choose, space) for _ in used]
