"""The ledger's entries for whole engines."""

from types import SimpleNamespace

import pytest
from building import layer

from pagefuzz._engines.known import known_defect
from pagefuzz._engines.protocol import Setup
from pagefuzz._errors import UsageError
from pagefuzz._store.ledger import load_ledger
from pagefuzz._verdict import Failure
from pagefuzz.scenario._workload import Request, Workload

ENTRY = """
[[engine_defect]]
id = "own"
summary = "It loses a key"
engine = "mine"
versions = ">=1.1,<1.3"
origin = "attention"
when = ["window > 0", "max_kv_len > window"]
flags = ["--page-size 1"]
without_flags = ["--eager"]
"""


@pytest.fixture
def opened(tmp_path):
    def opened(text=ENTRY):
        (tmp_path / "ledger.toml").write_text(text)
        return load_ledger(tmp_path).engine_defects

    return opened


def known(defects, name="mine", version="1.2", flags="--page-size=1", prompt=20, **failure):
    setup = Setup(dtype="float16", layers=(layer(window=8), layer(id=1)), flags=(*flags.split(),))
    workload = Workload(requests=(Request(id=0, prompt=prompt),))
    failure = Failure(
        check="output", **{"origin": "attention", "layer": 0, "message": ""} | failure
    )
    engine = SimpleNamespace(name=name, version=version)
    return known_defect(defects, engine, setup, workload, failure)


def test_an_entry_excuses_its_defect(opened):
    assert known(opened()) == known(opened(), version="1.2.1rc1") == "own: It loses a key"


@pytest.mark.parametrize(
    "other",
    [
        {"name": "theirs"},
        {"version": "1.3"},
        {"flags": "--page-size 16"},
        {"flags": "--page-size 1 --eager"},
        {"prompt": 3},
        {"layer": 1},
        {"layer": None},
        {"origin": "model input"},
    ],
    ids=str,
)
def test_it_excuses_nothing_else(opened, other):
    assert known(opened(), **other) is None


def test_an_exception_is_told_by_its_words(opened):
    origin = "KeyError in cache.py, free"
    defects = opened(ENTRY.replace('"attention"', f'"{origin}"\nmessage = "no such block"'))
    assert known(defects, origin=origin, message="KeyError: no such block 7")
    assert not known(defects, origin=origin, message="KeyError: no such request")


def test_flags_may_be_quoted_as_a_finding_prints_them(opened):
    assert known(opened(ENTRY.replace("size 1", "size 'a|b'")), flags="--page-size a|b")


def test_own_entries_replace_installed_ones_or_turn_them_off(opened):
    installed = [each.id for each in load_ledger().engine_defects]
    assert [each.id for each in opened()] == ["own", *installed]
    assert [each.id for each in opened("shipped = false\n" + ENTRY)] == ["own"]
    replacing = opened(ENTRY.replace('"own"', f'"{installed[0]}"'))
    assert (len(replacing), replacing[0].engine) == (len(installed), "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY.replace(",<1.3", ""), "needs a last release"),
        (ENTRY.replace("max_kv_len", "max_kvlen"), "did you mean max_kv_len"),
        (ENTRY.replace("max_kv_len", "knobs.splits"), "there is no fact"),
        (ENTRY.partition("when")[0], "would excuse every such failure"),
        (ENTRY.replace('"attention"', '"KeyError in cache.py, free"'), "needs words that it says"),
        (ENTRY * 2, "two defects have the id 'own'"),
    ],
)
def test_a_bad_entry_is_named(opened, text, message):
    with pytest.raises(UsageError, match=rf"engine_defect\[\d\].*{message}"):
        opened(text)
