"""What the shrinker may try, and what it concludes from a try."""

import math

import pytest
from building import eager, layer, pool, row, scenario
from culprits import BUSY, anywhere, in_a_call, shrunk
from msgspec.structs import replace
from sampling import EVERY_FEATURE, EVERYTHING, is_small, sample

from pagefuzz import Supports
from pagefuzz._shrink.shrink import shrink
from pagefuzz._shrink.trial import Trial, Untestable
from pagefuzz._verdict import Failure
from pagefuzz.scenario._geometry import cache_elements

LONG = in_a_call(lambda facts: facts["max_kv_len"] > 37)


@pytest.mark.parametrize(
    "narrowing",
    [
        {},
        {"uniform_q_len": True, "max_q_len": 4, "padding": ["dummy_page"], "padding_tokens": False},
        {"page_sizes": [256], "head_dims": [128], "groups": [4, 8], "padding": []},
        {"layouts": ["HND"], "storages": ["fused"], "dtypes": ["bfloat16"], "max_pool_tokens": 512},
    ],
    ids=["anything", "uniform rows", "few sizes", "one layout"],
)
def test_drawn_scenarios_shrink_to_the_threshold_within_the_declaration(narrowing):
    supports = Supports(**EVERY_FEATURE | narrowing)
    for start in sample(supports, 12, keep=lambda drawn: is_small(drawn) and LONG(drawn)):
        best, needs = shrunk(LONG, start, supports)
        lengths = [[(each.q_len, each.kv_len) for each in step.rows] for step in best.steps]
        assert (lengths, len(best.layers), needs) == ([[(1, 38)]], 1, set()), start


def test_a_shrunk_scenario_shrinks_no_further():
    culprit = in_a_call(lambda facts: facts["evicted_pages"] and facts["graph"])
    best, needs = shrunk(culprit)
    assert shrunk(culprit, best) == (best, needs)


def test_out_of_time_keeps_the_failure_and_claims_no_needs():
    trial = Trial(BUSY, LONG(BUSY), EVERYTHING, LONG, deadline=-math.inf)
    assert shrink(trial) == (False, ())
    assert trial.best == BUSY


def test_a_candidate_that_could_not_run_is_not_evidence_of_a_need():
    def refuses_float16(candidate):
        if candidate.dtype == "float16":
            raise Untestable
        return LONG(candidate)

    trial = Trial(BUSY, LONG(BUSY), EVERYTHING, refuses_float16, math.inf)
    assert shrink(trial) == (True, ())
    assert (trial.best.dtype, trial.best.steps[0].rows[0].kv_len) == ("bfloat16", 38)


@pytest.mark.parametrize(("check", "kv_len"), [("output", 3), ("crash", 10)])
def test_other_data_is_tried_when_only_the_aim_may_have_been_lost(check, kv_len):
    def culprit(candidate):
        longest = max(each.kv_len for step in candidate.steps for each in step.rows)
        seen = longest == 10 or (longest >= 3 and candidate.data.queries == "comb")
        return Failure(check=check, message="wrong") if seen else None

    best, _ = shrunk(culprit, scenario(eager(row(0, 1, 10, [1, 2, 3]))))
    assert best.steps[0].rows[0].kv_len == kv_len


def test_an_invalid_or_refused_candidate_is_never_run():
    start, tried = scenario(eager(row(0, 1, 3, [1]))), []
    trial = Trial(
        start, anywhere(bool)(start), Supports(dtypes=["float16"]), tried.append, math.inf
    )
    assert not trial.attempt(replace(start, dtype="bfloat16"))
    assert not trial.attempt(replace(start, steps=()))
    assert not trial.attempt(replace(start, spare_context=-1))
    assert tried == []


def test_a_huge_pool_is_not_multiplied_to_make_its_sizes_plain():
    pages, sizes = 2**25, []

    def elements(candidate):
        return cache_elements(candidate.layers[0], candidate.pools[0])

    def past_4_gib(candidate):
        sizes.append(elements(candidate))
        return Failure(check="cache", message="wrong") if sizes[-1] > 2**31 else None

    start = scenario(
        eager(row(0, 2, 2, [pages]), row(1, 1, 1, [1])),
        layers=[layer(q_heads=1, kv_heads=1, head_dim=16)],
        pools=[pool(page_size=2, pages=pages + 1)],
    )
    best, _ = shrunk(past_4_gib, start)
    assert [each.kv_len for each in best.steps[0].rows] == [1]
    assert max(sizes) <= 1.25 * elements(start)
