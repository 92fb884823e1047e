"""Faults that take the right keys, and compute the wrong thing from them."""

import math

import pytest
import torch
from faulty import PLAIN, always, batch, said


def rolled(axis):
    return lambda tensor, row: tensor.roll(1, axis)


def averaged(size):
    def weigh(weights, row):
        parts = [part / part.sum(-1, keepdim=True) for part in weights.split(size, -1)]
        return torch.cat(parts, -1) / len(parts)

    return weigh


def as_nhd(cache, row):
    return cache.transpose(1, 2).reshape(cache.shape)


SWAPPED = {"k_cache": lambda _, row: row.call.v_cache, "v_cache": lambda _, row: row.call.k_cache}
CASES = {
    "option_ignored: row 0, head 0 ignored the soft cap": (
        batch((1, 40), softcap=5.0),
        {"softcap": always(None)},
    ),
    "option_ignored: row 0, head 3 ignored its sink": (
        batch((1, 40), sinks=(3.0, 4.0, 5.0, 6.0)),
        {"sinks": always(None)},
    ),
    "wrong_kv_head: row 0, head 2 read KV head 0, not 1": (
        batch((1, 40), kv_heads=2),
        {"kv_heads": always(torch.arange(4) % 2)},
    ),
    "wrong_query: row 0, head 0 used the query of row 0, head 3": (
        batch((1, 40)),
        {"q": rolled(1)},
    ),
    "wrong_query: row 0, query 2, head 0 returned the answer for row 0, query 1, head 0": (
        batch((3, 40), kv_heads=2),
        {"out": rolled(0)},
    ),
    "wrong_scale: row 0, head 1 used a scale of 0.125 (1/√64), not 0.3": (
        batch((1, 40), scale=0.3),
        {"scale": always(0.125)},
    ),
    "wrong_scale: row 0, head 3 used a scale of about 0.15, not 0.125": (
        batch((1, 40)),
        {"scale": always(0.15)},
    ),
    "wrong_merge: row 0, head 2 merged positions 0 to 31 and 32 to 39 with the wrong weights": (
        batch((1, 40), data=PLAIN),
        {"weights": averaged(32)},
    ),
    "wrong_merge: row 0, head 2 merged several parts of its context with the wrong weights": (
        batch((1, 64), data=PLAIN),
        {"weights": averaged(16)},
    ),
    "wrong_layout: row 0, head 0 swapped K and V": (batch((1, 40)), SWAPPED),
    "wrong_layout: row 0, head 0 read the cache as if it were NHD, not HND": (
        batch((1, 40), kv_heads=2, pool_fields={"layout": "HND"}),
        {"k_cache": as_nhd, "v_cache": as_nhd},
    ),
    "lse_base_2: the LSE is in base 2": (batch((2, 40)), {"lse": lambda lse, _: lse / math.log(2)}),
    "misplaced_lse: the LSE is laid out as [q_heads, tokens], not [tokens, q_heads]": (
        batch((2, 40)),
        {"lse": lambda lse, _: lse.T.reshape(lse.shape)},
    ),
    "misplaced_lse: row 0, query 1, head 1 has the LSE of row 0, query 0, head 1": (
        batch((2, 40)),
        {"lse": rolled(0)},
    ),
}


@pytest.mark.parametrize("expected", CASES)
def test_sentence(expected):
    scenario, hooks = CASES[expected]
    assert said(scenario, **hooks) == tuple(expected.split(": "))
