import math

import pytest
import torch
from dense_cases import Case, assert_same, cases, random_sequences
from hypothesis import given
from sampling import seeded

from pagefuzz.oracle import paged_attention


@seeded(80)
@given(cases())
def test_paged_attention_equals_dense_attention(case):
    assert_same(paged_attention(*case.paged(), **case.options), case.dense())


def counting_case(**options):
    """Three queries of zeros on five keys, whose values are one-hot: the output is the weights."""
    sequence = (torch.zeros(3, 1, 4), torch.ones(5, 1, 4), torch.eye(5)[:, None])
    return Case([sequence], page_size=2, scale=1.0, options=options)


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, ["11100", "11110", "11111"]),
        ({"window": 1}, ["00100", "00010", "00001"]),
        ({"window": 2}, ["01100", "00110", "00011"]),
        ({"window": 4}, ["11100", "11110", "01111"]),
        ({"causal": False}, ["11111", "11111", "11111"]),
        ({"causal": False, "window": 2}, ["01111", "00111", "00011"]),
    ],
)
def test_which_keys_each_query_sees(options, seen):
    out, lse = paged_attention(*counting_case(**options).paged(), **options)
    mask = torch.tensor([list(map(int, keys)) for keys in seen], dtype=torch.float64)
    assert_same(out[:, 0], mask / mask.sum(1, keepdim=True))
    assert_same(lse[:, 0], mask.sum(1).log())


def test_a_sink_takes_weight_and_is_neither_scaled_nor_capped():
    *tensors, _ = counting_case().paged()
    out, _ = paged_attention(*tensors, 0.1, softcap=0.5, sinks=[math.log(5)])
    assert out[-1, 0].tolist() == pytest.approx([0.1] * 5)


def test_the_cap_applies_after_the_scale():
    sequence = (torch.full((1, 1, 1), 3.0), torch.full((1, 1, 1), 4.0), torch.ones(1, 1, 1))
    _, lse = paged_attention(*Case([sequence], 1, 0.5, {}).paged(), softcap=5.0)
    assert lse.item() == pytest.approx(5 * math.tanh(6 / 5))


def test_neighbouring_query_heads_share_a_kv_head():
    values = torch.tensor([10.0, 20.0]).view(1, 2, 1)
    out, _ = paged_attention(*Case([(torch.ones(1, 6, 1), values, values)], 1, 1.0, {}).paged())
    assert out.flatten().tolist() == [10, 10, 10, 20, 20, 20]


def test_tokens_with_no_context_and_tokens_past_the_last_row_are_nan():
    sequences = random_sequences([(1, 3), (2, 0), (1, 2)], 2, 1, 4, 4, torch.float16)
    q, *rest = Case(sequences, 2, 1.0, {}).paged()
    out, lse = paged_attention(torch.cat([q, q[:1]]), *rest)
    unanswered = [False, True, True, False, True]
    assert out.isnan().flatten(1).any(1).tolist() == unanswered
    assert lse.isnan().any(1).tolist() == unanswered
