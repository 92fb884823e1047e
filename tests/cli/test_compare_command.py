"""`pagefuzz compare`, from two backends to what changed between them."""

import json
import site
import venv
from pathlib import Path

import pytest
from cli.users import write

from pagefuzz import Supports
from pagefuzz._compare.common import common_supports
from pagefuzz._errors import UsageError

ADAPTER = """\
import os
import pagefuzz
from pagefuzz.oracle import reference

@pagefuzz.supports({declared})
@pagefuzz.supports(
    dtypes=["float16"], head_dims=[16], kv_heads=[1], groups=[1], page_sizes=[4],
    max_kv_len=20, max_q_len=2, max_rows=3, max_pool_tokens=256, padding=[], max_logit=50,
)
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window):
    rows, lse_error, factor = len(kv_lens), 0, 1
    print(rows, file=open("calls", "a"))
    {code}
    exact = reference(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window=window)
    return (exact.out * factor).to(q.dtype), exact.lse + lse_error
"""
WIDE_WINDOW = "window = window and window + 1"
THREE_ROWS = "assert rows < 3, 'no room'"
WRONG_LSE = "lse_error = 0.7"
SHAPE = 'q_heads = 1\nhead_dim = 16\npage_size = 4\ndtype = "fp16"\n'


def ledger(backends, when, check="output", more='fixtures = ["case.toml"]'):
    names = [f"{name}.py:attention" for name in backends]
    entry = f'id = "listed"\nsummary = "It is known"\nbackends = {names}\nchecks = ["{check}"]'
    return {
        "regressions/ledger.toml": f'[[defect]]\n{entry}\nwhen = ["{when}"]\n{more}',
        "regressions/case.toml": f"{SHAPE}kv_lens = [6]\nwindow = 2\ndata.queries = 'flat'",
    }


@pytest.fixture
def compare(pagefuzz, tmp_path):
    def compare(old, new, *flags, declared=""):
        for name, code, own in (("old.py", old, ""), ("new.py", new, declared)):
            write(tmp_path, {name: ADAPTER.format(code="\n    ".join(code), declared=own)})
        flags = ("--seed=1", "--examples=10", "--json=out.json", *flags)
        status, output = pagefuzz("compare", "old.py:attention", "new.py:attention", *flags)
        return status, output, json.loads(Path("out.json").read_text())

    return compare


def checks(findings):
    return [each["fixture"]["failure"]["check"] for each in findings]


def test_what_broke_was_fixed_and_fails_in_both(compare, pagefuzz):
    status, output, results = compare(
        [WIDE_WINDOW, WRONG_LSE], [THREE_ROWS, WRONG_LSE], "--examples=20"
    )
    assert (status, results["status"]) == (1, "broke")
    assert "1 broke; 1 fixed; 1 failing in both" in output
    groups = results["broke"], results["fixed"]["findings"], results["both"]["findings"]
    assert list(map(checks, groups)) == [["error"], ["output"], ["lse"]]
    (saved,) = Path("regressions").iterdir()
    assert [len(x["rows"]) for x in json.loads(saved.read_text())["scenario"]["steps"]] == [3]
    assert pagefuzz("replay", str(saved), "--backend=new.py:attention")[0] == 1


def test_a_change_within_the_bound_shows_in_the_bits_and_the_error(compare):
    status, output, results = compare(
        [], ["factor = 1.001 if window and max(kv_lens) > window else 1"]
    )
    numerics = results["numerics"]
    assert (status, numerics["scenarios"]) == (0, 10)
    assert 0 < numerics["other_bits"] == numerics["error_doubled"] < 10
    assert "windows" in numerics["other_bits_only_with"]
    assert f"bits: changed in {numerics['other_bits']} of 10 scenarios" in output
    assert not Path("regressions").exists()


def test_a_defect_that_an_old_one_hides_has_still_broken(compare):
    """The old side ends its run wherever the new one is drawn wrong, but not in the least case."""
    old = "assert not window or len(k_cache) < 4, 'no tile'"
    status, _, results = compare([old], [WIDE_WINDOW], "--examples=20")
    assert (status, checks(results["broke"])) == (1, ["output"])
    assert Path(results["broke"][0]["path"]).parent == Path("regressions")


def test_a_failure_that_both_have_now_and_then_has_not_broken(compare):
    flaky = "assert next(globals().setdefault('n', iter(range(1, 10**6)))) % {}, 'unlucky'"
    _, _, results = compare([flaky.format(11)], [flaky.format(4)], "--exitfirst")
    assert results["broke"] == []
    assert any(each["fixture"].get("intermittent") for each in results["both"]["findings"])
    assert not list(Path().glob("regressions/*"))


def test_too_little_in_common_is_inconclusive(compare):
    refusal = "if rows > 1: raise pagefuzz.Unsupported('crowded')"
    # The floor is never above --examples, and a fast machine checks ten in a second.
    flags = ("--time=0.5", "--extra-time=0.5", "--min-scenarios=100000", "--examples=100000")
    status, output, results = compare([refusal], [], *flags)
    assert (status, results["status"]) == (2, "inconclusive")
    assert "refused by old: crowded" in output


@pytest.mark.parametrize("side", ["old", "new"])
def test_what_may_never_run_on_one_side_runs_on_neither(compare, tmp_path, side):
    write(tmp_path, ledger([side], "rows > 1", "hang", 'never_run = true\ncanary = "two.toml"'))
    write(tmp_path, {"regressions/two.toml": f"{SHAPE}kv_lens = [6, 6]"})
    status, output, _ = compare([], [], declared="compiles_on=['window']")
    assert (status, set(Path("calls").read_text().split())) == (0, {"1"})
    assert "steps that meet listed (known defects)" in output


