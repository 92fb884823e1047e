import re
from pathlib import Path

from pagefuzz._store.ledger import load_ledger

ROOT = Path(__file__).parents[1]


def test_the_page_lists_the_ledger_with_its_disputes_apart():
    page = (ROOT / "docs" / "defects.md").read_text(encoding="utf-8")
    listed = [
        set(re.findall(r"^(?:\| )?`([\w-]+)`", part, re.MULTILINE))
        for part in page.split("## Disputed")
    ]
    defects = load_ledger(ROOT / "regressions").defects
    assert listed == [
        {each.id for each in defects if each.contract.startswith("Disputed") == disputed}
        for disputed in (False, True)
    ]
