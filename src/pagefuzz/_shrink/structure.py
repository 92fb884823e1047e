"""Passes that drop steps, layers and rows, and that tidy buckets and pools."""

from collections.abc import Collection
from functools import partial
from itertools import count

from msgspec.structs import replace

from pagefuzz._shrink.chunks import drop_chunks, simplify_most, some
from pagefuzz._shrink.needs import eager
from pagefuzz._shrink.trial import MANY, Trial
from pagefuzz.scenario import Row, Scenario, Step
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import buckets, layer_by_id, query_tokens

_MOST_TRIED_ALONE = 8


def isolate_failure(trial: Trial) -> None:
    """Most failures need only the step, layer and row that they were seen in."""
    steps, at = trial.best.steps, trial.failure.step
    layer, row = trial.failure.layer, trial.failure.row
    if at is not None and layer is not None and row is not None:
        call = _with_layer(replace(trial.best, steps=(steps[at],)), layer)
        if trial.attempt(_with_requests(call, {steps[at].rows[row].request})):
            return
    if at is not None:
        runs = [steps[at : at + 1], steps[max(0, at - 1) : at + 1], steps[: at + 1]]
    else:
        largest = sorted(range(len(steps)), key=lambda at: -query_tokens(steps[at].rows))
        runs = [steps[at : at + count] for count in (1, 2) for at in some(largest)]
    cuts = [replace(trial.best, steps=each) for each in runs]
    if at is not None and layer is not None:
        # A long history runs much sooner without its other layers.
        cuts.insert(-1, _with_layer(cuts[-1], layer))
    trial.first_of(cuts)
    if (layer := trial.failure.layer) is not None:
        trial.attempt(_with_layer(trial.best, layer))
    suspects = _requests(trial.best)[:_MOST_TRIED_ALONE]
    if trial.failure.step is not None and trial.failure.row is not None:
        suspects = [trial.best.steps[trial.failure.step].rows[trial.failure.row].request]
    trial.first_of(_with_requests(trial.best, {each}) for each in suspects)


def _with_layer(scenario: Scenario, id: int) -> Scenario:
    return replace(scenario, layers=(layer_by_id(scenario, id),))


def _requests(scenario: Scenario) -> list[int | None]:
    return list(dict.fromkeys(row.request for row in edits.all_rows(scenario)))


def _with_requests(scenario: Scenario, requests: Collection[int | None]) -> Scenario:
    return edits.keep_rows(scenario, lambda row: row.request in requests)


def first_rows(step: Step, count: int) -> Step:
    return replace(step, rows=step.rows[:count])


def drop_all(trial: Trial, field: str) -> None:
    """The steps or the layers that the failure can do without."""
    drop_chunks(
        lambda: getattr(trial.best, field),
        lambda kept: trial.attempt(replace(trial.best, **{field: tuple(kept)})),
    )


def drop_parts(trial: Trial) -> None:
    drop_all(trial, "steps")
    drop_all(trial, "layers")
    if len(trial.best.steps) > 1:
        drop_chunks(
            lambda: _requests(trial.best),
            lambda kept: trial.attempt(_with_requests(trial.best, set(kept))),
        )
    if len(trial.best.steps) > MANY:
        simplify_most(trial, edits.map_steps, partial(first_rows, count=1))
    batches = [index for index, step in enumerate(trial.best.steps) if len(step.rows) > 1]
    for index in some(batches[::-1]):
        _drop_rows(trial, index)


def _drop_rows(trial: Trial, index: int) -> None:
    steps = len(trial.best.steps)

    def rows() -> tuple[Row, ...]:
        return trial.best.steps[index].rows if len(trial.best.steps) == steps else ()

    def with_rows(kept: list[Row]) -> bool:
        step = replace(trial.best.steps[index], rows=tuple(kept))
        return trial.attempt(edits.with_step(trial.best, index, step))

    drop_chunks(rows, with_rows)


def make_padding_live(trial: Trial) -> None:
    """Otherwise a failure that only counts rows would seem to need padding."""
    taken = set(_requests(trial.best))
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
    alone = _with_requests(start, {shortest.request})
    if shortest.kv_len < by_length[-1].kv_len and alone != start:
        trial.attempt(replace(alone, spare_context=start.spare_context + by_length[-1].kv_len))


def tighten_buckets(trial: Trial) -> None:
    simplify_most(trial, edits.map_steps, eager)
    for number in some(list(range(len(buckets(trial.best))))):
        for field in ("rows", "max_q_len", "tokens"):
            if number < len(buckets(trial.best)):
                _lower_bucket(trial, number, field)


def _lower_bucket(trial: Trial, number: int, field: str) -> None:
    bucket = buckets(trial.best)[number]
    replays = [step for step in trial.best.steps if step.bucket == bucket]
    least = {
        "rows": 1,
        "max_q_len": max(row.q_len for step in replays for row in step.rows),
        "tokens": max(query_tokens(step.rows) for step in replays),
    }

    def resized(scenario: Scenario, size: int) -> Scenario:
        smaller = replace(bucket, **{field: size})
        return edits.map_steps(
            scenario,
            lambda e: (
                Step(rows=e.rows[: smaller.rows], bucket=smaller) if e.bucket == bucket else e
            ),
        )

    trial.lower(resized, getattr(bucket, field), least[field])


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
    gaps = edits.block_gaps(trial.best, index)

    def with_gap(scenario: Scenario, gap: int) -> Scenario:
        return edits.with_block_gaps(scenario, index, [*gaps[:place], gap, *gaps[place + 1 :]])

    trial.lower(with_gap, gaps[place], least=0)


def renumber_requests(trial: Trial) -> None:
    live = (request for request in _requests(trial.best) if request is not None)
    numbers: dict[int | None, int] = {request: number for number, request in enumerate(live)}
    trial.attempt(edits.map_rows(trial.best, lambda r: replace(r, request=numbers.get(r.request))))
