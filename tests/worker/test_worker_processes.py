"""No process outlives its parent, not even one that the backend started."""

import os
import signal
import subprocess
import sys

import pytest
import unruly
from msgspec import json
from processes import all_end, is_running
from unruly_runs import acting, assert_passes, started_processes, worker_for

from pagefuzz._errors import ToolError
from pagefuzz._worker.process import call

PARENT = """
import sys
import msgspec
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario

worker = Worker(Target(sys.argv[1], "cpu"), timeout=600)
print("torch" in sys.modules, flush=True)
worker.run(msgspec.json.decode(sys.argv[2], type=Scenario))
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv(unruly.FOLDER, str(tmp_path))


def test_closing_a_worker_ends_what_its_backend_started(tmp_path):
    with worker_for() as worker:
        assert_passes(worker, unruly.start_helper)
        _, child, helper = started_processes(tmp_path)
        assert is_running(child)
        assert is_running(helper)
    assert all_end([child, helper])


def test_a_crash_is_a_crash_while_a_helper_holds_the_childs_pipe_open(tmp_path):
    with worker_for() as worker:
        (failure,) = worker.run(acting(unruly.start_helper_and_abort), timeout=10).failures
        assert (failure.check, failure.message) == ("crash", "the process died of SIGABRT")
        assert all_end(started_processes(tmp_path)[1:])


def test_a_child_that_is_killed_between_scenarios_is_not_a_finding(tmp_path):
    with worker_for() as worker:
        assert_passes(worker, unruly.start_helper)
        _, child, _ = started_processes(tmp_path)
        os.killpg(child, signal.SIGKILL)
        assert all_end([child])
        assert worker.run(acting(unruly.behave)).failures == ()
        assert_passes(worker)


def test_a_killed_parent_takes_a_hung_child_and_its_helper_along(tmp_path):
    hanging = json.encode(acting(unruly.start_helper_and_hang)).decode()
    command = [sys.executable, "-c", PARENT, f"{unruly.__file__}:attention", hanging]
    environ = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as parent:
        try:
            parent_has_torch = parent.stdout.readline()
            processes = started_processes(tmp_path)
            assert all(map(is_running, processes))
        finally:
            parent.kill()
    assert all_end(processes)
    assert parent_has_torch == "False\n"


def test_a_call_gives_its_result_or_says_what_went_wrong():
    assert call("add", "operator:add", 1, 2) == 3
    with pytest.raises(ToolError, match=r"(?s)^could not divide: .*ZeroDivisionError"):
        call("divide", "operator:truediv", 1, 0)
    with pytest.raises(ToolError, match=r"^could not go on: the process died of SIGABRT"):
        call("go on", "os:abort")


def test_a_worker_keeps_to_one_core_in_numpy():
    assert call("multiply", "unruly:threads_that_numpy_starts") == 0


def test_an_interpreted_child_inherits_no_imports_from_the_fork_server(monkeypatch):
    assert call("find the server", "os:getppid") != os.getpid()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert call("find the parent", "os:getppid") == os.getpid()
