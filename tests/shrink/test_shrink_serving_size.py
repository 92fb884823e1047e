"""Failures that need a count shrink to it in few runs, and what remains is regular."""

import math
from collections import Counter
from itertools import count, pairwise
from random import Random

import pytest
from building import eager, layer, pool, replay, row, scenario
from culprits import shrunk
from sampling import EVERYTHING

from pagefuzz._shrink.shrink import shrink as run_passes
from pagefuzz._shrink.trial import OutOfTime, Trial
from pagefuzz._store.fixture import Fixture, save_fixture
from pagefuzz._verdict import Failure
from pagefuzz.scenario._geometry import ceil_div, live_rows, query_tokens

PAGE_SIZE = 64


def served(steps=1, rows=4, keys=(20, 200), queries=(1,), layers=2, kv_heads=2):
    """Requests come and go, on shuffled pages. Steps that only decode replay a graph."""
    rng, ids, running, history = Random(0), count(), {}, []
    free = rng.sample(range(1, 2**15), 2**15 - 1)
    for _ in range(steps):
        running = {request: state for request, state in running.items() if rng.random() > 0.02}
        batch = []
        for request in [*running, *(next(ids) for _ in range(rows - len(running)))]:
            q_len = 1 if request in running else rng.choice(queries)
            kv_len, pages = running.get(request) or (rng.randint(*keys), [])
            kv_len += q_len
            pages = pages + [free.pop() for _ in range(ceil_div(kv_len, PAGE_SIZE) - len(pages))]
            running[request] = kv_len, pages
            batch.append(row(request, q_len, kv_len, pages))
        history.append((replay if query_tokens(batch) == rows else eager)(*batch))
    model = [
        layer(id=n, q_heads=4 * kv_heads, kv_heads=kv_heads, window=None if n % 3 else 128)
        for n in range(layers)
    ]
    return scenario(*history, layers=model, pools=[pool(PAGE_SIZE, 2**15)], nan_tails=True)


@pytest.fixture(params=["placed", "crash"])
def shrink(request):
    """`holds(scenario, index)` says whether that step fails."""

    def run(start, holds, most_runs):
        runs = count()

        def culprit(case):
            next(runs)
            step = next((at for at in range(len(case.steps)) if holds(case, at)), None)
            if step is not None and request.param == "placed":
                return Failure(check="output", message="wrong", step=step, layer=case.layers[-1].id)
            return None if step is None else Failure(check="crash", message="died")

        best, needs = shrunk(culprit, start)
        assert next(runs) <= most_runs
        return best, needs

    return run


def lengths(step):
    return [(each.q_len, each.kv_len) for each in step.rows]


def test_the_257th_step(shrink):
    best, needs = shrink(served(steps=600, queries=(1, 30)), lambda _, at: at == 256, 70)
    assert (best.steps, len(best.layers), needs) == ((eager(row(0, 1, 1, [1])),) * 257, 1, set())


def test_the_100th_replay_and_a_prefill_after_it(shrink):
    def holds(case, at):
        is_prefill = query_tokens(case.steps[at].rows) > 20 and not case.steps[at].bucket
        return is_prefill and sum(bool(step.bucket) for step in case.steps[:at]) >= 100

    best, needs = shrink(served(steps=300, queries=(1, 30)), holds, 200)
    assert best.steps[:-1] == (replay(row(0, 1, 1, [1])),) * 100
    assert lengths(best.steps[-1]) == [(21, 21)]
    assert needs == {"a graph replay", "several queries in a row"}


def test_a_request_that_decodes_for_60_steps(shrink):
    def holds(case, at):
        steps = case.steps[max(0, at - 59) : at + 1]
        starts = ({(e.request, e.kv_len - n) for e in live_rows(s)} for n, s in enumerate(steps))
        return at >= 59 and set.intersection(*starts)

    best, needs = shrink(served(steps=200), holds, 190)
    assert ([*map(lengths, best.steps)], needs) == ([[(1, n)] for n in range(1, 61)], set())


def changes(steps, of):
    return sum(of(one) != of(other) for one, other in pairwise(steps))


def arrivals_during_a_stay(steps):
    """The most, of any request in the last step."""
    arrived = list(dict.fromkeys(each.request for step in steps for each in live_rows(step)))
    return len(arrived) - 1 - min(arrived.index(each.request) for each in live_rows(steps[-1]))


