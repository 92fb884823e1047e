"""Aimed queries put their weight on single keys, however long the context."""

from functools import cache

import pytest
import torch
from building import eager, layer, pool, row, scenario
from scenario_data import context_of, seen_by_a_backend

from pagefuzz.scenario import Data

PAGE_SIZE, HEADS = 48, 128


def one_row(q_len, kv_len, data, **options):
    pages = range(1, 2 + (kv_len - 1) // PAGE_SIZE)
    return scenario(
        eager(row(0, q_len, kv_len, pages)),
        layers=[layer(q_heads=HEADS, head_dim=64, **options)],
        pools=[pool(page_size=PAGE_SIZE, pages=len(pages) + 3)],
        data=data,
        spare_context=PAGE_SIZE,
    )


def logits_of(history, keys):
    """`[queries, heads, keys]`, with no mask."""
    (call,) = seen_by_a_backend(history)
    k, _ = context_of(call, 0, keys)
    return call.q.float() @ k[:, 0].float().T * history.layers[0].scale


@cache
def first_query_logits(q_len, kv_len, window=None, scale=0.125, seeds=2):
    options = {"window": window, "scale": scale}
    histories = [one_row(q_len, kv_len, Data(seed=seed), **options) for seed in range(seeds)]
    return torch.cat([logits_of(history, kv_len + 2)[0] for history in histories])


def heads_on(logits, key, visible):
    """How many heads would give `key` a tenth of their weight or more, if they saw it."""
    keys = sorted({key, *visible})
    return int((logits[:, keys].softmax(-1)[:, keys.index(key)] > 0.1).sum())


@pytest.mark.parametrize(("kv_len", "scale"), [(40, 0.125), (1000, 1.0), (32770, 1 / 64)])
def test_most_heads_put_half_their_weight_on_two_keys(kv_len, scale):
    weights = first_query_logits(1, kv_len, scale=scale)[:, :kv_len].softmax(-1)
    largest = weights.topk(2).values
    assert (largest.sum(-1) > 0.5).float().mean() > 0.5
    # A key that is counted twice shows only where it shares the weight.
    assert (largest[:, 1] > 0.1).float().mean() > 0.1


@pytest.mark.parametrize(
    "key",
    [0, 32769, 32768, 32767, 32736, 32735],
    ids=["first", "last", "after a tile edge", "before it", "after a page edge", "before that"],
)
def test_keys_at_edges_are_aimed_at_in_a_long_context(key):
    assert heads_on(first_query_logits(1, 32770, scale=1 / 64), key, range(32770)) >= 1


@pytest.mark.parametrize(
    "key",
    [693, 992, 692, 993, 1000],
    ids=["first in the window", "its own", "behind the window", "the next", "a decoy in the tail"],
)
def test_both_sides_of_the_mask_are_aimed_at(key):
    assert heads_on(first_query_logits(8, 1000, window=300), key, range(693, 993)) >= 2


def test_plain_queries_spread_their_weight_and_flat_ones_evenly():
    plain = logits_of(one_row(1, 1000, Data(queries="plain")), 1000)
    assert 0.5 < plain.std() < 2
    assert not logits_of(one_row(1, 1000, Data(queries="flat")), 1000).any()


def test_spiky_values_let_flat_weights_count_tokens():
    (call,) = seen_by_a_backend(one_row(1, 500, Data(queries="flat", values="spiky")))
    values = context_of(call, 0, 500)[1][:, 0]
    assert ((values == 1).sum(-1) == 1).all()
    assert ((values.abs() > 0.01).sum(-1) == 1).all()
    assert len(values.argmax(-1).unique()) > 50


@pytest.mark.parametrize("shift", [-200_000.0, -70_000.0, 120.0])
def test_a_shift_moves_every_logit_and_keeps_the_aim(shift):
    logits = logits_of(one_row(1, 200, Data(logit_shift=shift)), 200)[0]
    assert (logits - shift).abs().max() < 50 + abs(shift) / 1000
    assert (logits.softmax(-1).topk(2).values.sum(-1) > 0.5).float().mean() > 0.5


def test_gain_multiplies_the_logits():
    normal, large = (logits_of(one_row(1, 50, Data(gain=gain)), 50) for gain in (1.0, 16.0))
    torch.testing.assert_close(large, 16 * normal, atol=0.01, rtol=0.001)
