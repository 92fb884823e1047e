"""Passes that lower lengths, windows, page sizes and head counts."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from pagefuzz._shrink.chunks import simplify_most, some
from pagefuzz._shrink.trial import Trial
from pagefuzz.scenario import Layer, Row, Scenario, Step
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._features import COUNTS, LAYER_OPTIONS, LENGTHS
from pagefuzz.scenario._geometry import cached_layers, ceil_div, live_rows, query_tokens
from pagefuzz.scenario._simple import preferred, usual_head_sizes
from pagefuzz.scenario._supports import admits

USUAL_PAGE_SIZE = 16
_SMALL_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_HEAD_DIMS = (8, 16, 24, 32, 40, 48, 72, 80, 96, 128, 160, 192, 256, 320)
_PLAIN_OPTIONS: dict[str, Any] = {option.field: option.off for option in LAYER_OPTIONS}
_PLAIN_OPTIONS |= dict.fromkeys(("head_scales", "cache_dtype"))
_PLAIN_OPTIONS |= {"k_scale": 1.0, "v_scale": 1.0, "token_scales": None}
_LARGEST_MERGED_ROW = 2**25  # queries times keys


def capped(row: Row, **caps: int) -> Row:
    return replace(row, **{field: min(getattr(row, field), cap) for field, cap in caps.items()})


def shorten_all_rows(trial: Trial) -> None:
    def with_cap(field: str, scenario: Scenario, cap: int) -> Scenario:
        return edits.map_rows(scenario, lambda row: capped(row, **{field: cap}))

    page_size = trial.best.pools[0].page_size
    for field in ("kv_len", "q_len"):
        longest = max(getattr(row, field) for row in edits.all_rows(trial.best))
        trial.lower(partial(with_cap, field), longest, unit=page_size)
    if len(trial.best.steps) > 1:
        # A context that grows from step to step goes on doing so.
        shortest = min(row.kv_len for step in trial.best.steps for row in live_rows(step))
        trial.lower(lambda s, kv_len: _cut_contexts(s, shortest - kv_len), shortest)

    start = trial.best
    lengths = (getattr(layer, name) for layer in start.layers for name in LENGTHS)
    narrowest = min(filter(None, lengths), default=0)

    def narrowed(scenario: Scenario, window: int) -> Scenario:
        return edits.map_lengths(scenario, lambda length: length - narrowest + window)

    # This keeps how far each context reaches past the window.
    trial.lower(lambda s, n: _cut_contexts(narrowed(s, n), narrowest - n), narrowest, 1, page_size)
    if trial.best is start:
        trial.lower(narrowed, narrowest)


def _cut_contexts(scenario: Scenario, keys: int) -> Scenario:
    return edits.map_rows(scenario, lambda row: capped(row, kv_len=max(1, row.kv_len - keys)))


def shorten_each_row(trial: Trial) -> None:
    rows = ((s, *each) for s, step in enumerate(trial.best.steps) for each in enumerate(step.rows))
    long_rows = [
        (row.kv_len, step, index) for step, index, row in rows if row.kv_len + row.q_len > 2
    ]
    for _, step, index in some(sorted(long_rows, reverse=True)):
        _shorten_row(trial, step, index)


def _shorten_row(trial: Trial, step: int, index: int) -> None:
    def row() -> Row:
        return trial.best.steps[step].rows[index]

    def with_row(scenario: Scenario, **fields: Any) -> Scenario:
        return edits.with_row(scenario, step, index, **fields)

    pool = trial.best.pools[0]
    trial.lower(lambda s, n: with_row(s, kv_len=n), row().kv_len, unit=pool.page_size)
    if len(trial.best.pools) == 1 and not row().is_padding:
        # For a failure that needs the page at the row's end, the first pages go.
        (pages,), span = row().pages, pool.pages_per_block
        cuts = ((ceil_div(len(pages), span) - blocks) * span for blocks in (1, 2, 3))
        trial.first_of(
            with_row(trial.best, kv_len=row().kv_len - cut * pool.page_size, pages=(pages[cut:],))
            for cut in cuts
            if cut > 0
        )
    trial.lower(lambda s, n: with_row(s, q_len=n), row().q_len)
    context = row().kv_len - row().q_len
    trial.lower(lambda s, n: with_row(s, q_len=n, kv_len=max(0, context + n)), row().q_len)


def merge_rows(trial: Trial) -> None:
    """For a failure that needs so many tokens or keys in a batch, whichever rows hold them."""

    def queries_joined(rows: list[Row]) -> tuple[int, int]:
        tokens = query_tokens(rows)
        return tokens, tokens + max(row.kv_len - row.q_len for row in rows)

    def contexts_joined(rows: list[Row]) -> tuple[int, int]:
        return max(row.q_len for row in rows), sum(row.kv_len for row in rows)

    def merged(lengths: Callable[[list[Row]], tuple[int, int]], step: Step) -> Step:
        rows = live_rows(step)
        q_len, kv_len = lengths(rows)
        if len(rows) == 1 or q_len * kv_len > _LARGEST_MERGED_ROW:
            return step
        return replace(step, rows=(replace(rows[0], q_len=q_len, kv_len=kv_len),))

    joins = (queries_joined, contexts_joined)
    trial.first_of(edits.map_steps(trial.best, partial(merged, each)) for each in joins)


def even_out_queries(trial: Trial) -> None:
    """For a ragged batch whose tokens add up as a uniform one's do, which any one edit undoes."""

    def mean(step: Step) -> int:
        whole, rest = divmod(query_tokens(step.rows), len(step.rows))
        is_ragged = any(row.q_len != whole for row in step.rows)
        return whole if is_ragged and not rest and whole > 1 else 0

    def evened(scenario: Scenario, count: int, q_len: int) -> Scenario:
        q_lens = [q_len] * count
        q_lens[count > 2 : 2 + (count > 2)] = q_len - 1, q_len + 1

        def edit(step: Step) -> Step:
            pairs = zip(step.rows, q_lens, strict=False)
            rows = (replace(e, q_len=n, kv_len=e.kv_len and max(e.kv_len, n)) for e, n in pairs)
            return replace(step, rows=tuple(rows)) if mean(step) else step

        return edits.map_steps(scenario, edit)

    def shape() -> tuple[int, int]:
        return max((len(step.rows) if mean(step) else 0, mean(step)) for step in trial.best.steps)

    count, q_len = shape()
    trial.lower(lambda s, n: evened(s, n, q_len), count and count + 1, least=2)
    count, q_len = shape()
    trial.lower(lambda s, n: evened(s, count, n), q_len, least=2)


