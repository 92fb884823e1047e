import json
import os
import signal
from pathlib import Path

import pytest
from cli.users import (
    BUGGY,
    FIXED,
    PAGEFUZZ,
    SPEC,
    UNGROUPED,
    command,
    ending,
    run,
    saved,
    stalled,
    stalling_once_saved,
    started,
    with_hook,
    write,
)
from processes import all_end, eventually, family_of, parent_of

from pagefuzz._search.job import load_jobs
from pagefuzz._search.jobs import shared_out
from pagefuzz._settings import Settings
from pagefuzz._store.fixture import load_fixture
from pagefuzz._worker.messages import Target

TWO_JOBS = [*PAGEFUZZ, *command(f"pagefuzz fuzz --backend {SPEC} --time")[1:], "-j2", "--seed=1"]
TWO_JOBS += ["--timeout=600"]


def results(folder):
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


def planned(backends, at_once, **settings):
    targets = [Target(str(number)) for number in range(backends)]
    return shared_out(load_jobs(Settings(**settings), targets, required=True), at_once)


@pytest.mark.parametrize(("backends", "at_once"), [(1, 1), (1, 4), (3, 1), (3, 2), (2, 16)])
def test_jobs_share_the_time_the_examples_and_the_floor_and_no_stream(backends, at_once):
    jobs, others = (
        planned(backends, at_once, time=60, examples=90, min_scenarios=21, shard=shard)
        for shard in ("1/11", "11/11")
    )
    assert sum(job.settings.time for job in jobs) == 60 * at_once
    for target in {job.target for job in jobs}:
        assert sum(job.settings.examples for job in jobs if job.target == target) == 90
        assert sum(job.min_scenarios for job in jobs if job.target == target) == 21
    assert len({(job.target, job.stream) for job in jobs + others}) == 2 * len(jobs)


def test_no_job_is_started_for_no_example():
    assert [job.settings.examples for job in planned(1, 8, examples=2)] == [1, 1]


def test_a_backends_own_time_is_not_shared():
    jobs = planned(3, 1, time=30, by_backend={"1": {"time": 100}})
    assert [job.settings.time for job in jobs] == [10, 100, 10]


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_x_stops_every_search_at_the_first_finding(pagefuzz, tmp_path, jobs):
    write(tmp_path, {"my_kernel.py": BUGGY})
    backends = [f"--backend={SPEC}", "--backend=tiled", "--backend=flex"]
    words = ["fuzz", *backends, jobs, "-x", "--time=9999", "--seed=1", "--json=results.json"]
    status, output = pagefuzz(*words)
    first, _, last = results(tmp_path)["backends"]
    assert (status, len(first["findings"])) == (1, 1), output
    assert first["findings"][0]["fixture"]["shrunk"]
    assert last["skipped"] == "the run stopped at its first finding"


def test_two_jobs_draw_their_own_scenarios_and_end_with_one_finding(pagefuzz, tmp_path):
    logging = "print(given['kv_lens'], file=open(f'calls-{os.getppid()}', 'a'))"
    write(tmp_path, {"my_kernel.py": with_hook(BUGGY, logging)})
    status, output = pagefuzz(*TWO_JOBS[len(PAGEFUZZ) :], "--examples=30")
    (backend,) = results(tmp_path)["backends"]
    (finding,) = backend["findings"]
    assert (status, backend["scenarios"]) == (1, 30), output
    assert saved(tmp_path) == [tmp_path / finding["path"]]
    first, second = (path.read_text() for path in tmp_path.glob("calls-*"))
    assert first != second


def test_ctrl_c_stops_every_job_and_keeps_the_finding(tmp_path):
    write(tmp_path, {"my_kernel.py": stalling_once_saved(BUGGY, '"shrunk": true')})
    with started(TWO_JOBS, tmp_path) as process:
        stalled(tmp_path, 2)
        family = family_of(process.pid)
        # As `timeout` does it.
        os.kill(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGINT)
        status, output = ending(process)
    assert all_end(family)
    assert status == results(tmp_path)["exit"] == 130, output
    assert "Traceback" not in output
    (backend,) = results(tmp_path)["backends"]
    assert backend["error"] is None
    assert saved(tmp_path) == sorted(tmp_path / each["path"] for each in backend["findings"])
    assert backend["findings"][0]["fixture"]["shrunk"]
    assert f"Saved as {backend['findings'][0]['path']}" in output


