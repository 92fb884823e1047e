import re
from pathlib import Path

import pytest
from absent_libraries import stand_ins  # noqa: F401

from pagefuzz._cli.backend_tables import _TABLES
from pagefuzz.backends._registry import load, registered

PAGE = (Path(__file__).parents[1] / "docs" / "backends.md").read_text(encoding="utf-8")
SHIPPED = [name for name, entry in registered().items() if entry.target.startswith("pagefuzz.")]


@pytest.mark.usefixtures("stand_ins")
def test_the_table_of_features_is_the_one_that_the_command_prints():
    pytest.importorskip("triton")
    table = PAGE.partition("## Features\n")[2].partition("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in re.findall(r"^\| `.*", table, re.MULTILINE)]
    columns = _TABLES[0].values()
    assert {name.strip("`"): cells[: len(columns)] for name, *cells in rows} == {
        name: [cell(load(name).supports) for cell in columns] for name in SHIPPED
    }
