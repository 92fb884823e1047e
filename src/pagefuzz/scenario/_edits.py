"""Small rewrites of a scenario. They may leave it invalid; `repair` fixes what it can."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

from msgspec.structs import replace

from pagefuzz.scenario import Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._features import LENGTHS, PER_HEAD
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._types import EVICTED

_ENOUGH_HEADS = 4


def map_steps(scenario: Scenario, edit: Callable[[Step], Step]) -> Scenario:
    return replace(scenario, steps=tuple(map(edit, scenario.steps)))


def map_rows(scenario: Scenario, edit: Callable[[Row], Row]) -> Scenario:
    return map_steps(scenario, lambda step: replace(step, rows=tuple(map(edit, step.rows))))


def with_cache_form(scenario: Scenario, key: str, taken: Sequence[str]) -> Scenario:
    """With a `layout` or a `storage` that is taken, in each pool whose own is not."""
    pools = (
        p if getattr(p, key) in taken else replace(p, **{key: taken[0]}) for p in scenario.pools
    )
    return replace(scenario, pools=tuple(pools))


def keep_rows(scenario: Scenario, keep: Callable[[Row], bool]) -> Scenario:
    return map_steps(scenario, lambda step: replace(step, rows=tuple(filter(keep, step.rows))))


def map_layers(scenario: Scenario, edit: Callable[[Layer], Layer]) -> Scenario:
    return replace(scenario, layers=tuple(map(edit, scenario.layers)))


def set_layers(scenario: Scenario, **fields: Any) -> Scenario:
    return map_layers(scenario, lambda layer: replace(layer, **fields))


def set_pools(scenario: Scenario, **fields: Any) -> Scenario:
    return replace(scenario, pools=tuple(replace(pool, **fields) for pool in scenario.pools))


def with_step(scenario: Scenario, index: int, step: Step) -> Scenario:
    return replace(scenario, steps=(*scenario.steps[:index], step, *scenario.steps[index + 1 :]))


def with_row(scenario: Scenario, step: int, index: int, **fields: Any) -> Scenario:
    rows = list(scenario.steps[step].rows)
    rows[index] = replace(rows[index], **fields)
    return with_step(scenario, step, replace(scenario.steps[step], rows=tuple(rows)))


def with_pool(scenario: Scenario, index: int, pool: Pool) -> Scenario:
    return replace(scenario, pools=(*scenario.pools[:index], pool, *scenario.pools[index + 1 :]))


def with_pages(row: Row, pool: int, pages: Iterable[int]) -> Row:
    return replace(row, pages=(*row.pages[:pool], tuple(pages), *row.pages[pool + 1 :]))


def with_heads(layer: Layer, kv_heads: int, group: int) -> Layer:
    q_heads = kv_heads * group
    per_head = {name: getattr(layer, name) for name in PER_HEAD if getattr(layer, name)}
    repeated = {name: (values * q_heads)[:q_heads] for name, values in per_head.items()}
    scales = layer.head_scales and layer.head_scales[: max(1, kv_heads)]
    return replace(layer, kv_heads=kv_heads, q_heads=q_heads, head_scales=scales, **repeated)


def map_lengths(scenario: Scenario, edit: Callable[[int], int]) -> Scenario:
    """Edits windows and the like, where they are on."""

    def edited(layer: Layer) -> Layer:
        lengths = {name: getattr(layer, name) for name in LENGTHS}
        return replace(layer, **{name: edit(each) for name, each in lengths.items() if each})

    return map_layers(scenario, edited)


def more_heads(scenario: Scenario) -> Scenario:
    def widened(layer: Layer) -> Layer:
        if not layer.kv_heads or layer.q_heads >= _ENOUGH_HEADS:
            return layer
        if layer.latent:
            return with_heads(layer, 1, layer.group * _ENOUGH_HEADS)
        return with_heads(layer, layer.kv_heads * _ENOUGH_HEADS, layer.group)

    return map_layers(scenario, widened)


def more_keys(scenario: Scenario, count: int) -> Scenario:
    """A row of several queries gains one of those too. The result needs repair."""

    def longer(row: Row) -> Row:
        return replace(row, q_len=row.q_len + (row.q_len > 1), kv_len=row.kv_len + count)

    return map_rows(scenario, lambda row: row if row.is_padding else longer(row))


def with_head_dim(layer: Layer, head_dim: int) -> Layer:
    scale = head_dim**-0.5 if layer.scale == layer.head_dim**-0.5 else layer.scale
    return replace(layer, head_dim=head_dim, v_head_dim=None, latent=False, scale=scale)


def all_rows(scenario: Scenario) -> Iterable[Row]:
    return chain.from_iterable(step.rows for step in scenario.steps)


def most_rows(scenario: Scenario) -> int:
    return max(len(step.rows) for step in scenario.steps)


def named_blocks(scenario: Scenario, index: int) -> list[int]:
    """In order of first use, with the scratch block first."""
    pool = scenario.pools[index]
    pages = chain([pool.scratch_page], *(row.pages[index] for row in all_rows(scenario)))
    return list(dict.fromkeys(page // pool.pages_per_block for page in pages if page != EVICTED))


def move_blocks(scenario: Scenario, index: int, moves: dict[int, int], blocks: int) -> Scenario:
    pool = scenario.pools[index]
    span = pool.pages_per_block

    def moved(page: int) -> int:
        return page if page == EVICTED else moves[page // span] * span + page % span

    pool = replace(pool, pages=blocks * span, scratch_page=moved(pool.scratch_page))
    edited = map_rows(scenario, lambda row: with_pages(row, index, map(moved, row.pages[index])))
    return with_pool(edited, index, pool)


def block_gaps(scenario: Scenario, index: int) -> list[int]:
    """How many unused blocks lie before each used one, and after the last."""
    pool = scenario.pools[index]
    edges = [-1, *sorted(named_blocks(scenario, index)), pool.pages // pool.pages_per_block]
    return [after - before - 1 for before, after in pairwise(edges)]


def with_block_gaps(scenario: Scenario, index: int, gaps: list[int]) -> Scenario:
    moves, at = {}, 0
    for block, gap in zip(sorted(named_blocks(scenario, index)), gaps, strict=False):
        moves[block], at = at + gap, at + gap + 1
    return move_blocks(scenario, index, moves, at + gaps[-1])


def with_page_size(scenario: Scenario, page_size: int) -> Scenario:
    """Keeps the lengths, and leaves `repair` to hand out pages afresh."""
    pools = tuple(
        replace(pool, page_size=page_size, pages=pool.pages_per_block, scratch_page=0)
        for pool in scenario.pools
    )
    return map_rows(
        replace(scenario, pools=pools), lambda row: replace(row, pages=((),) * len(pools))
    )


def rescaled(scenario: Scenario, page_size: int) -> Scenario:
    """Keeps pool 0's tables, and shortens lengths and windows to match smaller pages."""
    old_size = scenario.pools[0].page_size

    def scaled(length: int) -> int:
        full_pages = ceil_div(length, old_size) - 1
        rest = length - full_pages * old_size
        rest = page_size if rest == old_size else min(rest, max(1, page_size - 1))
        return length and full_pages * page_size + rest

    edited = with_pool(scenario, 0, replace(scenario.pools[0], page_size=page_size))
    edited = map_lengths(edited, scaled)
    return map_rows(
        edited, lambda row: replace(row, q_len=scaled(row.q_len), kv_len=scaled(row.kv_len))
    )


def without(items: tuple[Any, ...], dropped: Collection[int]) -> tuple[Any, ...]:
    return tuple(item for index, item in enumerate(items) if index not in dropped)
