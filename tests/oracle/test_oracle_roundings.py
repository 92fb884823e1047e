"""A correct kernel that rounds as often as XQA does needs `roundings`, and faults still show."""

import pytest
import torch
from building import eager, layer, pool, row, scenario

from pagefuzz import Supports
from pagefuzz._data.inputs import Inputs
from pagefuzz.oracle._batched import arithmetic, evaluate
from pagefuzz.oracle._bound import error_ratio
from pagefuzz.scenario import Data

PAGES, HEAD, CHANNEL, KEYS = range(1, 20), 98, 84, 291
CASE = scenario(
    *(eager(row(0, *lengths, PAGES)) for lengths in ((1, 291), (17, 291), (2, 292))),
    layers=[layer(7, 104, 13, 128, scale=0.11048543456039805)],
    pools=[pool(16, 20)],
    dtype="bfloat16",
    data=Data(seed=3394536707, values="spiky"),
)


def rounded(numbers):
    return numbers.bfloat16().float()


def one_block(logits, v):
    """Two groups of warps take tiles of 64 keys in turn. Gives the output and the weights' sum."""
    top, total, sums, running = logits.max(), 0, [0, 0], [-torch.inf] * 2
    for index, (tile, values) in enumerate(zip(logits.split(64), v.split(64), strict=True)):
        weights = rounded((tile - tile.max()).exp())
        most = running[index % 2] = max(running[index % 2], tile.max())
        rescaled = rounded(weights * rounded((tile.max() - most).exp()))
        sums[index % 2] += rescaled @ values * (most - top).exp()
        total += weights.sum() * (tile.max() - top).exp()
    return rounded(sum(rounded(each / total) for each in sums)), total * top.exp()


def as_xqa(logits, v):
    blocks = [*map(one_block, logits.split(256), v.split(256))]
    total = sum(weight for _, weight in blocks)
    return rounded(sum(rounded(out * weight / total) for out, weight in blocks))


def test_xqa_is_past_four_roundings_and_within_eight_where_a_lost_key_is_not():
    inputs, (attention,) = Inputs(CASE, torch.device("cpu")), CASE.layers
    tokens = inputs.rows.tokens(range(2, 3))
    call = inputs.oracle_call(attention, tokens, inputs.queries(attention, tokens))
    k, v = (
        half[call.page_table[0]].flatten(0, 1)[:KEYS, HEAD // attention.group].float()
        for half in (call.k_cache, call.v_cache)
    )
    logits = k @ call.q[0, HEAD].float() * attention.scale
    out = as_xqa(logits, v)
    # FlashInfer 0.7.8 gave this on an H100.
    assert float(out[CHANNEL]) == pytest.approx(0.0158691, abs=1e-7)

    def worst(out, roundings):
        exact = evaluate(call, Supports(roundings=roundings))
        return error_ratio(out, exact.out[0, HEAD], exact.out_bound[0, HEAD]).max()

    assert worst(out, 8) < 1 < worst(out, 4)
    for lost in logits.topk(8).indices:
        assert worst(as_xqa(logits.index_fill(0, lost, -100), v), 8) > 10


def test_the_bound_of_fp8_is_not_widened():
    declared = Supports(fp8_queries=True, roundings=8)
    layers = (layer(cache_dtype="float8_e4m3fn"), layer())
    assert [arithmetic(each, torch.bfloat16, declared)[1] for each in layers] == [4, 8]
