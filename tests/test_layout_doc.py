import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "pagefuzz"
PAGE = (ROOT / "docs" / "layout.md").read_text(encoding="utf-8")


def test_every_package_is_described():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)) == packages


def test_every_file_that_it_names_exists():
    named = re.findall(r"`(\w+/\w+\.py)`", PAGE)
    assert named
    assert [name for name in named if not (PACKAGE / name).is_file()] == []
