"""Answers that are NaN or zeros."""

from functools import partial

import pytest
import torch
from faulty import always, batch, diagnosis_of, said
from msgspec.structs import replace

from pagefuzz.backends._function import FunctionAdapter


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_unwritten_output_is_not_taken_for_a_leak(dtype):
    with_nans = replace(batch((1, 40), dtype=dtype), nan_tails=True)
    assert said(with_nans, out=always(None)) == (
        "unwritten",
        "row 0, head 0 left its output unwritten",
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_nan_that_was_computed_is_not_taken_for_an_unwritten_output(dtype):
    def diagnosed(attention):
        return diagnosis_of(partial(FunctionAdapter, attention, ["q"]), batch((1, 4), dtype=dtype))

    assert diagnosed(lambda q: torch.empty_like(q)).kind == "unwritten"
    assert diagnosed(lambda q: (q.float() * 0 / 0).abs().to(q.dtype)) is None


def test_unwritten_channels():
    assert said(batch((1, 40), head_dim=72), out=lambda out, row: out[..., :64]) == (
        "unwritten",
        "row 0, head 0 left channels 64 to 71 unwritten",
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_leak_from_the_tail(dtype):
    with_nans = replace(batch((1, 40), dtype=dtype), nan_tails=True)
    assert said(with_nans, kv_len=always(48)) == (
        "nan_leak",
        "row 0, head 0 returned NaN, which is not in its own keys "
        "but is in the tail of its last page",
    )


def test_nan_in_a_row_with_no_tail_is_no_leak_from_tails():
    with_nans = replace(batch((1, 40), (1, 48), dtype="bfloat16"), nan_tails=True)
    assert said(with_nans, out=lambda out, row: out * 0 / 0) is None


def test_zeros():
    assert said(batch((1, 40), q_heads=1), out=lambda out, row: out * 0) == (
        "missed_keys",
        "row 0, head 0 returned only zeros, as if it saw no key or was skipped",
    )
