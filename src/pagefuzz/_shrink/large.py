"""Bulk edits, for more steps, rows or layers than can be tried one by one."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from pagefuzz._shrink.chunks import simplify_most
from pagefuzz._shrink.numbers import capped, even_out_queries, merge_rows, shorten_all_rows
from pagefuzz._shrink.regular import regular_histories
from pagefuzz._shrink.structure import drop_all, first_rows, isolate_failure
from pagefuzz._shrink.trial import MANY, Trial, is_large
from pagefuzz.scenario import Layer, Row, Step
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import cached_layers, ceil_div, live_rows, query_tokens
from pagefuzz.scenario._simple import usual_heads


def thin_out(trial: Trial) -> None:
    """Makes each run cheap, finds how many of each thing it takes, and makes those alike."""
    if not is_large(trial.best):
        return
    guesses = regular_histories(trial.best, trial.supports)
    if len(trial.best.steps) > MANY and trial.first_of(guesses):
        isolate_failure(trial)
    counts = (1, 1 + (trial.failure.row or 0))
    trial.first_of(edits.map_steps(trial.best, partial(first_rows, count=n)) for n in counts)
    trial.attempt(replace(trial.best, layers=tuple(cached_layers(trial.best)[:1])))
    start, step, row = trial.best, trial.failure.step, trial.failure.row
    if not trial.attempt(edits.map_rows(start, _one_token)) and None not in (step, row):
        spared = start.steps[step or 0].rows[row or 0].request
        trial.attempt(edits.map_rows(start, lambda e: e if e.request == spared else _one_token(e)))
    heads = usual_heads(trial.supports)
    trial.attempt(
        edits.map_layers(trial.best, lambda e: edits.with_heads(e, *heads) if e.kv_heads else e)
    )
    _thin_steps(trial)
    _thin_layers(trial)
    _thin_rows(trial)


def _one_token(row: Row) -> Row:
    return capped(row, q_len=1, kv_len=1)


def _thin_steps(trial: Trial) -> None:
    drop_all(trial, "steps")
    steps = trial.best.steps
    if len(steps) > MANY:
        least = min(steps, key=lambda step: sum(row.q_len + row.kv_len for row in step.rows))
        simplify_most(trial, edits.map_steps, lambda _: least)


def _thin_layers(trial: Trial) -> None:
    drop_all(trial, "layers")
    least = min(cached_layers(trial.best), key=lambda layer: layer.q_heads * layer.head_dim)

    def alike(layer: Layer) -> Layer:
        return replace(least, id=layer.id, shares_cache=None)

    if len(trial.best.layers) > MANY:
        simplify_most(trial, edits.map_layers, alike)


def _thin_rows(trial: Trial) -> None:
    def lower_rows(keep: Callable[[Step, int], Step]) -> None:
        most = edits.most_rows(trial.best)
        trial.lower(lambda s, count: edits.map_steps(s, lambda step: keep(step, count)), most)

    merge_rows(trial)
    even_out_queries(trial)
    lower_rows(first_rows)
    lower_rows(_longest_rows)
    shorten_all_rows(trial)
    if edits.most_rows(trial.best) > MANY:
        trial.attempt(edits.map_steps(trial.best, _average_rows))


def _longest_rows(step: Step, count: int) -> Step:
    places = sorted(range(len(step.rows)), key=lambda place: -step.rows[place].kv_len)
    return replace(step, rows=tuple(step.rows[place] for place in sorted(places[:count])))


def _average_rows(step: Step) -> Step:
    """Keeps the step's tokens and keys."""
    live = live_rows(step)
    q_len = ceil_div(query_tokens(live), len(live))
    kv_len = ceil_div(sum(row.kv_len for row in live), len(live))
    rows = (
        row if row.is_padding else replace(row, q_len=q_len, kv_len=kv_len) for row in step.rows
    )
    return replace(step, rows=tuple(rows))


def shorten_bystanders(trial: Trial) -> None:
    """Most rows of a large case are there only to be counted, or can be like its shortest."""
    if sum(len(step.rows) for step in trial.best.steps) > MANY:
        simplify_most(trial, edits.map_rows, _one_token)
        simplify_most(trial, edits.map_rows, lambda row: capped(row, kv_len=max(1, row.q_len)))
        live = (row for row in edits.all_rows(trial.best) if not row.is_padding)
        kv_len, q_len = min((row.kv_len, row.q_len) for row in live)
        simplify_most(trial, edits.map_rows, lambda row: capped(row, q_len=q_len, kv_len=kv_len))
