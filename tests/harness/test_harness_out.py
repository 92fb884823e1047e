"""`out` is judged whatever else is returned, and so is what is returned."""

import pytest
import torch
from building import eager, replay, row, scenario
from offenders import TWO_LAYERS, assert_clean, run, run_function

from pagefuzz.backends.tiled import Tiled
from pagefuzz.oracle import paged_attention

PADDING = row(None, 1, 1, [0])
ROWS = [(row(0, 2, 6, [5, 2]), PADDING), (row(0, 2, 8, [5, 2]), PADDING)]
EAGER, GRAPHS = (
    scenario(*(step(*rows) for rows in ROWS), layers=TWO_LAYERS) for step in (eager, replay)
)
BOTH = pytest.mark.parametrize("history", [EAGER, GRAPHS], ids=["eager", "graphs"])


def returning_its_own(use_out, spoil=0.0):
    class Own(Tiled):
        def attend(self, layer, q, out):
            right = super().attend(layer, q, torch.empty_like(out))[0]
            use_out(out, right)
            return right + spoil

    return Own


def function_that(use_out):
    def attention(q, out, **core):
        right = paged_attention(q, **core)[0].to(q.dtype)
        use_out(out, right)
        return right

    return attention


def leave(out, right):
    pass


def origins(verdict):
    assert {failure.check for failure in verdict.failures} == {"output"}
    return {failure.origin for failure in verdict.failures}


@BOTH
@pytest.mark.parametrize(
    "use_out",
    [leave, torch.Tensor.copy_, lambda out, right: out[2:].zero_()],
    ids=["untouched", "right", "padding only"],
)
def test_a_class_may_return_its_own_tensor(use_out, history):
    verdict = run(returning_its_own(use_out), history, Tiled.supports)
    assert_clean(verdict)
    assert verdict.calls == 4


@BOTH
@pytest.mark.parametrize(
    "use_out",
    [
        lambda out, right: out.fill_(3),
        lambda out, right: out.fill_(torch.nan),
        lambda out, right: out[1, 0, 0].zero_(),
        lambda out, right: out[:1].copy_(right[:1]),
    ],
    ids=["garbage", "NaN", "one element", "half filled"],
)
def test_a_class_that_spoils_out_fails(use_out, history):
    verdict = run(returning_its_own(use_out), history, Tiled.supports)
    assert origins(verdict) == {"out"}
    assert verdict.failures[0].message.startswith("in `out`, which was not returned, row 0")


@BOTH
@pytest.mark.parametrize("use_out", [leave, torch.Tensor.copy_], ids=["untouched", "right"])
def test_a_wrong_returned_tensor_fails_even_if_out_is_right(use_out, history):
    assert origins(run(returning_its_own(use_out, spoil=1), history, Tiled.supports)) == {None}


def test_a_function_that_names_out_must_fill_it():
    assert_clean(run_function(function_that(torch.Tensor.copy_), EAGER))
    assert origins(run_function(function_that(leave), EAGER)) == {"out"}
    assert origins(run_function(function_that(lambda out, right: out.zero_()), EAGER)) == {"out"}


@pytest.mark.parametrize("fills", [True, False])
def test_so_must_one_in_a_graph(fills):
    def attention(q, v_cache, page_table, out):
        only_value = v_cache[page_table[:, 0], 0].expand_as(q)
        if fills:
            out.copy_(only_value)
        return only_value

    history = scenario(replay(row(0, 1, 1, [3])), replay(row(1, 1, 1, [4])))
    verdict = run_function(attention, history)
    assert (verdict.calls, [each.origin for each in verdict.failures]) == (
        2,
        ["out"] * 2 * (not fills),
    )


@BOTH
def test_one_returned_buffer_may_serve_every_layer(history):
    shared = torch.empty(1000, dtype=torch.float16)

    class Reusing(Tiled):
        def attend(self, layer, q, out):
            return super().attend(layer, q, shared[: out.numel()].view_as(out))

    assert_clean(run(Reusing, history, Tiled.supports))


def test_a_changed_input_is_still_found_beside_a_filled_out():
    class Scribbling(returning_its_own(torch.Tensor.copy_)):
        def attend(self, layer, q, out):
            result = super().attend(layer, q, out)
            q.zero_()
            return result

    assert [each.origin for each in run(Scribbling, EAGER, Tiled.supports).failures] == ["q"]


@BOTH
def test_the_mark_on_out_survives_copies_that_drop_a_nans_bits(history, monkeypatch):
    def as_on_cuda(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            is_float = source.is_floating_point()
            target.copy_(source.masked_fill(source.isnan(), torch.nan) if is_float else source)

    monkeypatch.setattr(torch, "_foreach_copy_", as_on_cuda)
    assert_clean(run(returning_its_own(leave), history, Tiled.supports))
