"""pytest runs in this process, so that all of them fork their backends from one server."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.users import (
    BUGGY,
    FIXED,
    GROUPED,
    REFERENCE,
    SPEC,
    UNGROUPED,
    example,
    run,
    saved,
    with_hook,
    write,
)

from pagefuzz._pytest.settings import settings_of
from pagefuzz.testing import suite

OK, FAILED, USAGE = (pytest.ExitCode[name] for name in ("OK", "TESTS_FAILED", "USAGE_ERROR"))
PROJECT = {"my_kernel.py": FIXED, "test_my_kernel.py": example("test_my_kernel.py")}
EVERY_BACKEND = {
    "test_all.py": "from pagefuzz.testing import suite\ntest_fuzz, test_replay = suite()"
}
PLAIN_TEST = {"test_plain.py": "def test_plain():\n    pass"}


class Watcher:
    def pytest_collection_finish(self, session):
        self.names = [item.name for item in session.items]
        self.config = session.config


@pytest.fixture
def pytest_in(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def pytest_in(files, *arguments):
        write(tmp_path, files)
        watcher = Watcher()
        words = ["-ra", "-pno:cacheprovider", "-Wignore::pytest.PytestAssertRewriteWarning"]
        watcher.status = pytest.main([*words, *arguments], plugins=[watcher])
        watcher.output = "".join(capsys.readouterr())
        for name in files:
            sys.modules.pop(Path(name).stem, None)
        return watcher

    return pytest_in


def table(text):
    return {"pyproject.toml": f"[tool.pagefuzz]\n{text}"}


def test_a_run_that_does_not_use_it_loads_next_to_nothing(tmp_path):
    tests = """
import sys

def test_plain():
    ours = {name.split(".")[1] for name in sys.modules if name.startswith("pagefuzz.")}
    assert ours == {"_errors", "_pytest", "_settings", "_spelling", "backends", "scenario"}
    assert not {"torch", "hypothesis", "numpy", "rich"} & sys.modules.keys()
