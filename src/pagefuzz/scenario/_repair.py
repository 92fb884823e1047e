"""Makes an edited scenario valid again: fits page lists to lengths, and buckets to rows."""

from collections import Counter
from itertools import chain, count

from msgspec.structs import replace

from pagefuzz.scenario import Bucket, Row, Scenario, Step, Supports
from pagefuzz.scenario._edits import (
    map_layers,
    map_rows,
    map_steps,
    named_blocks,
    with_pages,
    with_pool,
)
from pagefuzz.scenario._geometry import (
    cached_layers,
    ceil_div,
    evictable_pages,
    live_rows,
    padding_kinds,
    padding_row,
    pool_window,
    query_tokens,
)
from pagefuzz.scenario._types import EVICTED


def repair(scenario: Scenario, supports: Supports) -> Scenario:
    """Leaves a valid scenario as it is."""
    scenario = replace(scenario, steps=tuple(step for step in scenario.steps if live_rows(step)))
    if not scenario.steps or not cached_layers(scenario):
        return scenario
    scenario = _drop_unused_pools(_without_orphans(scenario))
    scenario = map_rows(scenario, lambda row: _fit_lengths(row, scenario))
    for pool in range(len(scenario.pools)):
        scenario = _Pager(scenario, pool).fitted()
    steps, replays = list(scenario.steps), dict[Bucket, list[int]]()
    for index, step in enumerate(steps):
        if step.bucket:
            replays.setdefault(step.bucket, []).append(index)
    for bucket, members in replays.items():
        fitted = _fit_bucket([steps[index] for index in members], bucket, scenario, supports)
        for index, step in zip(members, fitted, strict=True):
            steps[index] = step
    return replace(scenario, steps=tuple(steps))


def _without_orphans(scenario: Scenario) -> Scenario:
    """A layer gets a cache of its own when the layer whose cache it read is gone."""
    owners = {None, *(layer.id for layer in cached_layers(scenario))}
    return map_layers(
        scenario, lambda e: e if e.shares_cache in owners else replace(e, shares_cache=None)
    )


def _drop_unused_pools(scenario: Scenario) -> Scenario:
    used = sorted({layer.pool for layer in cached_layers(scenario)})
    if len(used) == len(scenario.pools):
        return scenario
    layers = tuple(
        replace(layer, pool=used.index(layer.pool) if layer.pool in used else 0)
        for layer in scenario.layers
    )
    scenario = replace(scenario, layers=layers, pools=tuple(scenario.pools[i] for i in used))
    return map_rows(scenario, lambda row: replace(row, pages=tuple(row.pages[i] for i in used)))


def _fit_lengths(row: Row, scenario: Scenario) -> Row:
    if row.is_padding:
        return padding_row(row.q_len, row.kv_len and max(row.kv_len, row.q_len), scenario.pools)
    row = replace(row, q_len=min(row.q_len, row.kv_len))
    return replace(row, mask=_fit_mask(row.mask, row)) if row.mask and row.q_len else row


def _fit_mask(mask: tuple[str, ...], row: Row) -> tuple[str, ...] | None:
    """Keeps the corner of the last queries and keys, so that a tree stays a tree."""
    if row.q_len > len(mask):
        return None
    width = row.q_len if len(mask[0]) == len(mask) else row.kv_len
    return tuple(line[-width:] for line in mask[-row.q_len :])


class _Pager:
    """Gives rows new blocks where they lack one, or would write into one that is shared."""

    def __init__(self, scenario: Scenario, index: int) -> None:
        self.scenario, self.index, self.pool = scenario, index, scenario.pools[index]
        self.window = pool_window(scenario.layers, index)
        taken = set(named_blocks(scenario, index))
        self.free = (block for block in count() if block not in taken)
        self.given: dict[tuple[int | None, int], int] = {}

    def fitted(self) -> Scenario:
        scenario = map_steps(self.scenario, self._fit_step)
        needed = (max(self.given.values(), default=0) + 1) * self.pool.pages_per_block
        pool = replace(self.pool, pages=max(self.pool.pages, needed))
        return with_pool(scenario, self.index, pool)

    def _fit_step(self, step: Step) -> Step:
        size = self.pool.page_size
        kept = (row.pages[self.index][: ceil_div(row.kv_len, size)] for row in live_rows(step))
        users = Counter(chain.from_iterable(kept))
        rows = (row if row.is_padding else self._fit_row(row, users) for row in step.rows)
        return replace(step, rows=tuple(rows))

    def _fit_row(self, row: Row, users: Counter[int]) -> Row:
        size, span = self.pool.page_size, self.pool.pages_per_block
        needed = ceil_div(row.kv_len, size)
        evictable = evictable_pages(row.q_len, row.kv_len, self.pool, self.window)
        first_written = (row.kv_len - row.q_len) // (size * span) * span
        firsts = list(row.pages[self.index][:needed:span])
        firsts += [EVICTED] * (ceil_div(needed, span) - len(firsts))
        for block, page in enumerate(firsts):
            place = block * span
            is_new = place >= len(row.pages[self.index])
            lacking = page == EVICTED and (place >= evictable or is_new)
            if lacking or (place >= first_written and users[page] > 1):
                users[page] -= 1
                if (row.request, block) not in self.given:
                    self.given[row.request, block] = next(self.free)
                firsts[block] = self.given[row.request, block] * span
        pages = [page + offset * (page != EVICTED) for page in firsts for offset in range(span)]
        return with_pages(row, self.index, pages[:needed])


def _fit_bucket(
    steps: list[Step], bucket: Bucket, scenario: Scenario, supports: Supports
) -> list[Step]:
    """Steps that shared a bucket still do, if the backend takes the padding that this needs."""
    height = max(len(step.rows) for step in steps)
    in_use = list(dict.fromkeys(row for step in steps for row in step.rows if row.is_padding))
    padded = [_padded(step, height, in_use, scenario, supports) for step in steps]
    most = max(map(query_tokens, padded))
    longest = max(row.q_len for rows in padded for row in rows)
    fitted = []
    for rows in padded:
        max_q_len = rows[0].q_len if supports.uniform_q_len else max(bucket.max_q_len, longest)
        tokens = min(max(bucket.tokens, most), len(rows) * max_q_len)
        tokens = tokens if supports.padding_tokens else query_tokens(rows)
        shape = Bucket(rows=len(rows), tokens=tokens, max_q_len=min(max_q_len, tokens))
        fitted.append(Step(rows=rows, bucket=shape))
    return fitted


def _padded(
    step: Step, height: int, in_use: list[Row], scenario: Scenario, supports: Supports
) -> tuple[Row, ...]:
    q_len = step.rows[0].q_len if supports.uniform_q_len else 1
    own = [row for row in step.rows if row.is_padding]
    usual = [padding_row(q, kv, scenario.pools) for q, kv in ((q_len, q_len), (q_len, 0), (0, 0))]
    taken = [row for row in own + in_use + usual if padding_kinds(row) <= set(supports.padding)]
    return step.rows + tuple(taken[:1] * (height - len(step.rows)))
