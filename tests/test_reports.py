"""The bug reports in docs/reports hold their scripts, and no engine's defect lacks one."""

import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from pagefuzz._repro.markdown import _LONGEST_PASTED
from pagefuzz._store.ledger import load_ledger

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(ROOT.glob("docs/reports/*.py"))
DEFECTS = {each.id: each for each in load_ledger(ROOT / "regressions").defects}


def is_of_an_engine(defect):
    return all("/" in name or name == "vllm-engine" for name in defect.backends)


def test_each_defect_found_in_an_engine_s_backend_has_a_script():
    found = {each.id for each in DEFECTS.values() if is_of_an_engine(each) and each.fixtures}
    assert found
    assert found <= {each.stem for each in SCRIPTS}


def test_each_is_listed_and_holds_its_script():
    listed = re.findall(r"\(reports/([\w-]+)\.py\)", (ROOT / "docs/bug-reports.md").read_text())
    assert {*listed} == {each.stem for each in SCRIPTS}
    for script in SCRIPTS:
        defect = DEFECTS[script.stem]
        assert is_of_an_engine(defect) or defect.upstream.startswith("none found")
        if defect.never_run:
            # A report says what its script printed.
            assert not script.with_suffix(".md").exists()
            continue
        code, report = script.read_text(), script.with_suffix(".md").read_text()
        assert (code if len(code) < _LONGEST_PASTED else "It is attached.") in report


def test_one_that_needs_no_gpu_prints_what_its_report_says():
    script = ROOT / "docs/reports/sglang-extend-window-of-one.py"
    report = script.with_suffix(".md").read_text()
    for name in ("sglang", "triton", "torch"):
        if not any(f"- {name}: {each.version}\n" in report for each in distributions(name=name)):
            pytest.skip(f"the report is of another {name}")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    assert f"```\n{ran.stderr.splitlines()[-1]}\n```" in report
