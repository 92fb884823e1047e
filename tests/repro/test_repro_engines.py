"""A script for an engine's own backend, whose class is made at run time."""

from pathlib import Path

import pytest
from interpreting import needs_the_interpreter

from pagefuzz._cli.main import main
from pagefuzz._store.ledger import load_ledger

FOLDER = Path(__file__).parents[2] / "regressions"


@needs_the_interpreter
def test_it_fails_without_pagefuzz_and_its_report_names_the_engine(tmp_path, monkeypatch):
    pytest.importorskip("sglang.version")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    defects = {each.id: each for each in load_ledger(FOLDER).defects}
    fixture, script = defects["sglang-triton-decode-window-short"].fixtures[0], tmp_path / "case.py"
    assert main(["repro", str(FOLDER / fixture), "--output", str(script)]) == 0
    assert "\n- sglang: " in script.with_suffix(".md").read_text()
