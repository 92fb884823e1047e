import shlex
from pathlib import Path

import pytest
from incident_files import ADAPTER, written

from pagefuzz._cli import shrink
from pagefuzz._cli.arguments import build_parser
from pagefuzz._cli.exits import Exit
from pagefuzz._config import load_settings
from pagefuzz._errors import UsageError
from pagefuzz._settings import given_flags
from pagefuzz._store.fixture import load_fixture

FAULTY = "faulty.py:attention"
RAISES = """
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
    raise RuntimeError("no kernel")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faulty.py").write_text(ADAPTER)


def run(path, *flags):
    arguments = build_parser().parse_args(["shrink", str(path), "--device", "cpu", *flags])
    arguments.settings = load_settings(Path(), given_flags(arguments), Path())
    return shrink.run(arguments)


def saved():
    return sorted(Path("regressions").iterdir())


def test_a_failing_incident_becomes_a_small_fixture(tmp_path, capsys):
    incident = written(tmp_path, kv_lens=[12, 21, 7])
    before = incident.read_bytes()
    assert run(incident, "--backend", FAULTY) is Exit.FINDING

    (path,) = saved()
    fixture = load_fixture(path)
    ((only,),) = (step.rows for step in fixture.scenario.steps)
    assert only.kv_len == fixture.scenario.pools[0].page_size + 1
    assert (fixture.backend, fixture.failure.check, fixture.shrunk) == (FAULTY, "output", True)
    assert f"Saved as {path}" in capsys.readouterr().out
    assert incident.read_bytes() == before


def test_an_interrupt_leaves_a_fixture_which_a_later_run_does_not_touch(
    tmp_path, monkeypatch, capsys
):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    incident = written(tmp_path, kv_lens=[12, 5])
    with monkeypatch.context() as patch:
        patch.setattr("pagefuzz._triage.triage.Investigation.run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(incident, "--backend", FAULTY)
    (first,) = saved()
    assert load_fixture(first).scenario == load_fixture(incident).scenario
    assert f"not fully shrunk, as {first}" in capsys.readouterr().out

    before = first.read_bytes()
    assert run(first, "--backend", FAULTY) is Exit.FINDING
    assert (len(saved()), first.read_bytes()) == (2, before)


def test_a_passing_incident_points_to_a_search_around_it(tmp_path, capsys):
    incident = written(tmp_path, kv_lens=[12], backend="tiled").rename("it's mine.json")
    assert run(incident) is Exit.CLEAN
    suggested = shlex.split(capsys.readouterr().out.rpartition(": ")[2])
    assert suggested == ["pagefuzz", "fuzz", "--around", "it's mine.json", "--backend", "tiled"]
    assert not Path("regressions").exists()


def test_code_that_only_the_file_names_is_not_run(tmp_path):
    Path("other.py").write_text("open('ran', 'w').close()")
    with pytest.raises(UsageError, match="not a registered backend"):
        run(written(tmp_path, kv_lens=[5], backend="other.py:attention"))
    assert not Path("ran").exists()


def test_a_case_that_is_not_run_is_not_a_pass(tmp_path):
    incident = written(tmp_path, kv_lens=[3], page_table=[[1, -1]])
    with pytest.raises(UsageError, match=r"was not run on .* declare tolerates"):
        run(incident, "--backend", FAULTY)


def test_a_case_that_two_entries_list_is_still_shrunk(tmp_path):
    Path("raises.py").write_text(RAISES)
    incident, spec = written(tmp_path, kv_lens=[3, 3]), "raises.py:attention"
    assert run(incident, "--backend", spec) is Exit.FINDING
    (first,) = saved()
    first.rename("regressions/listed.json")
    Path("regressions/ledger.toml").write_text(
        "".join(
            f'[[defect]]\nid = "{name}"\nsummary = ""\nbackends = ["{spec}"]\nchecks = ["error"]\n'
            'when = ["max_kv_len >= 1"]\nfixtures = ["listed.json"]\n'
            for name in ("one", "two")
        )
    )
    assert run(incident, "--backend", spec) is Exit.FINDING
    assert first.exists()


def test_the_ledger_can_forbid_the_run(tmp_path):
    Path("regressions").mkdir()
    Path("regressions/ledger.toml").write_text(
        '[[defect]]\nid = "stalls"\nsummary = ""\nbackends = ["tiled"]\nchecks = ["hang"]\n'
        'when = ["rows > 1"]\nnever_run = true\n'
    )
    with pytest.raises(UsageError, match="never to run stalls"):
        run(written(tmp_path, kv_lens=[3, 3], backend="tiled"))


def test_what_the_model_has_and_the_run_lacks_is_said(tmp_path, capsys):
    Path("config.json").write_text('{"model_type": "gpt_oss", "num_hidden_layers": 1}')
    assert run(written(tmp_path, kv_lens=[5], model="config.json", backend="tiled")) is Exit.CLEAN
    assert "sink logits are weights" in capsys.readouterr().out


FUSED_ONLY = """
from dataclasses import replace
from pagefuzz.backends.tiled import Tiled

class Wrong(Tiled):
    supports = replace(Tiled.supports, layouts=["HND"], storages=["fused"])

    def attend(self, layer, q, out):
        out.zero_()
"""


def test_an_incident_leaves_the_form_of_its_cache_to_the_backend(tmp_path):
    Path("fused.py").write_text(FUSED_ONLY)
    assert run(written(tmp_path, kv_lens=[5]), "--backend", "fused.py:Wrong") is Exit.FINDING
    (pool,) = load_fixture(*saved()).scenario.pools
    assert (pool.layout, pool.storage) == ("HND", "fused")
    with pytest.raises(UsageError, match="does not take separate storage"):
        run(written(tmp_path, kv_lens=[5], storage="separate"), "--backend", "fused.py:Wrong")
