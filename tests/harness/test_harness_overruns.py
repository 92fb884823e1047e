"""Canaries behind a backend's own tensors. They are for GPUs, and switched on here for the CPU."""

import ctypes

import pytest
import torch
from offenders import HISTORY, assert_clean, hooked, only_failure, run

from pagefuzz._harness import drive


@pytest.fixture(autouse=True)
def _watch_the_cpu(monkeypatch):
    monkeypatch.setattr(drive, "_WATCHED_DEVICES", ("cpu",))


def store(tensor, index):
    ctypes.c_float.from_address(tensor.data_ptr() + 4 * index).value = 1.0


@torch.library.custom_op("pagefuzz_tests::kernel", mutates_args=(), device_types="cpu")
def kernel(q: torch.Tensor, index: int) -> torch.Tensor:
    lse = torch.empty(2, 3)
    store(lse, index)
    return lse


@pytest.mark.parametrize(
    "write",
    [lambda call, index: store(torch.zeros(2, 3), index), lambda call, i: kernel(call.q, i)],
    ids=["in Python", "inside an operator"],
)
def test_a_write_past_its_own_tensor_is_found_and_one_inside_is_not(write):
    assert_clean(run(hooked(lambda call: write(call, 5))))
    failure = only_failure(run(hooked(lambda call: write(call, 7), step=1, layer_id=3)))
    assert (failure.check, failure.step, failure.layer) == ("guards", 1, 3)
    assert "2 elements past the end of a float32 [2, 3] tensor" in failure.message


def test_a_tensor_may_be_resized():
    assert_clean(run(hooked(lambda call: torch.empty(1).resize_(100).fill_(1))))
    assert_clean(run(hooked(lambda call: torch.ones(100, out=torch.empty(1).resize_(0)))))


def test_compiled_code_still_runs_compiled():
    runs = []

    def compiler(graph, inputs):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    compiled = torch.compile(lambda q: q + 1, backend=compiler)
    assert_clean(run(hooked(lambda call: compiled(call.q))))
    assert len(runs) == len(HISTORY.steps) * len(HISTORY.layers)
