"""A library that is absent is a skip. One that is there and does not import is an error."""

import importlib.machinery
import sys
from dataclasses import replace

import pytest

from pagefuzz._errors import UsageError
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz.backends import _registry

EXTENSION = importlib.machinery.EXTENSION_SUFFIXES[0]
METADATA = {"acme-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n"}
WORKING = {"acme_lib/__init__.py": "", "acme_lib/kernels.py": "def attention(q): ..."}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads a shipped adapter for a library that consists of the given files."""

    def start(files, **needs):
        adapter = {"acme_adapter.py": "from acme_lib.kernels import attention"}
        for name, text in (files | adapter).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        entry = _registry.Entry("acme_adapter:attention", "acme", "acme_lib", "pip install acme")
        monkeypatch.setitem(_registry._SHIPPED, "acme", replace(entry, **needs))
        monkeypatch.syspath_prepend(tmp_path)
        return Host(Target("acme", "cpu"))

    yield start
    for name in [name for name in sys.modules if name.startswith(("acme_lib", "acme_adapter"))]:
        del sys.modules[name]


@pytest.mark.parametrize("files", [{}, {"acme_lib/other.py": ""}], ids=["nothing", "bare folder"])
def test_an_absent_library_is_a_skip(start, files):
    with pytest.raises(Unavailable, match=r"acme is not installed \(pip install acme\)"):
        start(files)


@pytest.mark.parametrize("metadata", [METADATA, {}], ids=["installed", "checkout"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "No module named 'acme_lib.kernels'"),
        ({"acme_lib/kernels.py": ""}, "cannot import name 'attention'"),
        ({"acme_lib/kernels.py": "import acme_needs"}, "No module named 'acme_needs'"),
        ({f"acme_lib/kernels{EXTENSION}": "truncated"}, f"ImportError: .*{EXTENSION}"),
    ],
    ids=["module", "name", "dependency", "shared object"],
)
def test_a_library_that_does_not_import_is_an_error(start, metadata, files, cause):
    with pytest.raises(UsageError, match=f"(?s)acme could not be imported.*{cause}"):
        start(metadata | {"acme_lib/__init__.py": ""} | files)


def test_an_installed_library_whose_files_are_gone_is_an_error(start):
    with pytest.raises(UsageError, match="No module named 'acme_lib'"):
        start(METADATA)


def test_a_release_older_than_the_adapter_declares_is_a_skip_even_if_it_lacks_the_module(start):
    with pytest.raises(Unavailable, match=r"needs version 2 of its library, and 1\.0 is here"):
        start(METADATA | {"acme_lib/__init__.py": ""}, least_version="2")


@pytest.mark.parametrize(("metadata", "version"), [(METADATA, "1.0"), ({}, None)])
def test_a_working_library_loads(start, metadata, version):
    assert start(metadata | WORKING).info.version == version


@pytest.mark.parametrize(
    ("backend", "architecture", "reason"),
    [
        ("fa2-varlen", "sm75", "it needs sm80 or later, not sm75"),
        ("fa2-varlen", "sm120", None),
        ("fa2-varlen", "gfx942", None),
        ("fa3", "gfx90a", "it needs sm90, not gfx90a"),
        ("fa3", "sm90", None),
    ],
)
def test_a_gpu_that_the_library_does_not_serve_is_a_skip(
    monkeypatch, backend, architecture, reason
):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert _registry.why_unavailable(_registry.registered()[backend], architecture) == reason


FA2 = ["flash_attn/__init__.py", "flash_attn/cute/__init__.py"]
FA4 = ["flash_attn/cute/__init__.py", "flash_attn/cute/paged_kv.py"]
VLLM = ["vllm/__init__.py", "vllm/vllm_flash_attn/__init__.py"]


@pytest.mark.parametrize(
    ("files", "available"),
    [
        (FA2, {"fa2-varlen"}),
        (FA4, {"fa4"}),
        (FA2 + FA4, {"fa2-varlen", "fa4"}),
        (["flash_attn_interface.py"], {"fa3-upstream"}),
        (VLLM, {"fa3"}),
        ([*VLLM, f"vllm/vllm_flash_attn/_vllm_fa2_C{EXTENSION}"], {"fa3", "vllm-fa2"}),
    ],
)
def test_builds_of_flash_attention_are_told_apart(tmp_path, monkeypatch, files, available):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("raise ImportError")
    entries = _registry.registered()
    with monkeypatch.context() as alone:
        alone.setattr(sys, "path", [str(tmp_path)])
        for library in ("flash_attn", "flash_attn_interface", "vllm"):
            alone.delitem(sys.modules, library, raising=False)
        names = ("fa2-varlen", "vllm-fa2", "fa3", "fa3-upstream", "fa4")
        found = {name for name in names if not _registry.why_unavailable(entries[name], "sm90")}
    assert found == available
