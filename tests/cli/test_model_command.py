"""`--model`, from a hub id to the table of backends."""

import json
import re

import pytest
from cli.users import BUGGY, FIXED, GROUPED, with_hook, write

from pagefuzz._cli import fuzz
from pagefuzz._config import load_settings

COMMIT = "a" * 40
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "head_dim": 64, "dtype": "float16"}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 256}
LEDGER = "".join(
    f'[[defect]]\nid = "{name}"\nsummary = "Wrong"\nbackends = ["known.py:attention"]\n'
    f'checks = ["output"]\nwhen = {when}\nfixtures = ["case.toml"]\n'
    for name, when in {
        "long-rows": ["group = 2", "max_kv_len > 5000"],
        "windows": ["window > 0", "max_kv_len > window"],
        "big-pages": ["page_size > 16"],
    }.items()
)
FEW = ("--seed=1", "--examples=3")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A cache of the hub, whose model has code of its own that must not run."""
    config = json.dumps(LLAMA | {"auto_map": {"AutoConfig": "own.Config"}})
    files = {"refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": config}
    files[f"snapshots/{COMMIT}/own.py"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(tmp_path / "hub/models--acme--tiny", files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield
    assert not (tmp_path / "ran").exists()


def test_every_backend_here_gets_a_line(pagefuzz, tmp_path, monkeypatch):
    adapters = {
        "right.py": FIXED,
        "known.py": FIXED,
        "wrong.py": BUGGY,
        "narrow.py": FIXED.replace("[64]", "[128]"),
        "picky.py": with_hook(FIXED, "raise pagefuzz.Unsupported('odd heads')"),
    }
    write(
        tmp_path, adapters | {"regressions/ledger.toml": LEDGER, "regressions/case.toml": GROUPED}
    )
    names = [*(f"{name}:attention" for name in adapters), "fa3"]
    monkeypatch.setattr(fuzz, "registered", lambda: names)
    flags = ("--page-size=16", "--tensor-parallel-size=1", "--json=out.json")
    status, output = pagefuzz("fuzz", "--model=acme/tiny", *flags, *FEW)
    table = re.sub(r"\s+", " ", output.rpartition("on this model")[2].replace(".py:attention", ""))
    assert status == 1
    assert f"the model is acme/tiny@{COMMIT}" in output
    for line in (
        "right clean 3 scenarios checked",
        "known known defect can meet long-rows if max_kv_len > 5000 3 scenarios",
        "wrong 1 finding regressions/wrong-attention-output",
        "narrow does not take it layer 0 has head size 64",
        "picky does not take it the adapter refuses layer 0: odd heads",
        "This machine does not run 1 other backend.",
    ):
        assert line in table
    (risk,) = json.loads((tmp_path / "out.json").read_text())["backends"][1]["model"][
        "known_defects"
    ]
    assert risk == {"id": "long-rows", "summary": "Wrong", "when": ["max_kv_len > 5000"]}


def test_the_backend_sees_one_ranks_heads_on_the_given_cache(pagefuzz, tmp_path):
    adapter = FIXED.replace("q_indptr, scale)", "q_indptr, scale, k_scale, v_scale)")
    adapter = adapter.replace(
        "        logits =", "        k, v = k * k_scale, v * v_scale\n        logits ="
    )
    hook = (
        "k = given['k_cache']; print(out.shape[1], *k.shape[1:3], k.dtype, file=open('seen', 'a'))"
    )
    write(tmp_path, {"mine.py": with_hook(adapter, hook)})
    flags = ("--tensor-parallel-size=2", "--cache-dtype=fp8_e5m2", "--page-size=5")
    assert (
        pagefuzz("fuzz", "--backend=mine.py:attention", "--model=acme/tiny", *flags, *FEW)[0] == 0
    )
    assert set((tmp_path / "seen").read_text().splitlines()) == {"2 5 1 torch.float8_e5m2"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=acme/tiny --tensor-parallel-size=3", "2 KV heads of layer 0 do not split over 3"),
        ("--model=acme/other", "acme/other: it is no file, and the hub gave no config.json"),
        ("--model=gpt2", "gpt2: no such file or folder; for a hub id, write hf://ID"),
        ("--cache-dtype=fp8", "cache-dtype describes a model"),
        ("--model=acme/tiny --cache-dtype=fp8", "does not take the model: layer 0 has a float8"),
    ],
)
def test_mistakes(pagefuzz, flags, message):
    status, output = pagefuzz("fuzz", "--backend=flex", *flags.split(), *FEW)
    assert (status, message in output) == (2, True)


@pytest.mark.parametrize("name", ["hub/secret-model", "secret/config.json", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, name):
    assert load_settings(tmp_path, {"model": name}, tmp_path).model == str(tmp_path / name)


def test_a_long_window_is_outgrown_in_the_shortest_search(pagefuzz, tmp_path):
    config = json.dumps(LLAMA | {"model_type": "mistral", "sliding_window": 50_000})
    ignoring = """
from pagefuzz.oracle import reference

def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window):
    return reference(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale).out.to(q.dtype)
"""
    write(tmp_path, {"config.json": config, "mine.py": ignoring})
    status, output = pagefuzz("fuzz", "--backend=mine.py:attention", "--model=.", "-x", *FEW)
    assert (status, "It passes without a window" in output) == (1, True), output


def test_a_window_past_the_longest_context_of_a_backend_costs_no_scenario(pagefuzz, tmp_path):
    config = json.dumps(LLAMA | {"model_type": "mistral", "sliding_window": 500})
    short = """
from dataclasses import replace
from pagefuzz.backends.tiled import Tiled

class Short(Tiled):
    supports = replace(Tiled.supports, max_kv_len=100)
"""
    write(tmp_path, {"config.json": config, "mine.py": short})
    flags = "--backend=mine.py:Short", "--model=.", "--json=out.json"
    status, output = pagefuzz("fuzz", *flags, *FEW)
    (report,) = json.loads((tmp_path / "out.json").read_text())["backends"]
    assert (status, report["dropped"]) == (0, 0), output
