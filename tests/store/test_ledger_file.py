from types import SimpleNamespace

import pytest
from stored_files import FACTS, FIXTURE, LEDGER

from pagefuzz import Supports
from pagefuzz._errors import UsageError
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz.scenario._facts import call_facts


@pytest.fixture
def fixture(tmp_path):
    (tmp_path / "case.json").write_bytes(FIXTURE.encode())
    return load_fixture(tmp_path / "case.json")


@pytest.fixture
def opened(tmp_path, fixture):
    def opened(text=LEDGER, encoding="utf-8"):
        (tmp_path / "ledger.toml").write_bytes(text.encode(encoding))
        return load_ledger(tmp_path)

    return opened


def backend(version="2.8.3", architecture="sm90", name="kernel.py:attention", torch="2.11.0+cu130"):
    fields = {"version": version, "architecture": architecture, "supports": Supports()}
    return SimpleNamespace(name=name, torch_version=torch, **fields)


def test_format_1_opens_however_it_was_saved(opened, fixture):
    window, stall, *shipped = opened().defects
    assert (window.intermittent, window.never_run, stall.never_run) == (True, False, True)
    assert window.steps_hit(fixture.scenario) == {0}
    assert window.steps_hit(fixture.preceded_by[0]) == stall.steps_hit(fixture.scenario) == set()
    assert opened(LEDGER.replace("\n", "\r\n"), "utf-8-sig").defects == (window, stall, *shipped)


def test_format_1_facts_keep_their_names_and_meanings(fixture):
    facts = call_facts(fixture.scenario, 0, 4)
    assert [each for each in FACTS.split() if not all_hold([each], facts)] == []
    assert [each for each in FACTS.split() if all_hold([each.replace("=", "!=")], facts)] == []


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("window >= 2", True),
        ("window > 2", False),
        ("window <= 2", True),
        ("window < 2", False),
        ('dtype == "bfloat16"', True),
        ("window < page_size", True),
        ("logit_shift < -1e1", True),
        ("knobs.unset != 1", False),
        ("knobs.splits * window * head_dim = 96", True),
        ("window*head_dim > 32", False),
        ("window * q_heads = page_size", True),
        ("knobs.unset * window >= 0", False),
    ],
)
def test_comparisons(fixture, text, holds):
    assert all_hold([text], call_facts(fixture.scenario, 0, 4)) is holds


@pytest.mark.parametrize(
    ("where", "applies"),
    [
        (backend("2.7"), True),
        (backend("2.8.3.post1+cu12torch2.11"), True),
        (backend("2.8.4rc1"), True),
        (backend("2.6.9"), False),
        (backend("2.9"), False),
        (backend("2.10"), False),
        (backend(architecture="sm80"), False),
        (backend(name="unlisted"), False),
    ],
)
def test_an_entry_applies_to_its_backends_versions_and_architectures(opened, where, applies):
    assert [defect.id for defect in opened().for_backend(where)] == ["window"] * applies


@pytest.mark.parametrize(("torch", "applies"), [("2.11.0+cu130", 1), ("2.13.0a0+git1f", 0)])
def test_an_entry_may_need_some_releases_of_torch(opened, torch, applies):
    ledger = opened(LEDGER.replace("versions =", 'torch_versions = "<2.12"\nversions ='))
    assert len(ledger.for_backend(backend(torch=torch))) == applies


def test_a_range_needs_a_version_number(opened):
    assert len(opened().for_backend(backend(None, name="other"))) == 1
    with pytest.raises(UsageError, match="not a version number"):
        opened().for_backend(backend("nightly"))


MISTAKES = [
    ("format = 1", "format = 2", "format 2 is newer"),
    ("[[defect]]", "[[defects]]", "defects: there is no such key; did you mean defect?"),
    ("versions", "version", "defect[0].version: there is no such key; did you mean versions?"),
    (">=2.7,<2.9", "2.8", "defect[0].versions: '2.8' is not a range"),
    ("never_run = true", 'torch_versions = "2"', "defect[1].torch_versions: '2' is not a range"),
    ('"hang"', '"hung"', "defect[1].checks[0]: 'hung' is not one of batch-invariance"),
    ("never_run = true", 'architectures = ["sm_90"]', "defect[1].architectures[0]: 'sm_90' would"),
    ('["other"]', "[]", "defect[1].backends: it is empty"),
    ('"stall"', '"window"', "defect[1].id: two defects have the id 'window'"),
    ("case.json", "gone.json", "defect[0].fixtures: gone.json does not exist"),
    ("never_run = true", "", "defect[1].fixtures: a defect needs a fixture"),
    ("never_run = true", "never_run = true\nmax_overrun = 3", "defect[1].max_overrun: it needs"),
    ("window > 0", "widow > 0", "defect[0].when[0]: 'widow > 0': there is no fact 'widow'; did"),
    ("window > 0", "window > nan", "defect[0].when[0]: 'window > nan': 'nan' is neither"),
    ("window > 0", "rows % 2 = 0", "defect[0].when[0]: 'rows % 2 = 0' is not of the form"),
    ("window > 0", "rows * dtype > 0", "defect[0].when[0]: 'rows * dtype > 0': dtype is not a"),
    ("causal = false", "causal < 1", "defect[0].when[1]: 'causal < 1': causal can only be"),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_named(opened, tmp_path, old, new, message):
    with pytest.raises(UsageError) as error:
        opened(LEDGER.replace(old, new))
    assert str(error.value).startswith(f"{tmp_path / 'ledger.toml'}: {message}")


def test_a_fixture_belongs_to_the_nearest_ledger_above_it(opened, tmp_path):
    deep = tmp_path / "a" / "b" / "case.json"
    assert load_ledger(tmp_path) == load_ledger()
    assert ledger_folder_of(deep) == deep.parent
    opened()
    assert ledger_folder_of(deep) == tmp_path