"""
    words = [sys.executable, "-m", "pytest", "-ppagefuzz", "-pno:cacheprovider", "-q"]
    write(tmp_path, {"test_it.py": tests})
    status, output = run(words, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert status == 0, output
    assert "pagefuzz" not in output
    assert {path.name for path in tmp_path.iterdir()} <= {"test_it.py", "__pycache__"}


def test_the_table_alone_fuzzes_and_replays(pytest_in):
    files = {"my_kernel.py": FIXED, "pyproject.toml": example("pyproject.toml")}
    files["regressions/outage.toml"] = GROUPED
    ran = pytest_in(files, "--fuzz-examples=3", "--fuzz-report=out/page.html")
    assert ran.status == OK, ran.output
    assert ran.names == [f"test_fuzz[{SPEC}-1]", f"test_replay[outage.toml-{SPEC}]"]
    assert "checked 3 scenarios" in ran.output
    assert SPEC in Path("out/page.html").read_text(encoding="utf-8")


def test_the_tables_model_sets_the_layers_and_its_notes_are_shown(pytest_in):
    model = {"model_type": "qwen3_next", "num_attention_heads": 3, "head_dim": 64}
    model |= {"num_key_value_heads": 3}
    model |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    adapter = with_hook(FIXED, "assert given['q'].shape[1] == 3")
    files = PROJECT | {"my_kernel.py": adapter, "config.json": json.dumps(model)}
    ran = pytest_in(files | table('model = "config.json"\nexamples = 3\nseed = 1'))
    assert ran.status == OK, ran.output
    assert "1 of 2 layers have no KV cache and are not run" in ran.output
    assert "tested the model, at tensor-parallel sizes 1" in ran.output
    assert "3 query and " in ran.output


@pytest.mark.parametrize(
    ("arguments", "searches"),
    [
        ([], ["tiled-1"]),
        (["."], ["tiled-1"]),
        (["test_plain.py"], []),
        (["-m", "not pagefuzz"], []),
        (["test_plain.py", "--fuzz-backend=flex"], ["flex-1"]),
    ],
)
def test_which_runs_the_table_adds_its_tests_to(pytest_in, arguments, searches):
    ran = pytest_in(PLAIN_TEST | table('backends = ["tiled"]'), "--collect-only", *arguments)
    assert re.findall(r"test_fuzz\[(.*?)]", " ".join(ran.names)) == searches
    assert "test_plain" in ran.names


def test_flags_override_the_table_and_a_backends_own_keys_override_the_rest(pytest_in, tmp_path):
    keys = 'time = 9\nseed = 4\nregressions = "found"\nhead-dims = [32]\ndtypes = ["float16"]\n'
    keys += 'backend.flex = {head-dims = [64], dtypes = ["float16"], time = 3}'
    unflagged = settings_of(pytest_in(PLAIN_TEST | table(keys)).config)
    assert [unflagged.for_backend(name).time for name in ("tiled", "flex")] == [9, 3]
    ran = pytest_in(PLAIN_TEST | table(keys), "--fuzz-examples=2", "--fuzz-dtype=bf16")
    tiled, flex = (settings_of(ran.config).for_backend(name) for name in ("tiled", "flex"))
    assert (tiled.seed, tiled.time, flex.time, tiled.examples) == (4, None, None, 2)
    assert (tiled.head_dims, flex.head_dims) == ((32,), (64,))
    assert tiled.dtypes == flex.dtypes == ("bfloat16",)
    assert tiled.regressions == str(tmp_path / "found")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("head_dims = [64]", "head_dims: there is no such key; did you mean head-dims?"),
        ('backend = "tiled"', "backend: to name backends, write backends = ["),
        ("backend.fa3.dtype = []", "backend.fa3.dtype: there is no such key; did you mean dtypes?"),
        ('backend.dtypes = ["float16"]', "backend.dtypes: expected a table of one backend's"),
        ('dtypes = ["int8"]', "dtypes[0]: 'int8' is not one of bfloat16, float16"),
        ("time = 0", "time: expected `float` > 0"),
    ],
)
def test_a_mistake_in_the_table_is_named(pytest_in, keys, message):
    ran = pytest_in(PLAIN_TEST | table(keys))
    assert ran.status == USAGE
    assert f"pyproject.toml: [tool.pagefuzz] {message}" in ran.output


@pytest.mark.parametrize("keys", ['backends = ["tilde"]', "backend.tilde.head-dims = [64]"])
@pytest.mark.parametrize("files", [EVERY_BACKEND, table("")], ids=["suite", "flag"])
def test_a_misspelt_backend_stops_the_run(pytest_in, files, keys):
    flags = [] if files is EVERY_BACKEND else ["--fuzz-backend=tilde"]
    ran = pytest_in(files | table(keys), *flags)
    assert ran.status == pytest.ExitCode.INTERRUPTED
    assert "no backend is called 'tilde'; did you mean tiled?" in ran.output


def test_a_backend_that_cannot_run_is_a_skip_unless_it_was_named(pytest_in):
    chosen = ["--fuzz-device=cpu", "--fuzz-examples=1", "-k"]
    ran = pytest_in(EVERY_BACKEND, *chosen, "fa2-varlen or tiled")
    assert ran.status == OK
    assert re.search("SKIPPED.*fa2-varlen.*pip install.*flash-attn", ran.output)

    ran = pytest_in(EVERY_BACKEND, *chosen, "fa2-varlen")
    assert ran.status == FAILED
    assert "nothing was fuzzed, since every backend was skipped" in ran.output

    ran = pytest_in(EVERY_BACKEND, *chosen, "test_fuzz", "--fuzz-backend=fa2-varlen")
    assert ran.status == FAILED
    assert re.search("fa2-varlen cannot run here.*pip install.*flash-attn", ran.output)


def test_a_search_that_checked_nothing_fails(pytest_in):
    refusing = with_hook(FIXED, "raise pagefuzz.Unsupported('not today')")
    ran = pytest_in(PROJECT | {"my_kernel.py": refusing}, "--fuzz-time=0.1", "--fuzz-extra-time=1")
    assert ran.status == FAILED
    assert re.search(r"nothing was checked \(\d+ refused by the adapter\)", ran.output)


@pytest.mark.parametrize(("floor", "status"), [(3, "clean"), (10**6, "inconclusive")])
def test_junit_holds_the_verdict_and_what_was_not_tested(pytest_in, floor, status):
    keys = f"time = 0.01\nmin-scenarios = {floor}\nextra-time = {600 if floor == 3 else 3}"
    ran = pytest_in(PROJECT | table(keys), "--junitxml=junit.xml", "--fuzz-json=results.json")
    test = ElementTree.parse("junit.xml").find(".//testcase")
    properties = {each.get("name"): each.get("value") for each in test.iter("property")}
    (backend,) = json.loads(Path("results.json").read_text(encoding="utf-8"))["backends"]
    assert ran.status == (OK if status == "clean" else FAILED)
    assert (test.find("failure") is None) == (status == "clean")
    assert properties["status"] == backend["status"] == status
    assert properties["not_tested"] == backend["not_tested"]
    assert f"not tested: {backend['not_tested']}" in ran.output


def test_a_thin_search_warns_and_a_filter_makes_that_fail(pytest_in):
    refusing = with_hook(FIXED, "if given['kv_lens'].max() > 8: raise pagefuzz.Unsupported('long')")
    files, flags = PROJECT | {"my_kernel.py": refusing}, ["--fuzz-examples=2", "--fuzz-seed=1"]
    ran = pytest_in(files, *flags)
    assert ran.status == OK
    assert f"UserWarning: pagefuzz: {SPEC}: only 2 of " in ran.output
    assert "no fixtures were there to replay in regressions" in ran.output
    assert pytest_in(files, *flags, "-W", "error:pagefuzz").status == FAILED


def test_replays_that_are_all_skipped_fail_the_run(pytest_in):
    files = PROJECT | {"regressions/wide.toml": UNGROUPED.replace("64", "128")}
    ran = pytest_in(files, "-ktest_replay")
    assert ran.status == FAILED
    assert "nothing was checked, since every fixture was skipped" in ran.output
    assert pytest_in(files | {"regressions/taken.toml": UNGROUPED}, "-ktest_replay").status == OK


def test_a_table_for_a_misspelt_function_fails_and_one_for_its_neighbour_does_not(pytest_in):
    files = PROJECT | {"my_kernel.py": f"{FIXED}\nattention2 = attention"}
    ran = pytest_in(files | table('examples = 1\nbackend."my_kernel.py:atention".time = 5'))
    assert ran.status == FAILED
    assert "backend.my_kernel.py:atention: " in ran.output
    assert pytest_in(files | table(f'examples = 1\nbackend."{SPEC}2".time = 5')).status == OK


def test_each_fixture_is_a_test_and_code_that_one_names_is_not_run(pytest_in):
    files = {
        "my_kernel.py": "open('ran', 'w')",
        "regressions/broken.json": "{",
        "regressions/foreign.toml": f'backend = "{SPEC}"\n{UNGROUPED}',
        "regressions/more/good.toml": f'backend = "tiled"\n{UNGROUPED}',
    }
    ran = pytest_in(EVERY_BACKEND | files, "-ktest_replay")
    assert "2 failed, 1 passed" in ran.output
    assert "broken.json: not valid JSON" in ran.output
    assert f"names {SPEC}, which is not a registered backend; name it in suite()" in ran.output
    assert not Path("ran").exists()


def test_an_interrupted_run_from_a_subfolder_still_shows_its_finding(
    pytest_in, tmp_path, monkeypatch, request
):
    hook = f"""
    if any('"shrunk": true' in path.read_text() for path in pathlib.Path().glob("regr*/*.json")):
        os.kill({os.getpid()}, signal.SIGINT)
        time.sleep(1000)
    """
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    files = PROJECT | {"my_kernel.py": with_hook(BUGGY, hook)}
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path / "tests")
    ran = pytest_in({f"tests/{name}": text for name, text in files.items()} | table("seed = 1"))
    assert ran.status == pytest.ExitCode.INTERRUPTED
    (path,) = saved(tmp_path)
    assert f"pagefuzz replay regressions/{path.name} --backend tests/{SPEC}" in ran.output
    assert f"paths and commands start from {tmp_path}" in ran.output


def test_a_report_that_cannot_be_written_fails_the_run(pytest_in):
    assert pytest_in(PROJECT, "--fuzz-report=my_kernel.py/page.html").status == USAGE
    ran = pytest_in(PROJECT | table('report = "my_kernel.py/page.html"'), "--fuzz-examples=1")
    assert ran.status == FAILED
    assert "my_kernel.py/page.html: " in ran.output


def test_suite_takes_names_and_not_functions():
    with pytest.raises(TypeError, match=r"takes names such as 'my_kernel\.py:attention'"):
        suite(print)


def test_the_reference_lists_every_flag(pytest_in):
    flags = set(re.findall(r"--fuzz-[\w-]+", pytest_in({}, "--help").output))
    assert flags == set(re.findall(r"--fuzz-[\w-]+", REFERENCE))
