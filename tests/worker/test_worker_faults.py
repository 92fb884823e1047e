"""Whatever the backend does to its process becomes a verdict, and the next scenario runs."""

import pytest
import unruly
from building import eager, layer, pool, row, scenario
from processes import eventually
from unruly_runs import STEP, acting, assert_passes, worker_for

from pagefuzz._worker.worker import decoded


@pytest.fixture
def worker():
    with worker_for() as started:
        yield started


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (unruly.abort, "the process died of SIGABRT"),
        (unruly.segfault, "the process died of SIGSEGV"),
        (unruly.leave, "the process exited with status 7"),
        (unruly.leave_quietly, "the process exited with status 0"),
    ],
    ids=["abort", "segfault", "exit 7", "exit 0"],
)
def test_a_death_is_a_crash(worker, act, message):
    (failure,) = worker.run(acting(act)).failures
    assert (failure.check, failure.message) == ("crash", message)
    assert_passes(worker)


def test_a_crash_keeps_its_own_last_words_and_the_backends_frames(worker):
    assert_passes(worker, unruly.chatter)
    log = worker.run(acting(unruly.abort)).failures[0].log
    assert log.startswith("assertion failed in kernel.cu")
    assert "in attention" in log
    assert "drive.py" not in log
    assert unruly.__file__ not in log


def test_a_hang_is_cut_short(worker):
    (failure,) = worker.run(acting(unruly.hang), timeout=0.2).failures
    assert (failure.check, failure.message) == ("hang", "no answer within 0.2 s")
    assert_passes(worker)


def test_on_a_cpu_a_large_step_gets_more_time_before_it_counts_as_hung(worker):
    pages = range(1, 513)
    large = scenario(
        eager(row(0, 2048, 2048, pages)),
        layers=[layer(q_heads=64, head_dim=8)],
        pools=[pool(pages=513)],
        knobs=acting(unruly.hang).knobs,
    )
    worker.timeout = 0.1
    messages = [worker.run(each).failures[0].message for each in (acting(unruly.hang), large)]
    assert messages == ["no answer within 0.1 s", "no answer within 1 s"]


def test_a_stack_dump_in_an_operator_names_the_code_that_called_it(worker):
    (failure,) = worker.run(acting(unruly.abort_in_operator)).failures
    assert "in abort_in_operator" in failure.log
    assert "redispatch" not in failure.log


def test_an_exception_keeps_the_process_and_a_crash_does_not(worker):
    assert worker.run(acting(unruly.fail)).failures[0].message == "ValueError: bad shape"
    assert_passes(worker)
    assert list(map(decoded, worker.history())) == [acting(unruly.fail), acting(unruly.behave)]
    worker.run(acting(unruly.leave))
    assert_passes(worker)
    assert list(map(decoded, worker.history())) == [acting(unruly.behave)]


def test_what_the_backend_prints_reaches_neither_the_verdict_nor_the_terminal(capfd):
    with worker_for() as worker:
        for _ in range(2):
            assert_passes(worker, unruly.chatter)
    assert capfd.readouterr() == ("", "")


def test_a_refreshed_worker_has_forgotten_what_it_ran():
    with worker_for("right_only_once") as worker:
        assert [bool(worker.run(scenario(STEP)).failures) for _ in range(2)] == [False, True]
        for _ in range(2):
            worker.refresh()
            assert not worker.run(scenario(STEP)).failures


def test_each_kernel_is_compiled_once_on_a_scenario_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv(unruly.FOLDER, str(tmp_path))
    compiles = []
    with worker_for("compiled") as worker:
        worker.on_compile = compiles.append
        for head_dim in (16, 16, 32):
            worker.run(scenario(eager(row(0, 1, 3, [1])), layers=[layer(head_dim=head_dim)]))
    assert compiles == ["float16, head size 16", "float16, head size 32"]
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert [(dim, kv_len == "3") for dim, kv_len in calls] == [
        ("16", False),
        ("16", True),
        ("16", True),
        ("32", False),
        ("32", True),
    ]


def test_a_compile_that_has_no_room_waits_its_turn_and_blocks_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv(unruly.FOLDER, str(tmp_path))
    built, new = (scenario(STEP, layers=[layer(head_dim=dim)]) for dim in (16, 32))
    with worker_for("compiled") as worker:
        worker.run(built)
        with monkeypatch.context() as full:
            for limit in ("_ALWAYS_IN_BACKGROUND", "_MOST_IN_BACKGROUND"):
                full.setattr(f"pagefuzz._worker.worker.{limit}", 0)
            assert (worker.is_ready_for(built), worker.is_ready_for(new)) == (True, False)
            assert "32" not in (tmp_path / "calls").read_text()
        assert eventually(lambda: worker.is_ready_for(new))


def test_a_process_is_replaced_once_its_history_is_large(worker, monkeypatch):
    assert_passes(worker)
    monkeypatch.setattr("pagefuzz._worker.worker._MAX_HISTORY_BYTES", len(worker.history()[0]))
    lengths = []
    for _ in range(3):
        assert_passes(worker)
        lengths.append(len(worker.history()))
    assert lengths == [2, 1, 2]
