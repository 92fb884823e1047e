"""Stand-ins for the libraries that need a GPU, so that their adapters can be imported."""

import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from unittest import mock

import pytest

LIBRARIES = (
    "cudnn",
    "cutlass",
    "flash_attn",
    "flash_attn_interface",
    "flashinfer",
    "sglang",
    "vllm",
)
ADAPTER_MODULES = tuple(f"pagefuzz.backends.{name}" for name in ("_gpu", *LIBRARIES))


class StandIns:
    def find_spec(self, name, path, target=None):
        is_library = name.partition(".")[0] in LIBRARIES
        return ModuleSpec(name, self, is_package=True) if is_library else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def newest_version(name):
    is_library = any(library in name.replace("-", "_") for library in LIBRARIES)
    return "99.0" if is_library else version(name)


def take_modules():
    names = [name for name in sys.modules if name.startswith((*LIBRARIES, *ADAPTER_MODULES))]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", newest_version)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(sys, "meta_path", [StandIns(), *sys.meta_path])
    real = take_modules()
    yield
    # Adapters that hold stand-ins must not outlive the test.
    take_modules()
    sys.modules.update(real)
