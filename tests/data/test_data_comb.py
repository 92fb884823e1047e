"""Under comb queries, each single key of a long row moves some output past the bound."""

import pytest
import torch
from building import eager, layer, pool, row, scenario
from scenario_data import context_of, seen_by_a_backend

from pagefuzz.oracle._bound import bounded
from pagefuzz.scenario import Data


def share_of_keys_that_count(queries, dtype, q_len, heads, kv_len, looked_at=slice(None)):
    pages = range(1, 1 + -(-kv_len // 64))
    history = scenario(
        eager(row(0, q_len, kv_len, pages)),
        layers=[layer(q_heads=heads, head_dim=32)],
        pools=[pool(page_size=64, pages=len(pages) + 1)],
        dtype=dtype,
        data=Data(queries=queries, values="spiky"),
    )
    (call,) = seen_by_a_backend(history)
    k, v = (half[:, 0].double() for half in context_of(call, 0, kv_len - q_len))
    logits = call.q[:, looked_at].flatten(0, 1).double() @ k.T * history.layers[0].scale
    weights, zeros = logits.softmax(-1), logits.new_zeros(len(logits), 1)
    exact = bounded(weights, v, zeros, zeros + kv_len, zeros, getattr(torch, dtype))
    # Losing a key takes its weight from the channel of its spike.
    return (weights > exact.out_bound[:, v.argmax(-1)]).any(0).float().mean()


@pytest.mark.parametrize(
    ("dtype", "q_len", "heads", "kv_len"),
    [("bfloat16", 1, 16, 16_000), ("bfloat16", 8, 4, 30_000), ("float16", 16, 4, 131_072)],
)
def test_nearly_every_key_counts_where_flat_queries_lose_all_of_them(dtype, q_len, heads, kv_len):
    assert share_of_keys_that_count("comb", dtype, q_len, heads, kv_len) > 0.98
    assert share_of_keys_that_count("flat", dtype, q_len, heads, kv_len) == 0


def test_one_head_counts_every_key_given_queries_enough():
    assert share_of_keys_that_count("comb", "bfloat16", 8, 4, 8000, slice(3, 4)) > 0.99