@pytest.mark.parametrize(
    ("sides", "status", "line"),
    [
        (["old"], 0, "Fixed:\n  listed, in "),
        (["old", "new"], 0, "Fails in both:\n  listed, in "),
        (["new"], 1, "The ledger knows it as listed, and the old side does not have it."),
    ],
)
def test_the_ledger_names_a_change_and_excuses_none(compare, tmp_path, sides, status, line):
    write(tmp_path, ledger(sides, "window > 0"))
    codes = ([WIDE_WINDOW] * (side in sides) for side in ("old", "new"))
    result = compare(*codes, "--examples=2")
    assert (result[0], line in result[1]) == (status, True)
    assert "stored cases that were compared first: 1 of 1" in result[1]


def test_one_backend_in_two_environments(pagefuzz, tmp_path):
    """The other environment has the dependencies and an older library, and no pagefuzz."""
    venv.create(tmp_path / "before", symlinks=True)
    (packages,) = tmp_path.glob("before/lib/*/site-packages")
    write(packages, {"shared.pth": "\n".join(site.getsitepackages()), "old_library.py": ""})
    write(packages, {"rich-0.1.dist-info/METADATA": "Name: rich\nVersion: 0.1\n"})
    code = f"if not importlib.util.find_spec('old_library'): {THREE_ROWS}"
    adapter = "import importlib.util\n" + ADAPTER.format(code=code, declared="compiles_on='window'")
    write(tmp_path, {"mine.py": adapter})
    flags = ("--old-python=before", "--seed=1", "--examples=10", "-x")
    status, output = pagefuzz("compare", "mine.py:attention", *flags)
    assert (status, "AssertionError: no room" in output) == (1, True)
    assert f"under {tmp_path}/before/bin/python" in output
    assert "packages whose versions differ: rich 0.1 -> " in output


def test_two_checkouts_run_their_own_kernels_and_two_environments_their_installed_ones(
    pagefuzz, tmp_path
):
    adapter = "import kernel\n" + ADAPTER.format(code="assert rows < kernel.ROWS", declared="")
    write(tmp_path / "base", {"mine.py": adapter, "kernel.py": "ROWS = 9"})
    write(tmp_path / "change", {"mine.py": adapter, "kernel.py": "ROWS = 3"})
    venv.create(tmp_path / "before", symlinks=True)
    (packages,) = tmp_path.glob("before/lib/*/site-packages")
    write(packages, {"shared.pth": "\n".join(site.getsitepackages()), "kernel.py": "ROWS = 9"})
    flags = ("change/mine.py:attention", "--seed=1", "--examples=10", "-x")
    assert pagefuzz("compare", *flags, "--old-python=before")[0] == 1
    installed = ("--old-python=before", "--new-python=before", "--regressions=other")
    assert pagefuzz("compare", "base/mine.py:attention", *flags, *installed)[0] == 1


def test_a_wrong_answer_in_place_of_an_exception_is_no_fix(compare):
    status, output, _ = compare(["assert rows < 2"], ["factor = 1 + (rows > 1)"], "--examples=5")
    assert (status, "nothing broke; 0 fixed; 1 failing in both" in output) == (0, True), output


def test_it_says_when_the_new_side_returns_no_lse(compare):
    arguments = "q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window=window"
    _, output, results = compare([], [f"return reference({arguments}).out.to(q.dtype)"])
    assert results["lost_lse"] == 10
    assert "only the old side gave an LSE in 10 scenarios" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tiled", "both sides are the same"),
        ("tiled --old-python=nowhere", "nowhere: it is not a Python interpreter"),
        ("tiled --old-python=bare", "with pagefuzz's dependencies installed:\n  "),
        ("fa3 tiled", "old side: fa3 cannot run there: it needs a CUDA GPU"),
    ],
)
def test_mistakes(pagefuzz, tmp_path, words, message):
    venv.create(tmp_path / "bare", symlinks=True)
    status, output = pagefuzz("compare", *words.split())
    assert (status, message in output) == (2, True)


def test_only_what_both_take_is_drawn():
    old = Supports(
        head_dims=range(8, 257, 8), window=True, max_rows=4, knobs={"a": [1, 2], "b": [1]}
    )
    new = Supports(
        head_dims=[64, 100], uniform_q_len=True, max_rows=9, knobs={"a": [2, 3], "b": [2]}
    )
    both = Supports(head_dims=[64], uniform_q_len=True, max_rows=4, knobs={"a": [2]})
    assert common_supports(old, new) == both
    with pytest.raises(UsageError, match=r"(?s)no scenario in common.*head_dims: \(64, 100\) -> "):
        common_supports(new, Supports(head_dims=[32]))


def test_two_sides_that_always_raise_are_not_clean(compare, monkeypatch):
    monkeypatch.setattr("pagefuzz._compare.comparison._GIVE_UP_AFTER_UNCOMPARED", 5)
    status, output, results = compare(["1 / 0"], ["1 / 0"])
    assert (status, results["status"], checks(results["both"]["findings"])) == (
        2,
        "inconclusive",
        ["error"],
    )
    assert "not compared, since both sides fail them: " in output


def test_what_either_side_rules_out_with_a_feature_is_not_compared():
    old = Supports(sinks=True, limits_with={"sinks": {"q_heads": [1, 2], "dtypes": ["float16"]}})
    new = Supports(sinks=True, limits_with={"sinks": {"q_heads": [2, 4]}, "softcap": {}})
    both = {"sinks": {"q_heads": [2], "dtypes": ["float16"]}, "softcap": {}}
    assert common_supports(old, new).limits_with == both
    assert common_supports(old, Supports(sinks=True)).limits_with == old.limits_with
