import contextlib
import io
import re
from pathlib import Path

import edgy
import pytest

from pagefuzz import Supports
from pagefuzz._cli.main import main
from pagefuzz._onboarding.edge_cases import base_case, cases_inside, cases_outside, edges
from pagefuzz._worker.reads import _names_in_class
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

ADAPTERS = Path(edgy.__file__)
LEDGER = """
format = 1

[[defect]]
id = "spins"
summary = "It never ends"
backends = ["edgy:attention"]
checks = ["hang"]
when = ["page_size = 24"]
never_run = true
contract = "Any"
upstream = "none found"
"""


def probe(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["backends", "--edges", "--device", "cpu", *flags])
    return status, printed.getvalue()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """{edge: (result, detail)}, in the order printed."""
    folder = tmp_path_factory.mktemp("regressions")
    (folder / "ledger.toml").write_text(LEDGER)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ADAPTERS.parent)
        patch.setenv("COLUMNS", "100")
        flags = ["--backend", "edgy:attention", "--regressions", str(folder), "--timeout", "2"]
        status, text = probe(*flags, "--compile", "softcap", "--compile", "fp8")
    _, header, *lines = text.strip().splitlines()
    assert status == 0
    assert max(map(len, lines)) <= 100
    middle, right = header.index("just outside"), header.index("detail")
    found = {}
    for row in re.split(r"\n(?=\S)", "\n".join(lines)):
        detail = " ".join(line[right:].strip() for line in row.splitlines()).strip()
        for edge in filter(None, (line[middle:right].strip() for line in row.splitlines())):
            found[edge] = (row[:middle].strip(), detail)
    return found


@pytest.mark.parametrize(
    ("edge", "result", "detail"),
    [
        ("page size 8", "silently wrong", "(1 case passed)"),
        ("a soft cap", "silently wrong", "output"),
        ("a group of 3", "crashes", "SIGABRT"),
        ("page size 32", "hangs", "2 s"),
        ("head size 32", "raises", "head size must be 16 (in edgy.py:attention)"),
        ("a float8_e5m2 cache, scale 1", "adapter refuses", "no FP8"),
        ("a group of 4", "works", "3 cases"),
        ("3 queries in a row", "works", "1 case"),
        ("a window", "not passed on", "says nothing about its library"),
        ("bfloat16", "not tried", "--compile dtype"),
        ("sinks", "not tried", "--compile sinks"),
        ("page size 24", "not tried", "the ledger's spins"),
    ],
)
def test_each_kind_of_result_is_told_apart(report, edge, result, detail):
    assert report[edge][0] == result
    assert detail in report[edge][1]


def test_the_silently_wrong_come_first(report):
    results = list(dict.fromkeys(result for result, _ in report.values()))
    assert results[:4] == ["silently wrong", "crashes", "hangs", "raises"]


def test_what_is_declared_is_no_edge(report):
    assert not {"float16", "layout HND", "a group of 2", "padding with no context"} & set(report)


def test_a_backend_that_is_wrong_inside_is_not_probed():
    status, text = probe("--backend", f"{ADAPTERS}:wrong_inside")
    assert status == 1
    assert "not probed" in text
    assert "just outside" not in text


def test_a_named_backend_that_is_not_probed_fails_the_run(tmp_path):
    (tmp_path / "picky.py").write_text(
        "import pagefuzz\n"
        "def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):\n"
        "    raise pagefuzz.Unsupported('nothing')\n"
    )
    specs = [f"{tmp_path / 'picky.py'}:attention", f"{ADAPTERS}:wrong_inside"]
    assert probe(*(f"--backend={spec}" for spec in specs))[0] == 2


def test_compile_needs_edges(capsys):
    assert main(["backends", "--compile", "dtype"]) == 2
    assert "--edges" in capsys.readouterr().err


def test_a_class_is_followed_into_its_bases_and_helpers_but_not_its_neighbours():
    options = {"window", "alibi", "masks", "sinks", "softcap"}
    assert _names_in_class(edgy.Glue) & options == {"window", "alibi", "masks"}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (
            {"page_sizes": range(256, 2**16, 256), "head_dims": range(8, 257, 8)},
            {"page size 128", "page size 384", "head size 4", "head size 68", "head size 264"},
        ),
        (
            {"head_dims": (), "latent_dims": [(576, 512)], "max_q_len": 1},
            {"head size 128", "head sizes 192/128", "2 queries in a row", "a window"},
        ),
        (
            {"padding": ["dummy_page"], "graphs": True, "padding_tokens": False, "masks": "tree"},
            {
                "padding with no context",
                "padding with no queries",
                "padding tokens",
                "custom masks",
            },
        ),
        (
            {"max_rows": 1, "max_pool_tokens": 64, "max_kv_len": 16, "storages": "fused"},
            {"2 rows", "a pool of 80 tokens", "17 keys in a row", "separate storage"},
        ),
        (
            {"uniform_q_len": True, "strided_q": False, "layouts": "HND"},
            {"unlike query lengths", "strided queries", "layout NHD", "tree masks", "-1 entries"},
        ),
    ],
)
def test_cases_are_valid_and_on_the_right_side(declared, expected):
    supports = Supports(**declared)
    plain = base_case(supports)
    inside = cases_inside(supports, plain)
    outside = {e.what: cases_outside(supports, plain, e) for e in edges(supports, plain, True)}

    assert inside
    for case in inside:
        validate(case)
    assert {what for what, cases in outside.items() if cases} >= expected
    assert all(refusal(supports, case) for cases in outside.values() for case in cases)


@pytest.mark.parametrize("declared", [{}, {"window": True, "graphs": True}, {"padding": ()}])
def test_fp8_never_meets_a_window_or_an_empty_row(declared):
    """Kernels are reported to hang a GPU on both."""
    supports = Supports(**declared)
    plain = base_case(supports)
    cases = [c for e in edges(supports, plain, True) for c in cases_outside(supports, plain, e)]
    fp8 = [facts for case in cases for *_, facts in all_call_facts(case) if facts["fp8"]]

    assert fp8
    assert not any(facts["window"] or facts["rows_without_context"] for facts in fp8)
