"""A diagnosis is true, or there is none."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch
from faulty import PLAIN, SUPPORTS, always, batch, said, verdict_of, without

from pagefuzz.scenario import Data


def noisy(size):
    def add(tensor, row):
        return tensor + size * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))

    return add


def scaled(factor):
    return lambda value, row: value * factor


UNEXPLAINED = {
    "more noise than rounding makes": {"out": noisy(0.02)},
    "garbage": {"out": noisy(100)},
    "noisy logits": {"logits": noisy(0.5)},
    "two faults": {"scale": always(0.2), "keys": without((7, 7))},
    "infinity": {"out": scaled(math.inf)},
    "0/0": {"out": lambda out, row: out * 0 / 0},
    "an offset in the LSE": {"lse": lambda lse, _: lse + 0.3},
    "NaN in the LSE": {"lse": scaled(math.nan)},
}


@pytest.mark.parametrize("name", UNEXPLAINED)
def test_what_no_guess_reproduces_gets_no_diagnosis(name):
    assert said(batch((2, 40), data=PLAIN), **UNEXPLAINED[name]) is None


def test_an_lse_alone_does_not_show_that_hidden_keys_had_a_finite_logit(monkeypatch):
    # Such logits leave the output's bound so wide that any keys would fit.
    monkeypatch.setattr("faulty.SUPPORTS", replace(SUPPORTS, logit_error=2**-8))
    shifted = batch((1, 1), data=Data(logit_shift=-200_000.0), dtype="bfloat16")
    assert said(shifted, lse=scaled(0.3)) is None


def test_slight_noise_is_what_rounded_sums_give():
    assert said(batch((2, 40), data=PLAIN), out=noisy(0.002))[0] == "lost_precision"


def test_a_long_row_tells_noise_from_a_part_with_the_wrong_weight():
    def heavier_tail(weights, row):
        weights = weights * torch.where(row.keys < 150, 1, 1.3)
        return weights / weights.sum(-1, keepdim=True)

    assert said(batch((1, 300), data=PLAIN), out=noisy(0.002))[0] == "lost_precision"
    # Such logits widen the bound too far to show the merge.
    shifted = batch((1, 300), data=Data(queries="plain", logit_shift=12_000.0))
    assert said(shifted, weights=heavier_tail) is None


def test_a_long_row_tells_noise_from_a_few_wrong_keys():
    def misread(keys, row):
        return torch.cat([keys[:60], keys[63:], keys[100:102]])

    assert said(batch((4, 200), data=PLAIN, dtype="bfloat16"), keys=misread) is None


def test_a_lost_key_and_a_large_scale_are_told_apart_only_by_the_lse():
    two_keys = batch((1, 2), q_heads=1, scale=0.02)
    assert said(two_keys, scale=always(1.0)) is None
    assert said(two_keys, scale=always(1.0), lse=scaled(1))[0] == "wrong_scale"


def test_all_the_weight_on_one_of_two_keys_is_not_a_wrong_lookup():
    on_the_first = {"weights": lambda weights, row: 0 * weights + (row.keys == 0), "lse": scaled(1)}
    assert said(batch((1, 2), q_heads=1, page_size=1, data=PLAIN), **on_the_first) is None


def last_dropped(keys, row):
    return keys[:-1] if len(keys) > 1 else keys


FOREIGN = {"read_foreign_slots", "missed_keys"}
# Each fault, the kinds that are true of it, and the layer that it needs.
FAULTS = [
    ({"keys": last_dropped}, {"missed_keys"}, {}),
    ({"keys": lambda keys, row: torch.cat([keys, keys[:1]])}, {"counted_twice"}, {}),
    ({"kv_len": lambda kv_len, row: kv_len + (kv_len % 16 > 0)}, {*FOREIGN, "saw_masked_keys"}, {}),
    ({"pages": lambda pages, row: pages + 1}, FOREIGN, {}),
    ({"window": always(3)}, {"saw_masked_keys", "option_ignored"}, {"window": 2}),
    ({"softcap": always(None)}, {"option_ignored"}, {"softcap": 5.0}),
    ({"scale": always(1.0)}, {"wrong_scale"}, {}),
    ({"scale": scaled(0.7)}, {"wrong_scale"}, {}),
    ({"kv_heads": scaled(0)}, {"wrong_kv_head"}, {"q_heads": 2, "kv_heads": 2}),
    ({"q": lambda q, row: q.flip(1)}, {"wrong_query"}, {"q_heads": 2}),
    ({"logits": noisy(1)}, set(), {}),
    ({"out": noisy(0.2)}, set(), {}),
]


@pytest.mark.parametrize(("hooks", "true_kinds", "layer"), FAULTS)
def test_small_cases_get_no_false_kind(hooks, true_kinds, layer):
    rng, kinds = Random(0), []
    for seed in range(10):
        kv_len = rng.choice((2, 3, 3, 4, 5, 17, 33))
        scenario = batch(
            (rng.choice((1, 1, 2)), kv_len),
            data=Data(seed=seed, queries=rng.choice(("aimed", "aimed", "plain"))),
            dtype=rng.choice(("float16", "bfloat16")),
            **{"q_heads": 1} | layer,
        )
        kinds += [
            each.diagnosis and each.diagnosis.kind
            for each in verdict_of(scenario, **hooks).failures
        ]
    assert kinds
    assert set(kinds) - {None} <= true_kinds
    assert not true_kinds or kinds.count(None) <= len(kinds) / 2


def test_a_very_short_vector_would_fit_anything():
    assert said(batch((1, 40), q_heads=1, head_dim=1), out=noisy(0.1)) is None
