"""`--model` searches each form of a model that the backend takes."""

from itertools import islice

import pytest
from test_model_config import BLOOM, DEEPSEEK, GEMMA_3N

from pagefuzz import Supports
from pagefuzz._errors import UsageError
from pagefuzz._store.model_fit import fit_model
from pagefuzz._store.model_layers import layout_of
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios

PREFILL, DECODE = {"head_dim_pairs": [(192, 128)]}, {"latent_dims": [(576, 512)]}


def drawn(config, supports):
    models = fit_model(layout_of(config).forms, supports, supports).models
    return list(islice(seeded_scenarios("tests", supports, BUDGETS["cpu"], models), 30))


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
    with pytest.raises(UsageError, match="layer 0 has ALiBi"):
        drawn(BLOOM, Supports())
