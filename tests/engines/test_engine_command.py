"""From the command, and from pytest, to a fixture that replays."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from cli.users import write
from engine_runs import BROKEN, FLAGS, HERE, needs_transformers

from pagefuzz._cli.main import main

CONFIG = {"model_type": "llama", "num_hidden_layers": 5, "hidden_size": 128}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}
FIXTURE = {
    "format": 1,
    "engine": "transformers",
    "setup": {
        "dtype": "float16",
        "layers": [{"id": 0, "q_heads": 2, "kv_heads": 1, "head_dim": 32, "scale": 0.2}],
    },
    "workload": {"requests": [{"id": 0, "prompt": 5}]},
}


def entry(origin, when, message=""):
    return f"""
        [[engine_defect]]
        id = "own"
        summary = "It is known"
        engine = "transformers"
        versions = "=={version("transformers")}"
        origin = "{origin}"
        message = "{message}"
        when = ["{when}"]
    """


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs_transformers
def test_a_finding_fails_its_replay_until_the_engine_is_fixed(tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    options = ["-x", "--seed", "1", "--examples", "100", "--model", ".", "--json", "results.json"]
    assert main(["engine", BROKEN, *options, "--", "hash_without_last_token", *FLAGS]) == 1
    printed = capsys.readouterr().out
    (finding,) = json.loads((tmp_path / "results.json").read_text())["findings"]
    assert f"What it did: {finding['failure']['diagnosis']['text']}." in printed
    assert "of 5 layers, these were run: 0, 1" in printed

    assert main(["replay"]) == 2
    assert (
        f"If you trust that code, run: pagefuzz replay {finding['path']}" in capsys.readouterr().err
    )
    assert main(["replay", "--engine", BROKEN]) == 1
    (ledger := tmp_path / "regressions/ledger.toml").write_text(entry("attention", "requests > 1"))
    assert main(["replay", "--engine", BROKEN]) == 0
    assert "failed as the ledger expects (own: It is known)" in capsys.readouterr().out
    main(["engine", BROKEN, *options, "--", "hash_without_last_token", *FLAGS])
    assert "own: It is known" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["findings"] == []
    ledger.unlink()
    monkeypatch.setenv("ENGINE_IS_FIXED", "1")
    assert main(["replay", "--engine", BROKEN]) == 0
    (steps,) = (tmp_path / "regressions").glob("*.workload-steps.json")
    assert main(["replay", str(steps), "--backend", "tiled"]) == 0


@needs_transformers
def test_a_replay_fails_if_an_earlier_workload_does(tmp_path, capsys):
    forked = {"requests": [{"id": 0, "prompt": 5, "answer": 3, "forks": 2}]}
    setup = FIXTURE["setup"] | {"flags": ["fork_raises", *FLAGS]}
    for earlier, status in (([], 0), ([forked], 1)):
        fixture = FIXTURE | {"setup": setup, "preceded_by": earlier}
        (tmp_path / "a.workload.json").write_text(json.dumps(fixture))
        assert main(["replay", "a.workload.json", "--engine", BROKEN]) == status
    assert "no such block" in capsys.readouterr().out


@needs_transformers
def test_a_model_can_be_a_hub_id(tmp_path, capsys, monkeypatch):
    commit = "a" * 40
    files = {"refs/main": commit, f"snapshots/{commit}/config.json": json.dumps(CONFIG)}
    write(tmp_path / "hub/models--acme--tiny", files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    main(["engine", "transformers", "--model=acme/tiny", "--seed=1", "--examples=1", "--", *FLAGS])
    assert f"the model is acme/tiny@{commit}" in capsys.readouterr().out


@needs_transformers
def test_from_pytest(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    (tmp_path / "engine.py").write_text((HERE / "broken_transformers.py").read_text())
    (tmp_path / "test_it.py").write_text(
        "from pagefuzz.testing import engine_suite\n"
        "test_engine, test_workloads = engine_suite('engine.py:Broken', 'fork_raises')\n"
    )
    # Where CI is set, the short summary would repeat each message in full.
    command = [sys.executable, "-m", "pytest", "-rN", "--fuzz-seed", "1", "--fuzz-examples", "5"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "2 failed" in ran.stdout
    assert ran.stdout.count("\n  KeyError: 'no such block'") == 2

    (saved,) = (tmp_path / "regressions").glob("*.workload.json")
    origin = json.loads(saved.read_text())["failure"]["origin"]
    saved.with_name("ledger.toml").write_text(entry(origin, "forks > 1", "no such block"))
    ran = subprocess.run([*command, "-k", "workloads"], capture_output=True, text=True, check=False)
    assert "1 xfailed" in ran.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["engine", "vlm"], "did you mean vllm?"),
        pytest.param(
            ["engine", "transformers", "--", "--page", "4"],
            "takes no --page; its flags are",
            marks=needs_transformers,
        ),
    ],
)
def test_mistakes_in_the_command(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2 is newer"),
        ({"workload": {"requests": []}}, "workload.requests: a total of 0"),
        ({"workload": {"requests": [{"id": 0, "promt": 5}]}}, "did you mean prompt?"),
        ({"workload": {"requests": [{"id": 0, "prompt": 5, "changed": 5}]}}, "[0].changed: 5 is"),
        ({"workload": {"requests": [{"id": 0, "prompt": 5}] * 2}}, "two have the same id"),
    ],
)
def test_mistakes_in_a_fixture(tmp_path, change, message, capsys):
    (tmp_path / "a.workload.json").write_text(json.dumps(FIXTURE | change))
    assert main(["replay", "a.workload.json"]) == 2
    assert message in capsys.readouterr().err


def test_a_replay_on_a_backend_names_the_workloads_that_it_skips(tmp_path, capsys):
    (tmp_path / "a.workload.json").write_text(json.dumps(FIXTURE))
    assert main(["replay", ".", "--backend", "tiled"]) == 2
    assert "a.workload.json: skipped (it is a whole engine's" in capsys.readouterr().out


def test_other_commands_say_what_a_workload_is(tmp_path, capsys):
    (tmp_path / "a.workload.json").write_text(json.dumps(FIXTURE))
    assert main(["shrink", "a.workload.json", "--backend", "tiled"]) == 2
    assert "a whole engine's workload" in capsys.readouterr().err
