"""Passes that lower lengths, windows, page sizes and head counts."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from pagefuzz._shrink.trial import MANY_ROWS, Trial
from pagefuzz.scenario import Layer, Row, Scenario
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._features import LENGTHS, OPTIONS
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._simple import preferred, usual_head_sizes
from pagefuzz.scenario._supports import admits

USUAL_PAGE_SIZE = 16
_SHORTENED_OF_MANY = 4
_SMALL_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_PLAIN_OPTIONS: tuple[dict[str, Any], ...] = (
    *({option.field: option.off} for option in OPTIONS),
    *({"cache_dtype": None}, {"k_scale": 1.0}, {"v_scale": 1.0}),
)
_HEAD_DIMS = (8, 16, 24, 32, 40, 48, 72, 80, 96, 128, 160, 192, 256)


def lower(
    trial: Trial, value: int, least: int, build: Callable[[int], Scenario], unit: int = 1
) -> None:
    """Finds a small value, no less than `least`, for which `build` still fails."""
    powers = [1 << bit for bit in range(value.bit_length())]
    # Thresholds are nearly always at an edge, and a hit here saves many failing runs.
    edges = {edge + past for edge in (*powers, unit, 2 * unit) for past in (0, 1)}
    for guess in sorted(edges | {least, least + 1, least + 2}):
        if least <= guess < value and trial.attempt(build(guess)):
            value = guess
            break
    # Subtracting whole tiles or pages keeps a remainder that the failure may need.
    for stride in sorted({*powers, *(unit * power for power in powers)}, reverse=True):
        while value - stride >= least and trial.attempt(build(value - stride)):
            value -= stride


def _capped(scenario: Scenario, field: str, cap: int) -> Scenario:
    return edits.map_rows(
        scenario, lambda row: replace(row, **{field: min(getattr(row, field), cap)})
    )


def shorten_all_rows(trial: Trial) -> None:
    for field in ("kv_len", "q_len"):
        _cap(trial, field)
    _shorten_with_windows(trial)


def _cap(trial: Trial, field: str) -> None:
    start = trial.best
    longest = max(getattr(row, field) for row in edits.all_rows(start))
    lower(trial, longest, 1, lambda cap: _capped(start, field, cap), start.pools[0].page_size)


def _shorten_with_windows(trial: Trial) -> None:
    """Keeps how far each context reaches past the window."""
    start = trial.best
    lengths = (getattr(layer, name) for layer in start.layers for name in LENGTHS)
    narrowest = min(filter(None, lengths), default=0)

    def narrowed(window: int, with_rows: bool) -> Scenario:
        cut = narrowest - window
        edited = edits.map_lengths(start, lambda length: length - cut)
        return edits.map_rows(
            edited,
            lambda row: replace(row, kv_len=max(min(row.kv_len, 1), row.kv_len - cut * with_rows)),
        )

    lower(trial, narrowest, 1, lambda window: narrowed(window, True), start.pools[0].page_size)
    if trial.best is start:
        lower(trial, narrowest, 1, lambda window: narrowed(window, False))


def shorten_each_row(trial: Trial) -> None:
    places = [(s, r) for s, step in enumerate(trial.best.steps) for r in range(len(step.rows))]
    places.sort(key=lambda place: -trial.best.steps[place[0]].rows[place[1]].kv_len)
    for step, index in places if len(places) <= MANY_ROWS else places[:_SHORTENED_OF_MANY]:
        for shorten in (_shorten_context, _drop_first_pages, _shorten_queries, _shorten_both):
            shorten(trial, trial.best, step, index, trial.best.steps[step].rows[index])


def _shorten_context(trial: Trial, start: Scenario, step: int, index: int, row: Row) -> None:
    def build(kv_len: int) -> Scenario:
        return edits.with_row(start, step, index, kv_len=kv_len)

    lower(trial, row.kv_len, 1, build, start.pools[0].page_size)


def _drop_first_pages(trial: Trial, start: Scenario, step: int, index: int, row: Row) -> None:
    """For a failure that needs the page at the row's end."""
    pool, pages = start.pools[0], row.pages[0]
    span = pool.pages_per_block

    def build(blocks: int) -> Scenario:
        cut = (ceil_div(len(pages), span) - blocks) * span
        kv_len = row.kv_len - cut * pool.page_size
        return edits.with_row(start, step, index, kv_len=kv_len, pages=(pages[cut:],))

    if len(start.pools) == 1 and not row.is_padding:
        trial.first_of(build(blocks) for blocks in (1, 2, 3) if blocks * span < len(pages))


def lower_spare_context(trial: Trial) -> None:
    start = trial.best
    lower(trial, start.spare_context, 0, lambda spare: replace(start, spare_context=spare))


def _shorten_queries(trial: Trial, start: Scenario, step: int, index: int, row: Row) -> None:
    lower(trial, row.q_len, 1, lambda q_len: edits.with_row(start, step, index, q_len=q_len))


def _shorten_both(trial: Trial, start: Scenario, step: int, index: int, row: Row) -> None:
    def build(q_len: int) -> Scenario:
        kv_len = max(0, row.kv_len - row.q_len + q_len)
        return edits.with_row(start, step, index, q_len=q_len, kv_len=kv_len)

    lower(trial, row.q_len, 1, build)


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
    supports = trial.supports
    for index in range(len(trial.best.layers)):

        def attempt(variants: Iterable[Layer], index: int = index) -> None:
            start = trial.best
            layers = (
                (*start.layers[:index], each, *start.layers[index + 1 :]) for each in variants
            )
            trial.first_of(replace(start, layers=each) for each in layers)

        if not trial.best.layers[index].kv_heads:
            continue
        for plain in _PLAIN_OPTIONS:
            attempt([replace(trial.best.layers[index], **plain)])
        for name in LENGTHS:
            layer = trial.best.layers[index]
            shorter = _smaller(_SMALL_SIZES, None, getattr(layer, name) or 0)
            attempt(replace(layer, **{name: length}) for length in shorter)
        layer = trial.best.layers[index]
        attempt(edits.with_heads(layer, count, layer.group) for count in range(1, layer.kv_heads))
        layer = trial.best.layers[index]
        groups = _smaller(range(1, layer.group), supports.groups, layer.group)
        attempt(edits.with_heads(layer, layer.kv_heads, group) for group in groups)
        layer, usual = trial.best.layers[index], usual_head_sizes(supports).head_dim
        if layer.head_dim != usual:
            sizes = _smaller(_HEAD_DIMS, supports.head_dims, layer.head_dim)
            attempt(edits.with_head_dim(layer, size) for size in (usual, *sizes))
