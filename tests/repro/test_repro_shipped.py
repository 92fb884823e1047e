"""Scripts for the shipped adapters, with stand-ins for libraries that need a GPU."""

import ast
import builtins
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from building import layer
from msgspec.structs import replace
from scripting import GRAPHS, ONE_CALL, writer_for

from pagefuzz._repro.needs import ATTEMPTS
from pagefuzz._repro.scopes import bound_names, global_references
from pagefuzz._verdict import Failure
from pagefuzz.backends._registry import registered

LIBRARIES = ("cudnn", "flash_attn", "flashinfer", "sglang", "vllm")
ENTRIES = {
    name: entry
    for name, entry in registered().items()
    if entry.target.startswith("pagefuzz.") and entry.distribution not in ("pagefuzz", "torch")
}
ADAPTER_MODULES = ("pagefuzz.backends.flash", "pagefuzz.backends.sglang", "pagefuzz.backends.vllm")
FP8_CALL = replace(ONE_CALL, layers=(layer(cache_dtype="float8_e4m3fn", alibi=(0.5, 0.25)),))


class StandIns:
    def find_spec(self, name, path, target=None):
        is_library = name.partition(".")[0] in LIBRARIES
        return ModuleSpec(name, self, is_package=True) if is_library else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def take_modules():
    names = [name for name in sys.modules if name.startswith((*LIBRARIES, *ADAPTER_MODULES))]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    monkeypatch.setattr(sys, "meta_path", [StandIns(), *sys.meta_path])
    real = take_modules()
    yield
    # Adapters that hold stand-ins must not outlive the test.
    take_modules()
    sys.modules.update(real)


@pytest.mark.parametrize("spec", ENTRIES)
def test_a_script_defines_every_name_that_it_uses(spec, stand_ins):
    if ENTRIES[spec].target.startswith(ADAPTER_MODULES[1:]):
        pytest.importorskip("triton")
    for case in (FP8_CALL, GRAPHS):
        writer = writer_for(spec, case, Failure(check="output", message="wrong"), device="cuda")
        text = writer.script(ATTEMPTS[0]).text
        tree = ast.parse(text)
        used = {chain[0].id for chain in global_references(tree, ())}
        assert used - bound_names(tree.body) - set(dir(builtins)) == set()
        assert "Supports(" not in text
        assert ("torch.cuda.CUDAGraph()" in text) == (case is GRAPHS)
