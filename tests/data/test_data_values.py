"""A token's values depend on who it is, and on nothing round it."""

import pytest
import torch
from building import eager, layer, pool, row, scenario
from msgspec.structs import replace
from sampling import EVERYTHING, is_small, sample
from scenario_data import calls_of, context_of, seen_by_a_backend

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.tokens import position_of
from pagefuzz.scenario import Data
from pagefuzz.scenario._geometry import live_rows

OURS = row(5, 3, 10, [4, 2, 7])


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def our_context(history, step=-1, index=-1):
    return context_of(seen_by_a_backend(history)[step], index, 10)


@pytest.mark.parametrize(
    "history",
    [
        scenario(eager(row(1, 2, 6, [1, 3]), row(None, 1, 1, [0]), OURS)),
        scenario(eager(row(1, 2, 6, [1, 3])), eager(OURS)),
        scenario(eager(row(5, 7, 7, [4, 2])), eager(OURS)),
        scenario(eager(row(5, 3, 10, [9, 1])), pools=[pool(page_size=8, layout="HND")]),
        scenario(eager(row(1, 6, 6, [2, 4])), eager(OURS)),
    ],
    ids=["other rows", "an earlier step", "its own prefill", "other pages", "pages that were used"],
)
def test_keys_and_values_do_not_depend_on(history):
    assert same(our_context(history), our_context(scenario(eager(OURS))))


@pytest.mark.parametrize("queries", ["aimed", "plain"])
def test_dropping_a_request_leaves_the_queries_of_another_alone(queries):
    fields = {"data": Data(queries=queries), "layers": [layer(q_heads=32)]}
    ours = row(5, 3, 10, [4])
    fields["pools"] = [pool(page_size=256)]
    (both,) = calls_of(scenario(eager(row(1, 2, 6, [1]), ours), **fields))
    (alone,) = calls_of(scenario(eager(ours), **fields))
    unchanged = (both.q[2:] == alone.q).all(-1)
    # A head that is aimed at unowned memory follows whatever lies there.
    assert unchanged.float().mean() > (0.8 if queries == "aimed" else 0.99)


def test_a_shared_page_holds_one_prefix_and_stays_when_its_first_user_has_left():
    first, second = row(1, 1, 6, [4, 3]), row(2, 1, 7, [4, 8])
    calls = seen_by_a_backend(scenario(eager(first, second), eager(row(2, 1, 8, [4, 8]))))
    assert same(context_of(calls[0], 0, 4), context_of(calls[0], 1, 4))
    assert same(context_of(calls[0], 1, 7), context_of(calls[1], 0, 7))


def test_a_page_taken_over_at_the_same_place_is_a_prefix_cache_hit():
    calls = seen_by_a_backend(scenario(eager(row(1, 4, 4, [4])), eager(OURS)))
    assert same(context_of(calls[0], 0, 4), context_of(calls[1], 0, 4))


def test_a_token_that_replaces_a_rejected_draft_differs_from_it():
    steps = [eager(row(0, 3, 7, [1, 2])), eager(row(0, 2, 7, [1, 2])), eager(row(0, 1, 7, [1, 2]))]
    values = [context_of(call, 0, 7)[1] for call in seen_by_a_backend(scenario(*steps))]
    assert torch.equal(values[0][:5], values[1][:5])
    assert torch.equal(values[1][:6], values[2][:6])
    assert len(torch.stack([each[6] for each in values]).unique(dim=0)) == 3


def test_requests_positions_heads_layers_seeds_and_halves_all_differ():
    layers = [layer(id=id, kv_heads=2) for id in (0, 1)]
    history = scenario(eager(row(0, 8, 8, [1, 2]), row(1, 8, 8, [3, 4])), layers=layers)
    calls = [
        calls_of(replace(history, data=Data(seed=seed)), id)[0] for seed in (0, 1) for id in (0, 1)
    ]
    vectors = torch.cat([half.flatten(0, 1) for call in calls for half in (call.k, call.v)])
    assert len(vectors.unique(dim=0)) == len(vectors) == 256


def test_keys_and_values_are_the_same_numbers_in_both_dtypes():
    half, brain = (calls_of(scenario(eager(OURS), dtype=t))[0] for t in ("float16", "bfloat16"))
    assert same((half.k.float(), half.v.float()), (brain.k.float(), brain.v.float()))


@pytest.mark.parametrize("scale", [1e-6, 0.25, 1000.0])
@pytest.mark.parametrize("shift", [-1e6, 0.0, 1e6])
def test_data_at_the_formats_limits_is_finite_in_float16(scale, shift):
    data = Data(gain=1000.0, logit_shift=shift, value_scale=2.0**12)
    (call,) = seen_by_a_backend(scenario(eager(OURS), layers=[layer(scale=scale)], data=data))
    assert all(each.isfinite().all() for each in (call.q, call.k, call.v))


def test_in_drawn_scenarios_each_position_holds_a_token_of_that_position():
    for drawn in sample(EVERYTHING, 60, keep=is_small):
        for index, timeline in enumerate(Inputs(drawn, torch.device("cpu")).timelines):
            size, places = timeline.pool.page_size, timeline.pages.tolist()
            for number, step in enumerate(drawn.steps):
                held = position_of(timeline.tokens_at(number, timeline.slots)).reshape(-1, size)
                for each in live_rows(step):
                    for place, page in enumerate(each.pages[index]):
                        due = list(range(place * size, min(each.kv_len, (place + 1) * size)))
                        assert page < 0 or held[places.index(page), : len(due)].tolist() == due
