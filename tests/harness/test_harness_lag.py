"""How long a GPU's stream is held up while the host runs ahead."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from pagefuzz._harness import device as devices


@pytest.mark.parametrize(
    ("steps_at", "sleeps"),
    [([0, 1, 3], [12, 1, 2]), ([0, 20, 21], [12, 12, 1])],
    ids=["a host that runs ahead", "a host that waited for the device"],
)
def test_no_step_starts_within_12_ms_of_being_queued(monkeypatch, steps_at, sleeps):
    slept, clock = [], iter(steps_at)
    driver = SimpleNamespace(
        usleep=None, cuLaunchHostFunc=lambda stream, sleep, length: slept.append(length.value)
    )
    monkeypatch.setattr(devices, "_library", lambda name: driver)
    monkeypatch.setattr(devices, "time", SimpleNamespace(monotonic=lambda: 5 + next(clock) / 1e3))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    list(accumulate(steps_at, lambda held, _: devices.lag(torch.device("cuda"), held), initial=0))
    assert slept == pytest.approx([1000 * each for each in sleeps], abs=2)
