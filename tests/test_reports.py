"""The bug reports in docs/reports are of unreported defects, and hold their scripts."""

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


def test_each_is_listed_and_holds_its_script():
    listed = re.findall(r"\(reports/([\w-]+)\.md\)", (ROOT / "docs/bug-reports.md").read_text())
    assert listed
    assert sorted(listed) == [each.stem for each in SCRIPTS]
    defects = {each.id: each for each in load_ledger(ROOT / "regressions").defects}
    for script in SCRIPTS:
        assert defects[script.stem].upstream.startswith("none found")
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
