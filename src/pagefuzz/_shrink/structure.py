"""Passes that drop steps, layers and rows, and that tidy buckets and pools."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from msgspec.structs import replace

from pagefuzz._shrink.numbers import lower
from pagefuzz._shrink.trial import MANY_ROWS, Trial
from pagefuzz.scenario import Bucket, Row, Scenario, Step
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import buckets, layer_by_id, query_tokens

T = TypeVar("T")

_MOST_TRIED_ALONE = 8
_MOST_MISSES_AMONG_MANY = 4


def drop_chunks(items: Callable[[], Sequence[T]], attempt: Callable[[list[T]], bool]) -> None:
    """Tries keeping all but a chunk of the items, halving the chunk down to one item."""
    size = max(1, len(items()) // 2)
    while size:
        end, misses = len(items()), 0
        while end > 0 and (misses < _MOST_MISSES_AMONG_MANY or len(items()) <= MANY_ROWS):
            current = items()
            start = max(0, end - size)
            misses += not attempt([*current[:start], *current[end:]])
            end = min(start, len(items()))
        size //= 2


def isolate_failure(trial: Trial) -> None:
    """Most failures need only the step, layer and row that they were seen in."""
    if (step := trial.failure.step) is not None:
        steps = trial.best.steps
        kept = (steps[step : step + 1], steps[max(0, step - 1) : step + 1], steps[: step + 1])
        trial.first_of(replace(trial.best, steps=each) for each in kept)
    else:
        steps = trial.best.steps
        kept_runs = (steps[at : at + count] for count in (1, 2) for at in range(len(steps)))
        trial.first_of(replace(trial.best, steps=each) for each in kept_runs)
    if (layer := trial.failure.layer) is not None:
        trial.attempt(replace(trial.best, layers=(layer_by_id(trial.best, layer),)))
    if trial.failure.step is not None and trial.failure.row is not None:
        request = trial.best.steps[trial.failure.step].rows[trial.failure.row].request
        trial.attempt(edits.keep_rows(trial.best, lambda row: row.request == request))
    else:
        start = trial.best
        requests = dict.fromkeys(row.request for row in edits.all_rows(start))
        alone = (partial(_is_of, each) for each in list(requests)[:_MOST_TRIED_ALONE])
        trial.first_of(edits.keep_rows(start, keep) for keep in alone)


def _is_of(request: int | None, row: Row) -> bool:
    return row.request == request


def drop_parts(trial: Trial) -> None:
    def with_only(field: str, kept: list[object]) -> bool:
        return trial.attempt(replace(trial.best, **{field: tuple(kept)}))

    def requests() -> list[int | None]:
        return list(dict.fromkeys(row.request for row in edits.all_rows(trial.best)))

    def with_requests(kept: list[int | None]) -> bool:
        wanted = set(kept)
        return trial.attempt(edits.keep_rows(trial.best, lambda row: row.request in wanted))

    drop_chunks(lambda: trial.best.steps, partial(with_only, "steps"))
    drop_chunks(lambda: trial.best.layers, partial(with_only, "layers"))
    if len(trial.best.steps) > 1:
        _drop_from_many(requests, with_requests)
    for index in reversed(range(len(trial.best.steps))):
        _drop_rows(trial, index)


def _drop_rows(trial: Trial, index: int) -> None:
    steps = len(trial.best.steps)

    def rows() -> Sequence[Row]:
        return trial.best.steps[index].rows if len(trial.best.steps) == steps else ()

    def with_rows(kept: list[Row]) -> bool:
        step = replace(trial.best.steps[index], rows=tuple(kept))
        return trial.attempt(edits.with_step(trial.best, index, step))

    _drop_from_many(rows, with_rows)


def _drop_from_many(items: Callable[[], Sequence[T]], attempt: Callable[[list[T]], bool]) -> None:
    """If there are many and none of a few can go, it is their number that matters."""
    start = items()
    samples = (len(start) * quarter // 4 for quarter in (2, 0, 3))
    if len(start) <= MANY_ROWS or any(attempt([*start[:at], *start[at + 1 :]]) for at in samples):
        drop_chunks(items, attempt)


def make_padding_live(trial: Trial) -> None:
    """Otherwise a failure that only counts rows would seem to need padding."""
    taken = {row.request for row in edits.all_rows(trial.best)}
    requests = (request for request in count() if request not in taken)

    def live(row: Row) -> Row:
        unpaged = ((),) * len(row.pages)
        q_len = max(1, row.q_len)
        new = Row(request=next(requests), q_len=q_len, kv_len=q_len, pages=unpaged)
        return new if row.is_padding else row

    if None in taken:
        trial.attempt(edits.map_rows(trial.best, live))


def drop_widening_rows(trial: Trial) -> None:
    """A longer row may be there only to give another unused entries in the page table."""
    start = trial.best
    by_length = sorted(edits.all_rows(start), key=lambda row: row.kv_len)
    shortest = next(row for row in by_length if not row.is_padding)
    alone = edits.keep_rows(start, partial(_is_of, shortest.request))
    if shortest.kv_len < by_length[-1].kv_len and alone != start:
        trial.attempt(replace(alone, spare_context=start.spare_context + by_length[-1].kv_len))


def tighten_buckets(trial: Trial) -> None:
    for index in range(len(trial.best.steps)):
        eager = replace(trial.best.steps[index], bucket=None)
        trial.attempt(edits.with_step(trial.best, index, eager))
    for number in range(len(buckets(trial.best))):
        for tighten in (_fewer_rows, _shorter_queries, _fewer_tokens):
            if number < len(current := buckets(trial.best)):
                members = [step for step in trial.best.steps if step.bucket == current[number]]
                tighten(trial, current[number], members)


def _in_bucket(scenario: Scenario, bucket: Bucket, edit: Callable[[Step], Step]) -> Scenario:
    return edits.map_steps(scenario, lambda step: edit(step) if step.bucket == bucket else step)


def _fewer_rows(trial: Trial, bucket: Bucket, members: list[Step]) -> None:
    start = trial.best

    def with_rows(rows: int) -> Scenario:
        return _in_bucket(start, bucket, lambda step: replace(step, rows=step.rows[:rows]))

    lower(trial, bucket.rows, 1, with_rows)


def _shorter_queries(trial: Trial, bucket: Bucket, members: list[Step]) -> None:
    longest = max(row.q_len for step in members for row in step.rows)
    _lower_bucket(trial, bucket, "max_q_len", longest)


def _fewer_tokens(trial: Trial, bucket: Bucket, members: list[Step]) -> None:
    _lower_bucket(trial, bucket, "tokens", max(query_tokens(step.rows) for step in members))


def _lower_bucket(trial: Trial, bucket: Bucket, field: str, least: int) -> None:
    start = trial.best

    def resized(value: int) -> Scenario:
        smaller = replace(bucket, **{field: value})
        return _in_bucket(start, bucket, lambda step: replace(step, bucket=smaller))

    lower(trial, getattr(bucket, field), least, resized)


def compact_pools(trial: Trial) -> None:
    for index in range(len(trial.best.pools)):
        used = edits.named_blocks(trial.best, index)
        in_order = {block: place for place, block in enumerate(used)}
        gaps = edits.block_gaps(trial.best, index)
        spares = [spare for spare in (0, 1) if spare <= sum(gaps)]
        candidates = [
            *(edits.move_blocks(trial.best, index, in_order, len(used) + n) for n in spares),
            *(edits.with_block_gaps(trial.best, index, [min(g, n) for g in gaps]) for n in spares),
        ]
        if trial.best in candidates[:1] or trial.first_of(candidates):
            continue
        # Page ids matter by their size, so what remains is to find how large they must be.
        for widest in sorted(range(len(gaps)), key=gaps.__getitem__, reverse=True)[:3]:
            _narrow_gap(trial, index, widest)


def _narrow_gap(trial: Trial, index: int, place: int) -> None:
    start, gaps = trial.best, edits.block_gaps(trial.best, index)

    def with_gap(gap: int) -> Scenario:
        return edits.with_block_gaps(start, index, [*gaps[:place], gap, *gaps[place + 1 :]])

    lower(trial, gaps[place], 0, with_gap)


def renumber_requests(trial: Trial) -> None:
    requests = (row.request for row in edits.all_rows(trial.best) if not row.is_padding)
    numbers = {request: number for number, request in enumerate(dict.fromkeys(requests))}
    trial.attempt(edits.map_rows(trial.best, lambda r: replace(r, request=numbers.get(r.request))))
