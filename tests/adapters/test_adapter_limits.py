"""Declared limits on head counts and on logits."""

from itertools import product

import pytest
import torch
from building import eager, layer, pool, row, scenario

from pagefuzz import Supports
from pagefuzz._data.inputs import Inputs
from pagefuzz._worker.warm_ups import warm_ups
from pagefuzz.scenario import Data
from pagefuzz.scenario._logits import largest_logit, within_logits
from pagefuzz.scenario._simple import one_step
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

STEP = eager(row(0, 40, 300, range(1, 20)), row(1, 1, 9, [20]))
LAYERS = [
    layer(q_heads=8, kv_heads=2, head_dim=128),
    layer(head_dim=4, q_heads=16),
    layer(head_dim=64, scale=1.0),
    layer(head_dim=32, cache_dtype="float8_e5m2", k_scale=0.3),
    layer(head_dim=20, v_head_dim=16, latent=True),
]
DATA = [
    *(Data(queries=queries) for queries in ("aimed", "plain", "flat", "comb")),
    Data(gain=100.0),
    Data(logit_shift=-70_000.0),
    Data(gain=4.0, logit_shift=120.0),
]


def case(of_layer, data):
    return scenario(STEP, layers=[of_layer], pools=[pool(16, 22)], data=data, dtype="bfloat16")


def measured_logit(history):
    inputs, (only,) = Inputs(history, torch.device("cpu")), history.layers
    keys = inputs.vectors[0].pair(inputs.timelines[0].log_tokens)[0].double()
    q = inputs.call(0, only).q.double().unflatten(1, (only.kv_heads, -1))
    return only.scale * torch.einsum("qhgd,khd->qhgk", q, keys).abs().max().item()


@pytest.mark.parametrize("limit", [10, 80.0, 50_000])
def test_no_logit_of_a_fitted_scenario_passes_the_limit(limit):
    supports = Supports(
        max_logit=limit, cache_dtypes=["float8_e5m2"], latent_dims=[(20, 16)], sinks=True
    )
    for of_layer, data in product(LAYERS, DATA):
        fitted = within_logits(case(of_layer, data), limit)
        validate(fitted)
        assert refusal(supports, fitted) is None
        assert measured_logit(fitted) <= largest_logit(fitted) <= limit


def test_a_limit_cuts_little_more_than_it_must():
    usual = case(LAYERS[0], Data())
    assert within_logits(usual, 30) is usual
    for data in (Data(gain=100.0), Data(logit_shift=-70_000.0)):
        assert 750 < measured_logit(within_logits(case(LAYERS[0], data), 1000)) <= 1000


def test_a_scenario_past_the_limit_is_refused():
    supports = Supports(max_logit=80, sinks=True)
    assert refusal(supports, case(LAYERS[0], Data(logit_shift=-120.0))).startswith("logits of up")
    sunk = case(layer(sinks=(1.0, 200.0)), Data())
    assert refusal(supports, sunk) == "logits of up to 200"
    assert within_logits(sunk, 80).layers[0].sinks == (1.0, 80)


@pytest.mark.parametrize(
    "declared",
    [
        {"q_heads": [32]},
        {"kv_heads": [4, 8]},
        {"q_heads": [6, 40], "groups": [4, 5]},
        {"q_heads": [16], "head_dims": [], "latent_dims": [(576, 512)]},
        {"max_logit": 10},
    ],
)
def test_the_plainest_case_and_its_warm_up_meet_the_declaration(declared):
    supports = Supports(**declared, compiles_on=["group"])
    plain = one_step(supports)
    ((_, make),) = warm_ups(supports, plain)
    for each in (plain, make()):
        validate(each)
        assert refusal(supports, each) is None


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"q_heads": [6], "kv_heads": [4]}, "no layer meets"),
        ({"kv_heads": [128], "groups": [4]}, "no layer meets"),
        ({"kv_heads": [2], "head_dims": [], "latent_dims": [(576, 512)]}, "no layer meets"),
        ({"max_logit": 1}, "at least 10"),
        ({"max_logit": float("nan")}, "at least 10"),
    ],
)
def test_a_limit_that_nothing_meets_is_an_error(declared, message):
    with pytest.raises(ValueError, match=message):
        Supports(**declared)
