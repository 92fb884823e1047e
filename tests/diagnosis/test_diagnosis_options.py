"""Every option in the table of features, so that a new row is tested with no edit here."""

from functools import partial

import pytest
from faulty import PLAIN, batch, diagnosis_of

from pagefuzz.backends._function import FunctionAdapter
from pagefuzz.oracle import reference
from pagefuzz.scenario._features import OPTIONS

ARGUMENTS = ["q", "k_cache", "v_cache", "page_table", "kv_lens", "q_indptr", "scale"]


def plain_attention(**arguments):
    return reference(**arguments).out.to(arguments["q"].dtype)


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.field)
def test_an_ignored_option_is_named(option):
    scenario = batch((6, 21), data=PLAIN, **option.setting(option.example(4)))
    names = [*ARGUMENTS, *option.needs]
    found = diagnosis_of(partial(FunctionAdapter, plain_attention, names), scenario)
    assert found.kind == "option_ignored"
    assert ("a causal mask" if option.field == "causal" else option.noun) in found.text
