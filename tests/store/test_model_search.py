"""`--model` searches each form of a model that the backend takes."""

import pytest
from test_model_config import BLOOM, DEEPSEEK, GEMMA_3N

from pagefuzz import Supports
from pagefuzz._errors import UsageError
from pagefuzz._search.sources import _fitting
from pagefuzz._store.model_layers import layout_of
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._feed import feed
from pagefuzz.strategies._scenarios import scenarios_within
from pagefuzz.strategies._sizes import BUDGETS

PREFILL, DECODE = {"head_dim_pairs": [(192, 128)]}, {"latent_dims": [(576, 512)]}


def drawn(config, supports):
    palette, found = _fitting(layout_of(config).forms, supports, supports), []
    strategy = scenarios_within(supports, BUDGETS["cpu"], palette)
    feed(strategy, "tests", lambda each: found.append(each) or len(found) < 30)
    return found


@pytest.mark.parametrize(
    ("config", "declared", "fact", "values"),
    [
        (DEEPSEEK, PREFILL | DECODE, "head_dim", {192, 576}),
        (DEEPSEEK, PREFILL, "head_dim", {192}),
        (DEEPSEEK, DECODE, "latent", {True}),
        (GEMMA_3N, {"window": True, "shared_cache": True}, "shared_cache", {False, True}),
        (GEMMA_3N, {"window": True}, "shared_cache", {False}),
        (BLOOM, {"alibi": True}, "alibi", {True}),
    ],
)
def test_the_forms_that_are_taken_are_drawn(config, declared, fact, values):
    supports = Supports(**declared)
    found = drawn(config, supports)
    for each in found:
        validate(each)
        assert refusal(supports, each) is None
    assert {facts[fact] for each in found for *_, facts in all_call_facts(each)} == values


def test_a_model_with_no_such_form_is_an_error():
    with pytest.raises(UsageError, match="the model has ALiBi"):
        drawn(BLOOM, Supports())
