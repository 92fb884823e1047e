"""SGLang's real scheduler, radix cache, allocator and runner, with a CPU for the GPU."""

import json
import os
import shlex
import shutil
import signal
import tomllib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from engine_runs import HERE, LAYER, searched, setup_of
from interpreting import needs_the_interpreter
from msgspec.structs import replace

from pagefuzz._cli.main import main
from pagefuzz._engines.session import Refused, Session
from pagefuzz.scenario._workload import Request, Workload

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("sglang", "setproctitle"))) or version("sglang") != "1.0.1",
    reason="the stand-in is for SGLang 1.0.1, with what its scheduler imports",
)
PRODUCTION = """
    --model-path org/model --port 8000 --api-key SECRET --admin-api-key=SECRET --tp 4 --page-size 4
    --attention-backend triton --triton-attention-num-kv-splits 1 --context-length 128
    --dtype float16 --speculative-algo EAGLE --speculative-draft-model-path SECRET
    --speculative-num-draft-tokens 3
"""
NATIVE = ("--attention-backend", "torch_native", "--page-size", "4", "--chunked-prefill-size", "24")
LAYERS = (replace(LAYER, window=6), replace(LAYER, id=1))
WORKLOAD = Workload(
    requests=(
        Request(id=0, prompt=30, answer=20, shared=16),
        Request(id=1, prompt=17, answer=20, shared=16, forks=2, arrival=3),
        Request(id=2, prompt=3, answer=9, abort_after=3),
    ),
    spare_cache=4,
)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture
def folder(recordings):
    for path in recordings.iterdir():
        path.unlink()
    return recordings


@pytest.fixture(scope="module")
def session(recordings, tmp_path_factory):
    # The checkout's entry points, which an older editable install lacks.
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["sglang.srt.plugins"]["pagefuzz"]
    site = tmp_path_factory.mktemp("site")
    (info := site / "checkout-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: checkout")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\npagefuzz = {target}")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PAGEFUZZ_RECORD", str(recordings))
        patch.setenv("TRITON_INTERPRET", "1")
        spec, flags = f"{HERE / 'sglang_on_cpu.py'}:SglangOnCpu", tuple(shlex.split(PRODUCTION))
        with Session(spec, flags, timeout=600) as session:
            yield session


def test_only_flags_that_bear_on_attention_are_kept(session):
    flags, notes = session.description.flags, session.description.notes
    assert "SECRET" not in " ".join(flags + notes)
    assert {"--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=3"} <= set(flags)
    assert notes[0].endswith(
        "--model-path, --port, --api-key, --admin-api-key, --tp, --speculative-draft-model-path"
    )


def test_it_takes_every_setting_that_is_drawn_or_tried(session):
    choices = session.description.choices
    without = session.start(setup_of(*NATIVE)).without.values()
    flags = [*" ".join(map(" ".join, choices)).split(), *(x for each in without for x in each)]
    # Flags are read in order, so only the last is refused.
    with pytest.raises(Refused, match="--page-size: invalid int value: 'last'"):
        session.start(setup_of(*flags, "--page-size", "last"))


@pytest.mark.parametrize("more", ["--enable-mixed-chunk", "--disable-overlap-schedule"])
def test_every_token_is_right_and_breaks_no_rule(session, folder, more):
    setup = setup_of(*NATIVE, more)
    result = session.run(setup, WORKLOAD)
    assert result.failure is None
    assert result.tokens >= 30 + 3 * 19
    reached = {"prefix hits", "prompt chunks", "preemptions", "reused pages", "forks", "aborts"}
    assert reached <= result.activities.keys()
    assert session.run(setup, WORKLOAD) == result
    assert not list(folder.iterdir())


def test_it_uses_only_the_loopback_address_and_leaves_no_file(session):
    session.run(
        setup_of(*NATIVE, "--disable-overlap-schedule"), Workload(requests=(WORKLOAD.requests[2],))
    )
    sockets = psutil.Process(session._pid).net_connections()
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    assert not list(Path("/dev/shm").glob(f"*pagefuzz{session._pid}_*"))


needs_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ("ninja", "c++"))), reason="n-gram lookup is C++"
)


@needs_cpp
@needs_the_interpreter
def test_drafts_and_a_window_pool_are_judged_and_recorded(session, folder):
    layers = tuple(replace(each, q_heads=2, kv_heads=1) for each in LAYERS)
    setup = setup_of(*session.description.flags, layers=layers)
    result = session.run(setup, Workload(requests=(Request(id=0, prompt=60, answer=8),), seed=1))
    assert result.failure is None
    assert {"accepted drafts", "rejected drafts"} <= result.activities.keys()
    os.kill(session._pid, signal.SIGUSR2)
    session.run(setup, Workload(requests=(Request(id=0, prompt=1),)))
    incidents = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    assert [(x.get("window"), len(x["steps"])) for x in incidents] == [
        (6, result.steps),
        (None, result.steps),
    ]
    assert main(["replay", str(folder), "--backend", "tiled"]) == 0


@needs_cpp
@needs_the_interpreter
def test_an_answer_that_an_abort_leaves_too_long_is_a_known_defect(session):
    layers = tuple(replace(each, q_heads=2, kv_heads=1) for each in LAYERS)
    setup = setup_of(*session.description.flags, layers=layers)
    aborted = Request(id=60, prompt=1, answer=2, abort_after=1)
    result = session.run(
        setup,
        Workload(
            requests=(aborted, Request(id=61, prompt=3, text=1, shared=3)),
            seed=2774083025,
            spare_cache=64,
        ),
    )
    assert "past its limit of 2" in result.failure.message
    assert "max_new_tokens" in result.known


@pytest.mark.parametrize(
    ("layers", "entry"),
    [
        (LAYERS, "sglang-native-reads-other-pool"),
        ((replace(LAYER, window=1), LAYERS[1]), "sglang-window-of-one"),
    ],
)
def test_its_known_defects_are_excused(session, layers, entry):
    setup = setup_of(*NATIVE, layers=layers)
    assert session.run(setup, WORKLOAD).known.startswith(entry)


def test_a_planted_fault_is_found_and_shrunk(session, tmp_path):
    setup = setup_of(*NATIVE, "--fault=rows_not_moved_up")
    (finding,) = searched(session, tmp_path, setup, examples=20, exitfirst=True).findings
    assert finding.fixture.failure.check == "output"
    assert len(finding.fixture.workload.requests) == 2


def test_the_recorder_blames_a_planted_allocator(session, folder, capsys):
    early = (Request(id=0, prompt=4, answer=6), Request(id=1, prompt=4, answer=6))
    workload = Workload(
        requests=(*early, Request(id=2, prompt=1, answer=3, arrival=2)), spare_cache=100
    )
    assert session.run(setup_of(*NATIVE, "--fault=page_given_twice"), workload).failure
    assert main(["replay", str(folder), "--backend", "tiled"]) == 1
    assert "the allocator is at fault" in capsys.readouterr().out
