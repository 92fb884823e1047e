"""The examples in docs/fixtures.md open and run, and the reference's tables match the code."""

import json
import re
from pathlib import Path

import pytest

from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._store.files import MAX_FILE_BYTES
from pagefuzz._store.fixture import Fixture, Recurrence, load_fixture
from pagefuzz._store.ledger import Defect, Ledger, load_ledger
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz.scenario import Bucket, Data, Layer, Pool, Row, Scenario, Step, _validate

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "fixtures.md").read_text(encoding="utf-8")
REFERENCE = (DOCS / "reference/formats.md").read_text(encoding="utf-8")


def section(title):
    return REFERENCE.partition(f"# {title}\n")[2].partition("\n#")[0]


def names_in(title):
    return set(re.findall(r"`(\w+)`", section(title)))


def test_the_examples_open_run_and_belong_together(tmp_path):
    blocks = dict(re.findall(r"```(toml|json)\n(.*?)```", PAGE, re.DOTALL))
    (tmp_path / "stale-length.json").write_text(blocks["json"], encoding="utf-8")
    (tmp_path / "ledger.toml").write_text(blocks["toml"])
    scenario = load_fixture(tmp_path / "stale-length.json").scenario
    defect = load_ledger(tmp_path).defects[0]
    assert defect.steps_hit(scenario) == {0}
    verdict = Host(Target("tiled", "cpu")).run(scenario)
    assert (verdict.calls, verdict.failures) == (1, ())


@pytest.mark.parametrize(
    ("title", "records"),
    [
        ("Fixtures", [Fixture, Recurrence, Failure, Diagnosis]),
        ("Scenarios", [Scenario, Layer, Pool, Step, Bucket, Row, Data]),
        ("The ledger", [Ledger, Defect, EngineDefect]),
    ],
)
def test_every_key_is_described(title, records):
    keys = {key for each in records for key in each.__struct_encode_fields__}
    assert keys - names_in(title) == set()


def test_the_stated_limits_are_the_real_ones():
    cells = re.findall(r"\| (2\^)?(\d+) \|", section("Limits"))
    stated = [2 ** int(number) if power else int(number) for power, number in cells]
    real = [value for name, value in vars(_validate).items() if name.startswith("MAX_")]
    assert sorted(stated) == sorted([*real, MAX_FILE_BYTES])


def test_the_example_of_a_run_expands_as_it_says(tmp_path):
    (step,) = re.findall(r"```json\n(.*?)```", section("Runs"), re.DOTALL)
    layer = {"id": 0, "q_heads": 1, "kv_heads": 1, "head_dim": 8, "scale": 1}
    pool, steps = {"page_size": 16, "pages": 4096}, [json.loads(step)]
    scenario = {"dtype": "float16", "layers": [layer], "pools": [pool], "steps": steps}
    (tmp_path / "run.json").write_text(json.dumps({"format": 2, "scenario": scenario}))
    steps = load_fixture(tmp_path / "run.json").scenario.steps
    assert [len(each.rows) for each in steps] == [32] * 300
    assert (steps[-1].rows[-1].request, steps[-1].rows[-1].kv_len) == (31, 1299)
