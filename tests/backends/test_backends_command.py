from dataclasses import fields

import pytest

from pagefuzz import Supports
from pagefuzz._cli.backend_tables import _FIELDS_IN_TABLES, backends_text
from pagefuzz._cli.main import main
from pagefuzz._worker.messages import BackendInfo, Unavailable
from pagefuzz.backends._loading import load
from pagefuzz.backends._registry import registered
from pagefuzz.scenario._features import FEATURES

SWITCHES = [x.switch for x in FEATURES if getattr(Supports(), x.switch) is False]
# These are listed with the other fields.
SWITCHES.remove("context_parallel")
SWITCHES.remove("head_scales")
KERNELS = """
import pagefuzz

@pagefuzz.supports(head_dims=[48], page_sizes=range(16, 129, 16), max_q_len=1)
def attention(q, window=None):
    return q
"""
ENTRY_POINTS = """
[pagefuzz.backends]
acme = acme_kernels : attention [cuda]
acme-raises = acme_raises:attention
acme-dies = acme_dies:attention
acme-module = acme_kernels
tiled = acme_raises:attention
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """An installed package that offers one good backend and several broken ones."""
    info = tmp_path / "acme-1.2.3.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.2.3\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "acme_kernels.py").write_text(KERNELS)
    (tmp_path / "acme_raises.py").write_text("raise RuntimeError('no [bold]driver\\x1b[2J')")
    (tmp_path / "acme_dies.py").write_text("import os; os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def tables(text):
    """{first heading: {backend: the rest of its row}}, with wrapped lines joined."""
    parsed = {}
    for table in text.strip().split("\n\n"):
        lines = table.partition("backend ")[2].replace("\n ", " ").splitlines()
        header, *rows = map(str.split, lines)
        parsed[header[0]] = {name: " ".join(words) for name, *words in rows}
    return parsed


def loaded(supports):
    return BackendInfo(
        name="mine",
        version="1.0",
        supports=supports,
        device="cpu",
        device_name="CPU",
        architecture="cpu",
        torch_version="2.11",
        free_bytes=0,
    )


def test_an_entry_point_registers_a_backend_with_its_package_version(acme):
    backend = load("acme")
    assert (backend.version, backend.supports.head_dims) == ("1.2.3", (48,))


def test_an_entry_point_cannot_replace_a_shipped_backend(acme):
    assert registered()["tiled"].distribution == "pagefuzz"


def test_every_backend_is_listed_and_broken_ones_spoil_nothing(acme, capsys):
    assert main(["backends", "--device", "cpu"]) == 0
    printed = tables(capsys.readouterr().out)
    status, features, sizes = printed["runs"], printed["graphs"], printed["dtypes"]

    assert list(status) == list(registered())
    assert status["acme"].startswith("yes: version 1.2.3")
    assert status["acme-raises"].endswith(r"RuntimeError: no [bold]driver\x1b[2J")
    assert status["acme-dies"].endswith("the process exited with status 7")
    assert status["acme-module"].endswith("as module:object")
    assert "pip install --no-build-isolation flash-attn" in status["fa2-varlen"]
    assert "TRITON_INTERPRET=1" in status["vllm-triton"]

    assert list(features) == [name for name in status if status[name].startswith("yes")]
    assert features["acme"] == "- yes" + " -" * (len(SWITCHES) - 1)
    assert features["tiled"].startswith("yes yes yes yes yes")
    assert "192/128" in printed["masks"]["tiled"]
    assert "acme" not in printed["masks"]
    assert sizes["acme"] == "fp16, bf16 48 16-128 by 16 any 1"


def test_narrow_declarations_are_all_shown_within_100_columns():
    supports = Supports(
        head_dims=range(8, 257, 8),
        page_sizes=range(256, 2**16, 256),
        groups=(1, 2, 3, 4, 6, 8, 16),
        uniform_q_len=True,
        padding=["no_context", "dummy_page"],
        tolerates=["nan_tails", "negative_entries"],
        layouts=["NHD"],
        max_rows=8,
        knobs={"num_splits": (0, 1, 32)},
        logit_error=2**-8,
        tanh_error=0.001,
    )
    name = "flashinfer-prefill-fa2"
    text = backends_text({name: loaded(supports), "absent": Unavailable("why " * 60)})
    sizes, surroundings, others = map(tables(text).get, ["dtypes", "padding", "slack,"])

    assert max(map(len, text.splitlines())) <= 100
    assert sizes[name] == "fp16, bf16 8-256 by 8 256-65280 by 256 1,2,3,4,6,8,16 any, alike"
    assert surroundings[name] == "no_context, dummy_page, tokens NaN in tails, -1 entries"
    assert set(others[name].split("; ")) == {
        "layouts=NHD",
        "max_rows=8",
        "knob num_splits=0,1,32",
        "logit_error=2^-8",
        "tanh_error=0.001",
    }


def test_every_feature_fits_on_one_line_a_backend():
    switches = ["graphs", *SWITCHES]
    everything = Supports(
        **dict.fromkeys(switches, True),
        masks=["tree", "custom"],
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
    )
    latent = Supports(head_dims=(), latent_dims=[(576, 512)], masks=["tree"])
    name = "a-backend-with-a-name-this-long"
    text = backends_text({name: loaded(everything), "mla": loaded(latent)})
    printed = tables(text)

    assert printed["graphs"] == {
        name: " ".join(["yes"] * len(switches)),
        "mla": " ".join(["-"] * len(switches)),
    }
    assert len(text.split("\n\n")[1].splitlines()) == 4
    assert printed["masks"] == {name: "any any - - - -", "mla": "tree - - - - 576/512"}
    assert printed["dtypes"]["mla"] == "fp16, bf16 - any any any"


def test_backends_can_be_named(acme, capsys):
    assert main(["backends", "--device", "cpu", "--backend", "acme_kernels:attention"]) == 0
    assert list(tables(capsys.readouterr().out)["graphs"]) == ["acme_kernels:attention"]


def test_the_tables_name_only_fields_that_exist():
    assert {field.name for field in fields(Supports)} >= _FIELDS_IN_TABLES
