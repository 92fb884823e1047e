"""Guesses at the earlier scenarios that a failure needs. Each try costs a fresh process."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from pagefuzz.scenario import Layer, Row, Scenario
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._features import LENGTHS, OPTIONS, Feature
from pagefuzz.scenario._geometry import cached_layers

Twin = Callable[[Scenario], Scenario]


def _in_layers(edit: Callable[[Layer], Layer]) -> Twin:
    return lambda scenario: edits.map_layers(scenario, edit)


def _in_live_rows(edit: Callable[[Row], Row]) -> Twin:
    return lambda s: edits.map_rows(s, lambda row: row if row.is_padding else edit(row))


def _toggled(option: Feature) -> Twin:
    def toggle(layer: Layer) -> Layer:
        on = 1 if option.field in LENGTHS else option.example(layer.q_heads)
        return replace(
            layer, **{option.field: option.off} if option.is_on(layer) else option.setting(on)
        )

    return _in_layers(toggle)


def _other_pages(scenario: Scenario) -> Scenario:
    for index, pool in enumerate(scenario.pools):
        blocks = pool.pages // pool.pages_per_block
        moves = {block: (block + 1) % blocks for block in edits.named_blocks(scenario, index)}
        scenario = edits.move_blocks(scenario, index, moves, blocks)
    return scenario


def _other_layout(scenario: Scenario) -> Scenario:
    return edits.set_pools(scenario, layout="HND" if scenario.pools[0].layout == "NHD" else "NHD")


def _other_storage(scenario: Scenario) -> Scenario:
    is_plain = scenario.pools[0].storage == "separate"
    return edits.set_pools(scenario, storage="interleaved" if is_plain else "separate")


# State that outlives a scenario is keyed on part of it, and stale in the rest. So a twin that
# differs in one thing often sets it up, and goes on doing so however the scenario is shrunk.
TWINS: tuple[Twin, ...] = (
    _in_layers(lambda layer: replace(layer, scale=layer.scale / 2)),
    _other_pages,
    lambda scenario: edits.map_lengths(scenario, lambda length: length + 1),
    _in_live_rows(lambda row: replace(row, kv_len=row.kv_len + 1)),
    _in_live_rows(lambda row: replace(row, kv_len=1)),
    _other_layout,
    _other_storage,
    *map(_toggled, OPTIONS),
    lambda scenario: replace(scenario, data=replace(scenario.data, seed=scenario.data.seed ^ 1)),
)


def likely_histories(scenario: Scenario, earlier: Sequence[Scenario]) -> Iterator[list[Scenario]]:
    """Ever more of the latest and of the most alike, each in the order they ran; at last, all."""
    ours = _traits(scenario)
    shared = [_traits(each) & ours for each in earlier]
    holders = Counter(chain.from_iterable(shared))
    likeness = [sum(1 / holders[trait] for trait in traits) for traits in shared]
    by_likeness = sorted(range(len(earlier)), key=likeness.__getitem__)
    count = 1
    while count < len(earlier):
        yield list(earlier[-count:])
        yield [earlier[index] for index in sorted(by_likeness[-count:])]
        count *= 4
    if earlier:
        yield list(earlier)


def _traits(scenario: Scenario) -> set[object]:
    """What a cache of plans or buffers is likely to be keyed on."""
    traits: set[object] = set()
    for layer in cached_layers(scenario):
        pool, heads = scenario.pools[layer.pool], (layer.q_heads, layer.kv_heads, layer.head_dim)
        traits |= {
            ("head size", layer.head_dim),
            ("heads", heads),
            ("kernel", scenario.dtype, heads),
            ("tile", layer.head_dim, layer.group, pool.page_size),
            ("pool", pool.pages, pool.page_size),
        }
    for step in scenario.steps:
        traits |= {step.bucket, tuple((row.q_len, row.kv_len) for row in step.rows)}
    return traits
