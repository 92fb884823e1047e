"""A program that follows the manual of release 0.1 keeps working."""

import json
import re
import sys
from pathlib import Path

import pytest
from cli.users import PAGEFUZZ, run, write
from pinning import checksum

from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import load_ledger

HERE = Path(__file__).parent
PROGRAMS = (HERE / "programs.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^## (\S+)\n\n```\w+\n(.*?)^```", PROGRAMS, re.DOTALL | re.MULTILINE))
PINS = json.loads((HERE / "pins.json").read_text())
PYTEST = [sys.executable, "-m", "pytest"]


def project(folder, *names):
    return write(folder, {name: FILES[name] for name in FILES if name.startswith(names)})


def test_the_adapters_fuzz_clean(tmp_path):
    specs = ("plain.py:attention", "decode:attention", "glue.py:Glue")
    flags = [f"--backend={spec}" for spec in specs]
    folder = project(tmp_path, "plain", "decode", "glue")
    status, output = run([*PAGEFUZZ, "fuzz", *flags, "--seed=1", "--examples=5"], folder)
    assert status == 0, output


def test_the_property_test_and_the_call_of_the_oracle_pass(tmp_path):
    folder = project(tmp_path, "plain", "test_property", "test_oracle")
    status, output = run([*PYTEST, "--hypothesis-seed=1"], folder)
    assert status == 0, output


def test_a_finding_becomes_a_known_defect(tmp_path):
    folder = project(tmp_path, "my_kernel", "test_my_kernel", "pyproject")
    search = [*PYTEST, "--fuzz-seed=1", "--fuzz-examples=15"]
    status, output = run(search, folder)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    (saved,) = folder.glob("regressions/*.json")
    saved.rename(saved.with_name("kv-heads.json"))
    status, output = run(search, project(folder, "regressions"))
    assert (status, "1 passed, 1 xfailed" in output) == (0, True), output


def test_the_ledger_opens(tmp_path):
    defect, *installed = load_ledger(project(tmp_path, "stale") / "stale").defects
    assert installed == list(load_ledger().defects)
    assert defect.when == ("graph = true", "max_kv_len > page_size")


@pytest.mark.parametrize("name", PINS["examples"])
def test_an_incident_or_fixture_gives_the_same_tensors(name, tmp_path):
    folder = project(tmp_path, "incidents", "stale")
    assert checksum(load_fixture(folder / name)) == PINS["examples"][name]
