from unittest import mock

import pytest
import torch
from dense_cases import Case, assert_same, cases, cut_at, random_sequences
from hypothesis import given
from hypothesis import strategies as st
from sampling import seeded
from torch.utils._python_dispatch import TorchDispatchMode

from pagefuzz.oracle import _batched, paged_attention, reference


@seeded(80)
@given(cases())
def test_the_batched_form_equals_the_literal_one(case):
    arguments = case.paged()
    answer = reference(*arguments, **case.options)
    assert_same((answer.out, answer.lse), paged_attention(*arguments, **case.options))


@seeded(60)
@given(cases(), st.sampled_from([1, 64, 300, 2000]))
def test_cutting_rows_into_pieces_changes_neither_answers_nor_bounds(case, elements):
    arguments, options = case.paged(), case.options | {"logit_error": 2**-9, "tanh_error": 2**-11}
    whole = reference(*arguments, **options)
    with cut_at(elements):
        cut = reference(*arguments, **options)
    assert_same(cut[:2], whole[:2])
    torch.testing.assert_close(cut[2:], whole[2:], rtol=1e-4, atol=1e-7, equal_nan=True)


@seeded(40)
@given(cases(), st.booleans())
def test_kv_heads_that_take_turns_change_neither_answers_nor_bounds(case, with_alibi):
    arguments, options = case.paged(), case.options
    if with_alibi:
        options |= {"sinks": None, "alibi": [0.7**head for head in range(arguments[0].shape[1])]}
    together = reference(*arguments, **options)
    with mock.patch.object(_batched, "_ROW_ELEMENTS", 0):
        in_turn = reference(*arguments, **options)
    assert_same(in_turn[:2], together[:2])
    torch.testing.assert_close(in_turn[2:], together[2:], rtol=1e-4, atol=1e-7, equal_nan=True)


class LargestTensor(TorchDispatchMode):
    elements = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("lengths", [[(512, 512)], [(1, 512)] * 40, [(64, 64), (1, 900)] * 5])
def test_no_temporary_grows_with_queries_times_keys(lengths):
    arguments = Case(random_sequences(lengths, 2, 1, 2, 2, torch.float16), 512, 1.0, {}).paged()
    with cut_at(2**14), LargestTensor() as largest:
        reference(*arguments)
    assert 2**10 < largest.elements <= 2**14


def test_strided_arguments_give_the_same_answer_and_are_left_alone():
    sequences = random_sequences([(3, 11), (1, 6)], 4, 2, 8, 8, torch.float64)
    q, k, v, *rest = Case(sequences, 4, 0.3, {}).paged()
    strided = [each.transpose(0, 1).contiguous().transpose(0, 1) for each in (q, k, v)]
    assert_same(reference(*strided, *rest, softcap=2.0), reference(q, k, v, *rest, softcap=2.0))
    assert_same(strided, Case(sequences, 4, 0.3, {}).paged()[:3])
