"""What `pagefuzz fuzz` tells a new user about a first adapter."""

import json
import re
import sys
from pathlib import Path

import pytest
from newcomers import CONVENTIONS, MALFORMED, changed, checks, with_line

from pagefuzz._cli.main import main

SMALL = "@pagefuzz.supports(max_kv_len=200, max_rows=2, max_q_len=4, max_pool_tokens=2048)"


@pytest.fixture
def fuzz(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*edits, line="", examples=3):
        Path("kernel.py").write_text(with_line(changed(*edits), f"{line}\n{SMALL}"))
        words = "fuzz --backend kernel.py:attention --device cpu --seed 1 --json out.json"
        status = main([*words.split(), "--examples", str(examples)])
        (report,) = json.loads(Path("out.json").read_text())["backends"]
        return status, "".join(capsys.readouterr()), report

    return run


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("page_table, kv_lens,", "block_table, kv_lens,")], "did you mean 'page_table'"),
        ([("import torch", "import torhc")], "No module named 'torhc'"),
        ([("# checks", "torch.atention()")], "raises on every plain case"),
        (MALFORMED["heads_first"], "first two axes look swapped"),
        (MALFORMED["float32"], "out has dtype torch.float32"),
        (MALFORMED["device"], "out is on meta"),
        ([("return out,", "return out[: len(kv_lens)],")], "@pagefuzz.supports(max_q_len=1)"),
    ],
)
def test_a_mistake_stops_the_run_before_the_search_and_is_no_finding(fuzz, edits, message):
    status, output, report = fuzz(*edits)
    assert (status, report["scenarios"]) == (2, 0)
    assert message in output
    assert not Path("regressions").exists()


@pytest.mark.parametrize(
    ("name", "rule", "scenarios"),
    [("lse_base_2", "natural log", 1), ("hnd", "wants HND", 0)],
)
def test_a_wrong_convention_is_one_finding_that_names_it(fuzz, name, rule, scenarios):
    status, output, report = fuzz(*CONVENTIONS[name], examples=1)
    (finding,) = report["findings"]
    assert (status, finding["found_after_scenarios"], report["scenarios"]) == (1, 0, scenarios)
    assert rule in output


def test_a_picky_kernel_gets_one_finding_and_a_line_that_ends_it(fuzz):
    picky = checks("page_size == 32", "dim in (64, 128)")
    status, output, report = fuzz(picky, examples=10)
    (finding,) = report["findings"]
    assert (status, finding["duplicates"], report["scenarios"]) == (1, 0, 10)
    line = re.findall(r"@pagefuzz.supports.*", output)[-1]
    assert line == "@pagefuzz.supports(head_dims=[64, 128], page_sizes=[32])"
    assert fuzz(picky, line=line, examples=10)[0] == 0


def test_conventions_are_checked_again_on_the_shapes_that_a_picky_kernel_takes(fuzz):
    edits = (checks("page_size == 32"), *CONVENTIONS["window_one_wider"])
    limit, window = fuzz(*edits, examples=1)[2]["findings"]
    assert "page_sizes=[32]" in limit["advice"]
    assert "`window` counts the query's own key" in window["advice"]


def test_no_convention_is_blamed_for_what_an_earlier_call_left_behind(fuzz):
    stale = ("# checks", "scale = vars(attention).setdefault('scale', scale)")
    first = fuzz(stale, examples=1)[2]["findings"][0]
    assert (first["found_after_scenarios"], first["advice"]) == (0, None)
    assert first["fixture"]["preceded_by"]
