"""Workers on hosts of their own, which here are folders and servers on the loopback address."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest
from cli.users import (
    BUGGY,
    FIXED,
    command,
    ending,
    example,
    run,
    saved,
    stalled,
    stalling_once_saved,
    started,
    with_hook,
    write,
)
from processes import all_end, family_of

TESTS = {"test_my_kernel.py": example("test_my_kernel.py")}
PYTEST = [sys.executable, "-m", "pytest"]


def serving(stack, folder):
    """A server on a free port, and that port."""
    words = [word.replace(":8888", ":0") for word in command("python -m execnet")[1:]]
    server = stack.enter_context(started([sys.executable, *words], folder, PYTHONUNBUFFERED="1"))
    greeting = next(line for line in server.stdout if "Accept loop" in line)
    return server, greeting.rstrip(")\n").rpartition(" ")[2]


def test_findings_come_back_from_hosts_even_if_one_is_killed(tmp_path):
    changes_q = stalling_once_saved(with_hook(FIXED, "given['q'].add_(1)"), '"shrunk": true')
    adapters = {"controller": FIXED, "survivor": BUGGY, "victim": changes_q}
    controller, survivor, victim = (
        write(tmp_path / name, TESTS | {"my_kernel.py": adapter})
        for name, adapter in adapters.items()
    )
    with ExitStack() as stack:
        (doomed, first), (_, second) = serving(stack, victim), serving(stack, survivor)
        *words, tx, worker = command("pytest -d")[1:]
        for port in (first, second):
            words += [tx, worker.replace("8888", port)]
        words += ["--fuzz-examples=15", "--fuzz-seed=1", "--fuzz-timeout=600"]
        process = stack.enter_context(started([*PYTEST, *words], controller))
        stalled(victim)
        family = family_of(doomed.pid)
        os.kill(doomed.pid, signal.SIGKILL)
        assert all_end(family)
        status, output = ending(process)

    assert status == pytest.ExitCode.TESTS_FAILED, output
    fixtures = [json.loads(path.read_text()) for path in saved(controller)]
    assert [(each["failure"]["check"], each["shrunk"]) for each in fixtures] == [
        ("inputs", True),
        ("output", True),
    ]
    for text in ("crashed while running", "an input was changed", "wrong output", ": 2 findings"):
        assert text in output
    assert str(survivor / "regressions") not in output


@pytest.mark.parametrize("ctrl_c", [True, False], ids=["ctrl-c", "killed"])
def test_a_stopped_controller_leaves_its_findings_and_no_process(tmp_path, ctrl_c):
    write(tmp_path, TESTS | {"my_kernel.py": stalling_once_saved(BUGGY, '"shrunk": true')})
    words = [*PYTEST, "-n1", "--fuzz-seed=1", "--fuzz-timeout=600"]
    with started(words, tmp_path, TMPDIR=str(tmp_path)) as process:
        stalled(tmp_path)
        family = family_of(process.pid)
        if ctrl_c:
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        assert all_end(family)
        status, output = ending(process)
    (path,) = saved(tmp_path)
    assert json.loads(path.read_text())["shrunk"]
    if ctrl_c:
        assert status == pytest.ExitCode.INTERRUPTED, output
        assert f"Saved as regressions/{path.name}" in output


def test_a_replacement_worker_collects_the_same_tests_though_a_fixture_has_appeared(tmp_path):
    tests = """
import os, pathlib
from pagefuzz.testing import suite

def test_saves_a_fixture_and_dies():
    os.mkdir("regressions")
    pathlib.Path("regressions/new.json").write_text("{}")
    os._exit(1)

_, test_replay = suite("tiled")
"""
    _, output = run([*PYTEST, "-n1"], write(tmp_path, {"test_it.py": tests}))
    assert "replacing crashed worker" in output
    assert "1 failed, 1 skipped" in output


def test_workers_that_each_run_every_test_draw_different_scenarios(tmp_path):
    conftest = """
import pytest

def pytest_pyfunc_call(pyfuncitem):
    pytest.xfail("stream " + pyfuncitem.funcargs["pagefuzz_case"].stream)
"""
    words = [*PYTEST, "-n2", "--dist=each", "--fuzz-backend=tiled", "-rx", "-ktest_fuzz"]
    words += ["--fuzz-examples=1"]
    _, output = run(words, write(tmp_path, {"conftest.py": conftest}), COLUMNS="200")
    streams = [line.split()[-1] for line in output.splitlines() if line.startswith("XFAIL")]
    assert len(streams) == len(set(streams)) == 2, output
