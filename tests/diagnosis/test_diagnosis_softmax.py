"""Faults between the logits and the weights."""

import math

import pytest
from faulty import PLAIN, always, batch, said

from pagefuzz.scenario import Data


def with_zero_keys(count):
    def remember(logits, row):
        row.sum = logits.exp().sum(-1, keepdim=True)
        return logits

    return {"logits": remember, "weights": lambda p, row: p * row.sum / (row.sum + count)}


def lse_from(formula):
    peaks = []

    def remember(logits, row):
        peaks.append(logits.amax(-1).T)
        return logits

    return {"logits": remember, "lse": lambda lse, _: formula(lse, peaks[-1])}


def first_sink(sinks, row):
    return sinks[:1].repeat(len(sinks))


CASES = {
    "wrong_scale: applied the soft cap before the scale": (
        batch((1, 40), softcap=5.0),
        {"softcap": always(5.0 * 0.125)},
    ),
    "wrong_scale: did not multiply by the soft cap after the tanh": (
        batch((1, 40), softcap=5.0),
        {"logits": lambda logits, row: logits / 5.0},
    ),
    "option_ignored: used the sink of head 0": (
        batch((1, 40), sinks=(3.0, 4.0, 5.0, 6.0)),
        {"sinks": first_sink},
    ),
    "option_ignored: ignored its sink, or used a lighter one": (
        batch((1, 40), sinks=(-30.0, 4.0, 5.0, 6.0)),
        {"sinks": first_sink},
    ),
    "counted_twice: counted its sink twice": (
        batch((1, 40), sinks=(3.0, 4.0, 5.0, 6.0)),
        {"sinks": lambda sinks, row: sinks + math.log(2)},
    ),
    "equal_weights: gave all its keys the same weight": (
        batch((1, 40), data=Data(logit_shift=200.0)),
        {"logits": lambda logits, row: logits.clamp(max=80)},
    ),
    "saw_masked_keys: gave weight to 24 keys of zeros, as if it did not mask its last tile's "
    "logits": (batch((1, 40), data=PLAIN), with_zero_keys(24)),
    "wrong_lse: lacks the largest logit, which was subtracted before the sum": (
        batch((1, 40)),
        lse_from(lambda lse, peak: lse - peak),
    ),
    "wrong_lse: has the log of its sum in base 2": (
        batch((1, 40), data=PLAIN),
        lse_from(lambda lse, peak: peak + (lse - peak).exp().log2()),
    ),
}


@pytest.mark.parametrize("expected", CASES)
def test_sentence(expected):
    scenario, hooks = CASES[expected]
    kind, text = said(scenario, **hooks)
    assert f"{kind}: {text.split(', head ', 1)[1][2:]}" == expected
