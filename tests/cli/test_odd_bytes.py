"""Text that is not UTF-8, in an exception or a path, loses no finding."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
from cli.users import FIXED, run, with_hook, write

from pagefuzz._store.fixture import load_fixture

ODD = os.fsdecode(b"r\xe9sum\xe9")
ADAPTER = with_hook(
    FIXED,
    r"""
    if given["kv_lens"].numel() > 2:
        os.write(2, b"in a log: \xff\n")
        raise RuntimeError("no such plan: " + os.fsdecode(b"na\xefve"))
    """,
)


@pytest.mark.parametrize("folder", ["plain", ODD], ids=["in an exception", "in paths too"])
def test_the_command_saves_reports_and_replays_it(pagefuzz, tmp_path, folder):
    write(tmp_path, {f"{folder}/{folder}.py": ADAPTER})
    spec = f"{folder}/{folder}.py:attention"
    outputs = ("--json", "out.json", "--report", "out.html", "--regressions", f"{folder}/saved")
    status, text = pagefuzz("fuzz", "--backend", spec, "--seed", "1", "--examples", "8", *outputs)
    assert status == 1, text
    for each in (text, (tmp_path / "out.html").read_text()):
        assert r"na\udcefve" in each
    assert json.loads((tmp_path / "out.json").read_text())["backends"][0]["findings"]
    (saved,) = (tmp_path / folder / "saved").iterdir()
    assert load_fixture(saved).backend == spec
    assert pagefuzz("replay", str(saved), "--backend", spec)[0] == 1


def test_pytest_workers_report_it(tmp_path):
    test = "from pagefuzz.testing import suite\ntest_fuzz, _ = suite('kernel.py:attention')\n"
    write(tmp_path, {"kernel.py": ADAPTER, "test_kernel.py": test})
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-n1",
        "--fuzz-examples=8",
        "--fuzz-seed=1",
        "--junitxml=out.xml",
    ]
    status, text = run(words, tmp_path)
    assert status == 1, text
    assert r"na\udcefve" in ElementTree.parse(tmp_path / "out.xml").find(".//failure").text
    assert len(list((tmp_path / "regressions").iterdir())) == 1
