"""Large batches shrink in few runs, and rows that matter only in sum become one."""

from building import eager, pool, row, scenario
from culprits import in_a_call, shrunk

from pagefuzz._verdict import Failure
from pagefuzz.scenario._geometry import query_tokens


def crowd(count, q_len=1):
    rows = [row(number, q_len, 5 + number % 9, [number + 1]) for number in range(count)]
    return scenario(eager(*rows), pools=[pool(16, count + 1)])


def lengths(best):
    return [(each.q_len, each.kv_len) for each in best.steps[0].rows]


def test_a_row_count_is_found_in_fewer_runs_than_rows():
    runs = []

    def culprit(candidate):
        runs.append(candidate)
        rows = candidate.steps[0].rows
        if len(rows) > 150 and rows[150].kv_len > 2:
            return Failure(check="output", message="wrong", step=0, layer=0, row=150)
        return None

    best, _ = shrunk(culprit, crowd(220))
    assert lengths(best) == [(1, 1)] * 150 + [(1, 3)]
    assert len(runs) < 100


def test_a_few_rows_are_picked_out_of_a_crowd():
    def culprit(candidate):
        found = {7, 60, 61, 130} <= {each.request for each in candidate.steps[0].rows}
        return Failure(check="crash", message="died") if found else None

    assert lengths(shrunk(culprit, crowd(150))[0]) == [(1, 1)] * 4


def test_a_batch_with_too_many_tokens_becomes_one_row():
    def culprit(candidate):
        too_many = query_tokens(candidate.steps[0].rows) > 30
        return Failure(check="crash", message="died") if too_many else None

    assert lengths(shrunk(culprit, crowd(12, q_len=3))[0]) == [(31, 31)]


def test_rows_that_matter_by_their_number_stay_apart():
    best, _ = shrunk(in_a_call(lambda facts: facts["live_rows"] > 5), crowd(12, q_len=3))
    assert lengths(best) == [(1, 1)] * 6
