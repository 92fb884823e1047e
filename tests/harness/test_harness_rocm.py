"""A ROCm build of torch, mocked."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pagefuzz._harness import device as devices

GPU = torch.device("cuda")


@pytest.fixture
def rocm(monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-", major=9, minor=0)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=7))


def test_an_amd_gpu_is_not_taken_for_hopper(rocm):
    assert devices.architecture(GPU) == "gfx90a"


def test_a_delay_is_queued_through_hip(rocm, monkeypatch):
    launch = mock.Mock(return_value=0)
    libraries = {
        None: ctypes.CDLL(None),
        torch._C.__file__: SimpleNamespace(hipLaunchHostFunc=launch),
    }
    monkeypatch.setattr(devices, "_library", libraries.__getitem__)
    devices.lag(GPU, 0)
    stream, callback, _ = launch.call_args.args
    assert (stream.value, callback) == (7, libraries[None].usleep)


@pytest.mark.parametrize(
    ("message", "is_out_of_memory"),
    [
        ("HIP error: out of memory", True),
        ("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("HIP error: an illegal memory access was encountered", False),
    ],
)
def test_running_out_of_memory_is_recognised(message, is_out_of_memory):
    assert devices.is_out_of_memory(RuntimeError(message)) == is_out_of_memory
