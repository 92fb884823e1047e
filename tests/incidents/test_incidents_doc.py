"""The examples in docs/incidents.md open and run, and the reference has every key."""

import re
from pathlib import Path

import pytest

from pagefuzz._cli.arguments import build_parser
from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.incident import Incident
from pagefuzz._store.incident_names import _ALIASES
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "incidents.md").read_text(encoding="utf-8")
*INCIDENTS, (_, CONFIG) = re.findall(r"```(toml|json)\n(.*?)```", PAGE, re.DOTALL)


def opened(folder, index):
    suffix, text = INCIDENTS[index]
    (folder / "config.json").write_text(CONFIG)
    (folder / f"example.{suffix}").write_text(text)
    return load_fixture(folder / f"example.{suffix}").scenario


@pytest.mark.parametrize("index", range(len(INCIDENTS)))
def test_a_correct_backend_passes_each_example(tmp_path, index):
    verdict = Host(Target("tiled", "cpu")).run(opened(tmp_path, index))
    assert verdict.calls > 0
    assert verdict.failures == ()


def test_the_examples_are_what_the_page_says(tmp_path):
    prefill, decode, later = opened(tmp_path, 2).steps
    assert (prefill.bucket, decode.bucket.rows, later.bucket) == (None, 4, decode.bucket)
    assert [(each.id, each.window) for each in opened(tmp_path, -1).layers] == [
        (0, 1024),
        (5, None),
    ]


@pytest.mark.parametrize("command", re.findall(r"`pagefuzz ([^`]+)`", PAGE))
def test_the_commands_exist(command):
    assert build_parser().parse_args(command.split()).command == command.split()[0]


def test_the_table_lists_every_key():
    reference = (DOCS / "reference/formats.md").read_text(encoding="utf-8")
    table = reference.partition("## Incidents")[2].partition("\n##")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(Incident.__struct_fields__)


def test_the_reference_lists_every_other_name():
    reference = (DOCS / "reference/formats.md").read_text(encoding="utf-8")
    table = reference.partition("### Other names")[2].partition("\n## ")[0]
    rows = (re.findall(r"`(\w+)`", line) for line in table.splitlines() if line.startswith("| `"))
    assert {name: key for key, *names in rows for name in names} == _ALIASES
    assert set(_ALIASES.values()) <= set(Incident.__struct_fields__)
