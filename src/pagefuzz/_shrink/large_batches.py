"""Passes for steps with too many rows to try one by one, or whose rows matter only in sum."""

from collections.abc import Callable

from msgspec.structs import replace

from pagefuzz._shrink.numbers import lower
from pagefuzz._shrink.structure import drop_chunks
from pagefuzz._shrink.trial import MANY_ROWS, Trial
from pagefuzz.scenario import Row, Scenario, Step
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import live_rows, query_tokens

_FEW_ROWS = 4
_LARGEST_MERGED_ROW = 2**25  # queries times keys


def thin_out(trial: Trial) -> None:
    """Makes each run cheap, then finds how many rows it takes."""
    if edits.most_rows(trial.best) <= MANY_ROWS:
        return
    if (row := trial.failure.row) is not None:
        trial.attempt(_first_rows(trial.best, row + 1))
    start, step, row = trial.best, trial.failure.step, trial.failure.row
    spared = [set[int | None]()]
    if step is not None and row is not None:
        spared.append({start.steps[step].rows[row].request})
    trial.first_of(_one_token_each(start, requests) for requests in spared)
    trial.attempt(
        edits.map_layers(trial.best, lambda each: edits.with_heads(each, min(1, each.kv_heads), 1))
    )
    merge_rows(trial)
    start = trial.best
    lower(trial, edits.most_rows(start), 1, lambda count: _first_rows(start, count))


def _first_rows(scenario: Scenario, count: int) -> Scenario:
    return edits.map_steps(scenario, lambda step: replace(step, rows=step.rows[:count]))


def _one_token_each(scenario: Scenario, spared: set[int | None]) -> Scenario:
    def shortened(row: Row) -> Row:
        return replace(row, q_len=min(1, row.q_len), kv_len=min(1, row.kv_len))

    return edits.map_rows(scenario, lambda row: row if row.request in spared else shortened(row))


def shorten_bystanders(trial: Trial) -> None:
    """Most rows of a large batch are there only to be counted."""

    def long_requests() -> list[int | None]:
        rows = edits.all_rows(trial.best)
        return list(dict.fromkeys(row.request for row in rows if row.kv_len > 1))

    if len(long_requests()) > _FEW_ROWS:
        drop_chunks(
            long_requests, lambda kept: trial.attempt(_one_token_each(trial.best, set(kept)))
        )


def merge_rows(trial: Trial) -> None:
    """For a failure that needs so many tokens or keys in a batch, whichever rows hold them."""

    def queries_joined(rows: list[Row]) -> tuple[int, int]:
        tokens = query_tokens(rows)
        return tokens, tokens + max(row.kv_len - row.q_len for row in rows)

    def contexts_joined(rows: list[Row]) -> tuple[int, int]:
        return max(row.q_len for row in rows), sum(row.kv_len for row in rows)

    def merged(lengths: Callable[[list[Row]], tuple[int, int]]) -> Scenario:
        def merge(step: Step) -> Step:
            rows = list(live_rows(step))
            q_len, kv_len = lengths(rows)
            if len(rows) == 1 or q_len * kv_len > _LARGEST_MERGED_ROW:
                return step
            return replace(step, rows=(replace(rows[0], q_len=q_len, kv_len=kv_len),))

        return edits.map_steps(trial.best, merge)

    trial.first_of(map(merged, (queries_joined, contexts_joined)))
