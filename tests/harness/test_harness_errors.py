"""Exceptions, refusals and breaches of the protocol."""

import sys
from collections import Counter

import pytest
import torch
from building import replay, row, scenario
from offenders import assert_clean, hooked, offence, only_failure, run, run_function

from pagefuzz import Unsupported
from pagefuzz._verdict import PROTOCOL
from pagefuzz.backends.tiled import Tiled


def raising(error):
    def hook(*arguments):
        raise error

    return hook


def test_an_exception_is_placed_and_traced_to_the_backends_frame():
    failure = offence(raising(ValueError("no such kernel\nsecond line")))
    assert (failure.check, failure.layer) == ("error", 3)
    assert failure.message == "ValueError: no such kernel"
    assert failure.origin == "ValueError in test_harness_errors.py:hook"
    assert "second line" in failure.log
    assert "drive.py" not in failure.log
    assert __file__ not in failure.log


def test_sys_exit_is_an_error_like_any_other():
    assert offence(lambda call: sys.exit(3)).message == "SystemExit: 3"


def test_ctrl_c_is_not_a_finding():
    with pytest.raises(KeyboardInterrupt):
        run(hooked(raising(KeyboardInterrupt())))


def test_an_error_in_the_constructor_or_the_plan_names_no_layer():
    failure = only_failure(run(raising(KeyError(0))))
    assert (failure.step, failure.layer) == (None, None)
    assert failure.message == "KeyError: 0 (while starting)"

    class BadPlan(Tiled):
        def plan(self, batch):
            assert len(batch.rows) == 1
            super().plan(batch)

    failure = only_failure(run(BadPlan))
    assert (failure.check, failure.step, failure.layer) == ("error", 1, None)


@pytest.mark.parametrize(("reason", "shown"), [("no GQA", "no GQA"), ("", "no reason given")])
def test_a_refusal_is_neither_a_failure_nor_a_check(reason, shown):
    history = scenario(replay(row(0, 1, 3, [1])))
    for factory in (raising(Unsupported(reason)), hooked(raising(Unsupported(reason)))):
        verdict = run(factory, history)
        assert (verdict.refusal, verdict.failures, verdict.checked) == (shown, (), False)


def test_a_refusal_does_not_hide_a_wrong_answer_to_an_earlier_step():
    def wrong_then_refusing(call):
        if len(call.batch.rows) > 1:
            raise Unsupported("one row only")
        call.out.zero_()

    failures = run(hooked(wrong_then_refusing)).failures
    assert {(each.check, each.step) for each in failures} == {("output", 0)}


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        # What torch raises when the driver or cuBLAS, not its own allocator, finds the GPU full.
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=["allocator", "driver", "cublas"],
)
def test_running_out_of_memory_once_makes_the_backend_only_a_suspect(error):
    verdict = run(hooked(raising(error)))
    assert (verdict.out_of_memory, verdict.failures, verdict.checked) == (True, (), False)
    assert verdict.suspect.origin.endswith("test_harness_errors.py:hook")


def test_a_refused_allocation_is_a_shortage_whatever_the_library_calls_it(monkeypatch):
    statistics = Counter()
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda: statistics)

    def reworded(*arguments):
        statistics["num_ooms"] += 1
        raise RuntimeError("aten::new_empty API call failed")

    verdict = run(hooked(reworded))
    assert (verdict.out_of_memory, verdict.failures) == (True, ())
    assert verdict.suspect.origin.endswith("reworded")
    assert offence(raising(RuntimeError("in the next scenario"))).check == "error"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            lambda c: c.out.flatten(1),
            "out has shape [4, 64], not [tokens, q_heads, dim] = [4, 4, 16]",
        ),
        (lambda c: c.out.float(), "out has dtype torch.float32, not torch.float16"),
        (lambda c: c.out.to("meta"), "out is on meta, but the inputs are on cpu"),
        (lambda c: c.out.numpy(), "out is a ndarray, not a tensor; return out, or (out, lse)"),
        (lambda c: (c.out, c.lse, None), "out is a tuple, not a tensor"),
        (lambda c: (c.out, c.lse.half()), "lse has dtype torch.float16, not torch.float32"),
        (lambda c: (c.out, c.lse[..., None]), "lse has shape [4, 4, 1], not [tokens, q_heads]"),
    ],
    ids=["shape", "dtype", "device", "type", "triple", "lse dtype", "lse shape"],
)
def test_a_malformed_result_is_a_protocol_mistake(result, message):
    failure = offence(lambda call: setattr(call, "result", result(call)))
    assert (failure.check, failure.origin) == ("error", PROTOCOL)
    assert failure.message.startswith(message)


def test_a_transposed_lse_gets_a_hint():
    factory = hooked(lambda call: setattr(call, "result", (call.out, call.lse.T)), layer_id=3)
    assert only_failure(run(factory)).message.endswith("its first two axes look swapped")


def test_a_function_that_forgets_to_return_is_told_so():
    failure = only_failure(run_function(lambda q: None))
    assert (failure.origin, failure.message[:26]) == (PROTOCOL, "the function returned None")


@pytest.mark.parametrize(
    "result",
    [lambda c: None, lambda c: c.out.clone(), lambda c: (c.out, None), lambda c: [c.out, c.lse]],
    ids=["filled in place", "a new tensor", "no lse", "a list"],
)
def test_each_form_of_result_is_accepted(result):
    assert_clean(run(hooked(lambda call: setattr(call, "result", result(call)))))


def test_a_backend_that_changes_the_default_dtype_is_still_judged_rightly():
    """Engines set it to the model's dtype."""

    class Engine(Tiled):
        def __init__(self, model, cache, limits):
            super().__init__(model, cache, limits)
            torch.set_default_dtype(torch.bfloat16)

    try:
        first, second = (run(Engine, supports=Tiled.supports) for _ in range(2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_clean(second)
    assert first.worst_ratio == second.worst_ratio