def _total_length(scenario: Scenario) -> int:
    return sum(row.kv_len for row in edits.all_rows(scenario))


def _smaller(sizes: Iterable[int], allowed: Any, current: int) -> list[int]:
    return [size for size in sizes if size < current and admits(allowed, size)]


def choose_page_size(trial: Trial) -> None:
    """Small pages if they allow shorter rows; else the usual size, for tables that are readable."""
    start, allowed = trial.best, trial.supports.page_sizes
    sizes = _smaller(_SMALL_SIZES, allowed, start.pools[0].page_size)
    rescaled = (edits.rescaled(start, size) for size in sizes)
    if trial.first_of(each for each in rescaled if _total_length(each) < _total_length(start)):
        return
    usual = preferred(allowed, USUAL_PAGE_SIZE)
    if any(pool.page_size != usual for pool in start.pools):
        trial.first_of(edits.with_page_size(start, size) for size in (usual, *sizes))


def enlarge_pages(trial: Trial) -> None:
    """Takes the page table out of a failure that does not need it."""
    sizes = _smaller(reversed(_SMALL_SIZES), trial.supports.page_sizes, _SMALL_SIZES[-1] + 1)
    if sizes and sizes[0] > trial.best.pools[0].page_size:
        trial.attempt(edits.with_page_size(trial.best, sizes[0]))


def shrink_layers(trial: Trial) -> None:
    for field, plain in _PLAIN_OPTIONS.items():
        simplify_most(trial, edits.map_layers, partial(replace, **{field: plain}))
    ids = [layer.id for layer in cached_layers(trial.best)]
    for group in (ids, *([each] for each in some(ids))):
        _shrink_together(trial, group)


def _shrink_together(trial: Trial, ids: list[int]) -> None:
    def most(field: str) -> int:
        return max(getattr(each, field) or 0 for each in trial.best.layers if each.id in ids)

    def edited(edit: Callable[[Layer, int], Layer], scenario: Scenario, size: int) -> Scenario:
        return edits.map_layers(scenario, lambda e: edit(e, size) if e.id in ids else e)

    def shortened(field: str, layer: Layer, size: int) -> Layer:
        length = getattr(layer, field)
        return replace(layer, **{field: length and min(size, length)})

    for field in COUNTS:
        allowed = trial.supports.topks if field == "topk" else None
        sizes = _smaller((*_SMALL_SIZES, *(512, 1024) * bool(allowed)), allowed, most(field))
        trial.first_of(edited(partial(shortened, field), trial.best, size) for size in sizes)
    fewer = partial(edited, lambda e, n: edits.with_heads(e, min(n, e.kv_heads), e.group))
    trial.lower(fewer, most("kv_heads"))
    fewer = partial(edited, lambda e, n: edits.with_heads(e, e.kv_heads, min(n, e.group)))
    trial.lower(fewer, most("group"))
    if most("head_dim") != (usual := usual_head_sizes(trial.supports).head_dim):
        sizes = _smaller(_HEAD_DIMS, trial.supports.head_dims, most("head_dim"))
        trial.first_of(edited(edits.with_head_dim, trial.best, size) for size in (usual, *sizes))
