"""`clears_tail` excuses writes past a row's context in its own last page, and nothing else."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from building import eager, row, scenario
from offenders import assert_clean, hooked, only_failure, run
from sampling import EVERYTHING, is_small, sample

from pagefuzz.backends.tiled import Tiled

DECLARED = replace(EVERYTHING, clears_tail=True)


def clear_tails(call, start=0):
    size = call.cache.k.shape[1]
    for each in call.batch.rows:
        if not each.is_padding and (used := each.kv_len % size):
            for half in call.cache:
                half[each.pages[call.layer.pool][-1], used + start :] = 0


def test_undeclared_it_is_a_finding_that_names_the_declaration():
    failure = only_failure(run(hooked(clear_tails)))
    assert failure.check == "cache"
    assert failure.message.endswith("declare clears_tail=True")


def test_declared_it_is_clean_with_every_call_judged():
    class Clearing(Tiled):
        def plan(self, batch):
            super().plan(batch)
            for layer in self.layers:
                clear_tails(SimpleNamespace(batch=batch, layer=layer, cache=self.cache[layer.id]))

        def __init__(self, model, cache, limits):
            super().__init__(model, cache, limits)
            self.layers = [layer for layer in model.layers if layer.kv_heads]

    supports = replace(Tiled.supports, clears_tail=True)
    for drawn in sample(Tiled.supports, 40, keep=is_small):
        verdict = run(Clearing, drawn, supports)
        assert_clean(verdict)
        assert verdict.calls == len(drawn.steps) * sum(bool(e.kv_heads) for e in drawn.layers)


@pytest.mark.parametrize("opt_in", [None, "repeat", "batch-invariance"])
def test_a_later_step_may_read_tokens_that_lay_in_a_tail(opt_in):
    """Request 0 goes back to 5 tokens, and request 1 then finds positions 5 to 7 in its page."""
    steps = (
        eager(row(0, 8, 8, [1, 2])),
        eager(row(0, 1, 5, [1, 2])),
        eager(row(1, 1, 9, [1, 2, 3])),
    )
    assert_clean(run(hooked(clear_tails), scenario(*steps, opt_in=opt_in), DECLARED))


def test_nan_tails_are_nan_again_at_the_next_step():
    seen = []

    def look_and_clear(call):
        seen.append(bool(call.cache.v[1, 3].isnan().all()))
        clear_tails(call)

    history = scenario(eager(row(0, 1, 1, [1])), eager(row(0, 1, 2, [1])), nan_tails=True)
    assert_clean(run(hooked(look_and_clear), history, DECLARED))
    assert seen == [True, True]


@pytest.mark.parametrize(
    "stray",
    [
        lambda call: clear_tails(call, start=-1),
        lambda call: call.cache.v[7, 3].zero_(),
        lambda call: call.cache.k[2, 3].zero_(),
    ],
    ids=["its newest token", "a free page", "the tail of a request that sits out"],
)
@pytest.mark.parametrize("supports", [EVERYTHING, DECLARED], ids=["undeclared", "declared"])
def test_a_write_anywhere_else_is_a_finding_that_suggests_nothing(stray, supports):
    history = scenario(eager(row(0, 1, 6, [1, 2])), eager(row(1, 1, 2, [3])))
    failure = only_failure(run(hooked(stray, step=1), history, supports))
    assert (failure.check, failure.step) == ("cache", 1)
    assert "clears_tail" not in failure.message


def test_a_wrong_output_is_still_found():
    def clear_and_spoil(call):
        clear_tails(call)
        call.out.fill_(torch.nan)

    assert {each.check for each in run(hooked(clear_and_spoil), supports=DECLARED).failures} == {
        "output"
    }
