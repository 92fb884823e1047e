"""The way from `pip install` to a regression test, as docs/ci.md tells it."""

import json
import shutil
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.users import BUGGY, CHECKOUT, FIXED, command, example, run, saved, with_hook, write

WATCH = """
pathlib.Path("child.origin").write_text(sys.modules["pagefuzz._worker.child"].__file__)
with open(os.environ.get("PYTEST_XDIST_WORKER", "main") + ".calls", "a") as calls:
    print(given["q"].shape, given["kv_lens"].tolist(), file=calls)
"""
CONFTEST = """
import pathlib, sys
pathlib.Path("plugin.origin").write_text(sys.modules["pagefuzz._pytest.plugin"].__file__)
"""


def succeed(words, folder, **environ):
    status, output = run(list(map(str, words)), folder, **environ)
    assert status == 0, output


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new one, with the wheel in it. The dependencies are borrowed, after its own packages."""
    top = tmp_path_factory.mktemp("wheel")
    # A copy, since a build leaves files behind.
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    source = shutil.copytree(CHECKOUT, top / "source", symlinks=True, ignore=litter)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-index", "--no-deps", "--no-cache-dir"]
    succeed([*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", top, "."], source)
    shutil.rmtree(source)

    venv.create(top / "venv", symlinks=True)
    pip += ["--python", top / "venv/bin/python"]
    succeed([*pip, "install", *offline, "--no-compile", *top.glob("*.whl")], top, PYTHONPATH="")
    (packages,) = top.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(sys.path))
    return top / "venv"


def pytest_in(environment, folder, *more):
    """The exit status, the output, and JUnit's test cases."""
    words = [str(environment / "bin/python"), "-m", *command("pytest -n auto"), *more]
    status, output = run(words, folder, PYTEST_XDIST_AUTO_NUM_WORKERS="2", PYTHONPATH="")
    return status, output, list(ElementTree.parse(folder / "junit.xml").iter("testcase"))


@pytest.fixture(scope="module")
def first_run(environment, tmp_path_factory):
    files = {
        "my_kernel.py": with_hook(BUGGY, WATCH),
        "test_my_kernel.py": example("test_my_kernel.py"),
        "conftest.py": CONFTEST,
    }
    folder = write(tmp_path_factory.mktemp("project"), files)
    return folder, *pytest_in(environment, folder, "--fuzz-examples=15", "--fuzz-seed=1")


def test_the_adapter_takes_at_most_15_lines():
    assert len(BUGGY.splitlines()) <= 15


def test_the_installed_copy_is_the_one_that_runs(environment, first_run):
    for name in ("plugin.origin", "child.origin"):
        assert Path((first_run[0] / name).read_text()).is_relative_to(environment)
    succeed([environment / "bin/pagefuzz", "--help"], first_run[0])


def test_two_workers_end_with_one_shrunk_fixture(first_run):
    folder, status, output, _ = first_run
    assert status == pytest.ExitCode.TESTS_FAILED, output
    (path,) = saved(folder)
    fixture = json.loads(path.read_text())
    (layer,), (step,) = fixture["scenario"]["layers"], fixture["scenario"]["steps"]
    assert fixture["shrunk"]
    assert (layer["q_heads"], layer["kv_heads"], len(step["rows"])) == (4, 2, 1)
    assert ": 1 finding\n" in output
    assert f"the same defect as regressions/{path.name}" in output
    assert f"pagefuzz replay regressions/{path.name} --backend my_kernel.py:attention" in output


def test_each_worker_draws_its_own_scenarios(first_run):
    first, second = (path.read_text() for path in first_run[0].glob("gw*.calls"))
    assert first != second


def test_junit_holds_the_finding_and_the_seed(first_run):
    folder, _, _, cases = first_run
    searches = [case for case in cases if case.get("name").startswith("test_fuzz")]
    texts = [case.find("failure").text for case in searches]
    assert len(texts) == 2
    assert any("wrong output" in text and saved(folder)[0].name in text for text in texts)
    for case in searches:
        properties = {each.get("name"): each.get("value") for each in case.iter("property")}
        assert "windows" in properties.pop("not_tested")
        assert properties == {"seed": "1", "scenarios": "15", "status": "findings"}


def test_the_fixture_becomes_an_expected_failure_and_then_a_regression(
    environment, first_run, tmp_path
):
    files = {name: example(name) for name in ("test_my_kernel.py", "regressions/ledger.toml")}
    write(tmp_path, files | {"my_kernel.py": BUGGY})
    shutil.copy(*saved(first_run[0]), tmp_path / "regressions/kv-heads.json")

    def rerun(*more):
        return pytest_in(environment, tmp_path, "-n0", "--fuzz-seed=1", *more)[:2]

    status, output = rerun("--fuzz-examples=15")
    assert status == 0, output
    assert "1 passed, 1 xfailed" in output
    assert "failures excused as known defects: kv-head-order" in output

    write(tmp_path, {"my_kernel.py": FIXED})
    status, output = rerun("-k", "test_replay")
    assert status == pytest.ExitCode.TESTS_FAILED
    assert "passed, but the ledger expects a failure" in output

    (tmp_path / "regressions/ledger.toml").unlink()
    status, output = rerun("--fuzz-examples=15")
    assert status == 0, output
    assert "2 passed" in output
