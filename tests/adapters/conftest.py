import sys
from pathlib import Path

import pytest

from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if Path(vars(sys.modules[name]).get("__file__") or "").is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def host(folder):
    """Loads the source of an adapter in this process."""

    def load(source, name="attention"):
        (folder / "kernel.py").write_text(source)
        return Host(Target(f"kernel.py:{name}", "cpu"))

    return load
