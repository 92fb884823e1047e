"""Files of format 1 keep their meaning. pins.json was recorded by release 0.1: never update it."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from pinning import checksum, verdict

from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import load_ledger

HERE = Path(__file__).parent
REGRESSIONS = HERE.parents[1] / "regressions"
PINS = json.loads((HERE / "pins.json").read_text())


@pytest.mark.parametrize("name", PINS["fixtures"])
def test_a_fixture_gives_the_same_tensors_and_verdict(name):
    fixture = load_fixture(REGRESSIONS / name)
    assert [checksum(fixture), verdict(fixture)] == PINS["fixtures"][name]


def test_the_ledger_opens_whole(tmp_path):
    shutil.copytree(REGRESSIONS, tmp_path, dirs_exist_ok=True)
    text = Path(shutil.copy(HERE / "ledger.toml", tmp_path)).read_text(encoding="utf-8")
    opened = {defect.id: list(defect.when) for defect in load_ledger(tmp_path).defects}
    for entry in tomllib.loads(text)["defect"]:
        assert opened[entry["id"]] == entry["when"]