COUNTS = {
    "replays": lambda steps: sum(bool(step.bucket) for step in steps) > 256,
    "tokens": lambda steps: sum(query_tokens(live_rows(step)) for step in steps) > 2048,
    "switches": lambda steps: changes(steps, lambda step: bool(step.bucket)) > 32,
    "arrivals": lambda steps: arrivals_during_a_stay(steps) > 8,
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_over_a_long_history_is_readable_after_a_few_runs(tmp_path, name):
    """Each run of such a history takes seconds."""
    start, run = served(steps=600, queries=(1, 30)), []

    def fails(case):
        run.extend(case.steps)
        if len(run) > 8 * len(start.steps):
            raise OutOfTime
        ends = range(1, len(case.steps) + 1)
        end = next((end for end in ends if COUNTS[name](case.steps[:end])), None)
        return end and Failure(check="output", message="", step=end - 1, layer=case.layers[0].id)

    trial = Trial(start, fails(start), EVERYTHING, fails, math.inf)
    run_passes(trial)
    assert save_fixture(Fixture(format=1, scenario=trial.best), tmp_path).stat().st_size < 4000


def test_the_33rd_layer(shrink):
    best, needs = shrink(served(steps=20, layers=128), lambda case, _: len(case.layers) > 32, 65)
    assert best.layers == tuple(layer(id=n, q_heads=1, head_dim=64) for n in range(33))
    assert (best.steps, needs) == ((eager(row(0, 1, 1, [1])),), {"several layers"})


def test_100_rows_of_2000_keys(shrink):
    def holds(case, at):
        return sum(each.kv_len >= 2000 for each in case.steps[at].rows) >= 100

    best, needs = shrink(served(steps=20, rows=250, keys=(100, 4000)), holds, 190)
    rows = (row(n, 1, 2000, range(1 + 125 * n, 126 + 125 * n)) for n in range(100))
    assert (best.steps, needs) == ((eager(*rows),), set())


def test_a_total_of_tokens(shrink):
    start = served(steps=3, rows=200, queries=(1, 1, 1, 40, 700))
    best, needs = shrink(start, lambda case, at: query_tokens(case.steps[at].rows) > 2**14, 250)
    (step,) = best.steps
    assert query_tokens(step.rows) == sum(each.kv_len for each in step.rows) == 2**14 + 1
    assert len(set(lengths(step))) <= 2
    assert needs == {"several queries in a row"}


def test_a_product_of_rows_and_heads(shrink):
    def holds(case, at):
        return len(case.steps[at].rows) * case.layers[-1].q_heads > 4096

    best, needs = shrink(served(steps=20, rows=300, kv_heads=8), holds, 80)
    assert best.steps == (eager(*(row(n, 1, 1, [n + 1]) for n in range(129))),)
    assert (best.layers[0].q_heads, needs) == (32, {"several KV heads", "grouped heads"})


@pytest.mark.parametrize(("rows", "smallest"), [(2, {1: 1, 3: 1}), (70, {1: 1, 3: 1, 2: 68})])
def test_a_ragged_batch_that_adds_up_as_a_uniform_one(shrink, rows, smallest):
    def holds(case, at):
        q_lens = [each.q_len for each in case.steps[at].rows]
        return len(q_lens) >= rows and len(set(q_lens)) > 1 and not sum(q_lens) % len(q_lens)

    rng = Random(0)
    offsets = [rng.randint(0, 30) for _ in range(100)]
    q_lens = rng.sample([40 + sign * each for each in offsets for sign in (1, -1)], 200)
    batch = (row(n, q_len, 100, [n + 1]) for n, q_len in enumerate(q_lens))
    best, needs = shrink(scenario(eager(*batch), pools=[pool(128, 201)]), holds, 135)
    assert Counter(q_len for q_len, _ in lengths(best.steps[0])) == smallest
    assert all(q_len == kv_len for q_len, kv_len in lengths(best.steps[0]))
    assert needs == {"several queries in a row"}


def test_two_steps_far_apart(shrink):
    start = served(steps=600)
    first, last = (start.steps[at].rows[-1].request for at in (50, 500))

    def holds(case, at):
        def has(step, request):
            return any(each.request == request for each in step.rows)

        return has(case.steps[at], last) and any(has(step, first) for step in case.steps[:at])

    best, _ = shrink(start, holds, 100)
    assert [*map(lengths, best.steps)] == [[(1, 1)], [(1, 1)]]


def test_one_long_row_among_many_of_middling_length(shrink):
    def holds(case, at):
        keys = sorted(each.kv_len for each in case.steps[at].rows)
        return len(keys) >= 80 and keys[-80] >= 100 and keys[-1] >= 1500

    best, _ = shrink(served(rows=200, keys=(50, 2000)), holds, 280)
    assert Counter(lengths(best.steps[0])) == {(1, 100): 79, (1, 1500): 1}
