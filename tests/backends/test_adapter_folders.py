import sys
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = sorted({path.parent.name for path in ROOT.glob("backends/*/*.py")})


@pytest.mark.parametrize("library", FOLDERS)
def test_a_folder_does_not_shadow_its_library(tmp_path, library):
    installed = tmp_path / library / "__init__.py"
    installed.parent.mkdir()
    installed.touch()
    found = PathFinder.find_spec(library, [str(ROOT / "backends"), str(tmp_path), *sys.path])
    assert found.origin == str(installed)


def test_the_import_contracts_see_every_folder():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert contracts["root_packages"][1:] == [f"pagefuzz.backends.{name}" for name in FOLDERS]
