"""Every option in the table of features, so that a new row is tested with no edit here."""

import numpy as np
import pytest
import torch
from dense_cases import Case, assert_same, random_sequences

from pagefuzz.oracle import paged_attention, reference
from pagefuzz.oracle._call import Call
from pagefuzz.oracle._visibility import key_range, visible
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import OPTIONS

each_option = pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.field)


def arguments(lengths, **options):
    return Case(random_sequences(lengths, 4, 2, 8, 8, torch.float16), 4, 0.3, options).paged()


def layer_with(**options):
    return Layer(id=0, q_heads=4, kv_heads=2, head_dim=8, scale=0.3, **options)


@each_option
@pytest.mark.parametrize("causal", [True, False])
def test_both_oracles_apply_it_alike(option, causal):
    options = {"causal": causal} | option.setting(option.example(4))
    given = arguments([(7, 7), (1, 30), (5, 18)])
    answer = reference(*given, **options)
    assert_same(answer[:2], paged_attention(*given, **options))
    assert not torch.allclose(answer.out, reference(*given).out)


@each_option
def test_only_keys_that_a_query_sees_are_gathered(option, monkeypatch):
    options, gathered, gather = option.setting(option.example(4)), set(), Call.gather

    def spy(call, rows, keys):
        gathered.update(keys.flatten().tolist())
        return gather(call, rows, keys)

    monkeypatch.setattr(Call, "gather", spy)
    reference(*arguments([(3, 50)]), **options)
    seen = visible(layer_with(**options), np.arange(47, 50)[:, None], np.arange(50), 50)
    assert gathered == set(np.flatnonzero(seen.any(0)))


@each_option
def test_edges_never_fall_and_hold_the_query(option):
    layer, positions = layer_with(**option.setting(option.example(4))), np.arange(20)
    first, last = key_range(layer, positions, 20)
    assert (np.diff([first, last]) >= 0).all()
    assert ((first >= 0) & (first <= positions) & (positions <= last) & (last < 20)).all()
    in_torch = key_range(layer, torch.from_numpy(positions), 20)
    assert [each.tolist() for each in in_torch] == [first.tolist(), last.tolist()]
