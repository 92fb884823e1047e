"""The manual's tables, links and names are those of the code."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import get_args

import pytest

from pagefuzz._cli.arguments import build_parser
from pagefuzz._cli.main import main
from pagefuzz.scenario._supports import JUNK_LEVELS
from pagefuzz.scenario._types import PaddingKind

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "pagefuzz"
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
CONTRIBUTING = PAGES[ROOT / "CONTRIBUTING.md"]


def test_the_generated_tables_are_current():
    pytest.importorskip("triton")
    command = [sys.executable, ROOT / "docs/generate.py", "--check"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = (page.parent / name).resolve() if name else page
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles}


def test_every_link_leads_somewhere():
    links = [
        (page, link)
        for page, text in PAGES.items()
        for link in re.findall(
            r"(?<!\])\]\((?!http)([\w./#-]+)\)", re.sub(r"(?s)```.*?```", "", text)
        )
    ]
    assert len(links) > len(PAGES)
    assert [each for each in links if not leads_somewhere(*each)] == []


def test_every_command_parses():
    blocks = [each for text in PAGES.values() for each in re.findall(r"(?s)```sh\n.*?```", text)]
    lines = re.findall(r"^pagefuzz (.*)", "\n".join(blocks), re.MULTILINE)
    assert lines
    for line in lines:
        build_parser().parse_args(shlex.split(line, comments=True))


@pytest.mark.parametrize(
    "verb", ["fuzz", "engine", "replay", "shrink", "repro", "backends", "selftest"]
)
def test_the_reference_lists_every_flag(verb, capsys):
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    flags = re.findall(r"^  (?:-\w(?: \w)?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    page = PAGES[ROOT / "docs/reference/commands.md"]
    row = r"^\| `[\w-]+`.*?\|(.*?)\|" if verb == "fuzz" else rf"^\| `pagefuzz {verb}` .*"
    listed = re.findall(r"`(--[\w-]+)", " ".join(re.findall(row, page, re.MULTILINE)))
    assert set(flags) - {"--help"} == set(listed)


def test_the_contract_has_every_junk_level_and_kind_of_padding():
    rows = re.findall(r"^\| `(\w+)` \|", PAGES[ROOT / "docs/contract.md"], re.MULTILINE)
    assert {*JUNK_LEVELS, *get_args(PaddingKind)} - set(rows) == set()


def test_the_contributors_page_describes_every_package():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", CONTRIBUTING, re.MULTILINE)) == packages


def test_the_contributors_page_names_real_files_and_quotes_real_code():
    named = re.findall(r"`([\w/]+\.py)`", CONTRIBUTING)
    assert [n for n in named if not ((PACKAGE / n).is_file() or (ROOT / n).is_file())] == []
    quotes = re.findall(
        r"^\d\. .*?`([\w/]+\.py)`.*\n\n +```python\n([^\0]*?)```", CONTRIBUTING, re.M
    )
    assert quotes
    for name, quote in quotes:
        source = (PACKAGE / name).read_text(encoding="utf-8")
        assert textwrap.indent(textwrap.dedent(quote), "    ").strip() in source