def test_a_search_that_is_stopped_in_a_hang_is_not_clean(tmp_path):
    hook = """
    print(file=open("calls", "a"), flush=True)
    if os.path.getsize("calls") > 100:
        pathlib.Path(f"stalled-{os.getpid()}-{os.getppid()}").touch()
        time.sleep(1000)
    """
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, hook)})
    words = [*PAGEFUZZ, "fuzz", "--backend", SPEC, "--seed=1", "--min-scenarios=1"]
    with started([*words, "--json=results.json"], tmp_path) as process:
        stalled(tmp_path)
        os.killpg(process.pid, signal.SIGINT)
        status, output = ending(process)
    (backend,) = results(tmp_path)["backends"]
    assert backend["scenarios"] >= backend["min_scenarios"]
    assert (status, backend["status"], backend["unfinished"]) == (130, "inconclusive", 1)
    assert "stopped before its end" in output


def test_a_search_that_is_stopped_in_its_first_case_is_not_skipped(tmp_path):
    hook = """
    pathlib.Path(f"stalled-{os.getpid()}-{os.getppid()}").touch()
    time.sleep(1000)
    """
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, hook)})
    words = [*PAGEFUZZ, "fuzz", "--backend", SPEC, "--backend=tiled", "--json=results.json"]
    with started(words, tmp_path) as process:
        stalled(tmp_path)
        os.killpg(process.pid, signal.SIGINT)
        ending(process)
    hung, waiting = results(tmp_path)["backends"]
    assert (hung["status"], hung["scenarios"], waiting["status"]) == ("inconclusive", 0, "skipped")


def test_ctrl_c_while_torch_loads_prints_no_traceback(tmp_path):
    def is_loading_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    with started([*PAGEFUZZ, "fuzz", "--backend=tiled"], tmp_path) as process:
        assert eventually(lambda: any(map(is_loading_torch, family_of(process.pid))))
        family = family_of(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        status, output = ending(process)
    assert all_end(family)
    assert (status, "Traceback" in output) == (130, False), output


def test_sigterm_during_shrinking_keeps_the_case_as_it_was_found(pagefuzz, tmp_path):
    hook = f"""
    if list(pathlib.Path().glob("regressions/*.json")):
        os.kill({os.getpid()}, signal.SIGTERM)
        time.sleep(1000)
    """
    write(tmp_path, {"my_kernel.py": with_hook(BUGGY, hook)})
    status, output = pagefuzz("fuzz", "--backend", SPEC, "--seed=1")
    (path,) = saved(tmp_path)
    assert status == 130
    assert f"Saved, not fully shrunk, as regressions/{path.name}" in output


def test_a_killed_parent_leaves_no_process_and_no_broken_file(tmp_path):
    write(tmp_path, {"my_kernel.py": stalling_once_saved(BUGGY, '"failure"')})
    with started(TWO_JOBS, tmp_path, TMPDIR=str(tmp_path)) as process:
        backends = [backend for backend, _ in stalled(tmp_path, 2)]
        family = family_of(process.pid)
        process.kill()
    assert set(backends) < set(family)
    assert all_end(family)
    assert {load_fixture(path).failure.check for path in saved(tmp_path)} == {"output"}


def test_a_killed_job_is_an_error_and_the_other_goes_on(tmp_path):
    hook = """
    try:
        os.mkdir("first")
    except FileExistsError:
        return out
    pathlib.Path(f"stalled-{os.getpid()}-{os.getppid()}").touch()
    time.sleep(1000)
    """
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, hook)})
    with started([*TWO_JOBS, "--examples=6"], tmp_path, TMPDIR=str(tmp_path)) as process:
        ((_, server),) = stalled(tmp_path)
        family = family_of(parent_of(server))
        os.kill(family[0], signal.SIGKILL)
        status, output = ending(process)
    assert all_end(family)
    (backend,) = results(tmp_path)["backends"]
    assert (status, backend["scenarios"]) == (2, 3), output
    assert backend["error"] == "a search ended: the process died of SIGKILL"


def test_a_backend_dumps_no_core_and_is_not_blamed_for_a_killed_fork_server(tmp_path):
    hook = """
    import resource
    pathlib.Path("limit").write_text(str(resource.getrlimit(resource.RLIMIT_CORE)[0]))
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)
    """
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, hook), "case.toml": UNGROUPED})
    with_cores = ["sh", "-c", 'ulimit -c "$(ulimit -Hc)"; exec "$@"', "sh"]
    words = [*with_cores, *PAGEFUZZ, "replay", "case.toml", "--backend", SPEC]
    status, output = run(words, tmp_path)
    assert (status, "fork server was killed" in output) == (2, True), output
    assert (tmp_path / "limit").read_text() == "0"
