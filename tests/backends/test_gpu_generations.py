"""An adapter declares no number format that its library refuses on the GPU at hand."""

import pytest
from absent_libraries import stand_ins  # noqa: F401

from pagefuzz.backends._loading import load

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@pytest.fixture
def declared(stand_ins, monkeypatch):  # noqa: F811
    pytest.importorskip("triton")

    def declared(backend, capability):
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        monkeypatch.setattr("torch.version.hip", None)
        return load(backend).supports

    return declared


@pytest.mark.parametrize(
    ("backend", "capability", "cache_dtypes"),
    [
        ("vllm-triton", (8, 6), set()),
        ("vllm-triton", (8, 9), {E4M3}),
        ("vllm-engine", (8, 0), set()),
        ("vllm-engine", (12, 0), {E4M3, E5M2}),
        ("sglang-extend", (8, 0), {E5M2}),
        ("sglang-decode", (9, 0), {E4M3, E5M2}),
    ],
)
def test_e4m3_needs_ada(declared, backend, capability, cache_dtypes):
    assert set(declared(backend, capability).cache_dtypes) == cache_dtypes


@pytest.mark.parametrize("backend", ["vllm-engine", "sglang-decode", "flashinfer-prefill-fa2"])
@pytest.mark.parametrize(("capability", "has_bfloat16"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_needs_ampere(declared, backend, capability, has_bfloat16):
    assert ("bfloat16" in declared(backend, capability).dtypes) == has_bfloat16
