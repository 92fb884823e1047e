"""vLLM's real scheduler, cache manager and runner, with a CPU standing in for the GPU."""

import json
import os
import shlex
import signal
from importlib.metadata import version
from importlib.util import find_spec

import psutil
import pytest
from engine_runs import HERE, LAYER, setup_of
from msgspec.structs import replace

from pagefuzz._cli.main import main
from pagefuzz._engines.session import Session
from pagefuzz._store.fixture import load_fixture
from pagefuzz.scenario._workload import Request, Workload

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("vllm", "openai_harmony", "compressed_tensors")))
    or version("vllm") != "0.36.0",
    reason="the stand-in is for vLLM 0.36.0, with what its engine imports",
)
PRODUCTION = """
    org/model --port 8000 --api-key SECRET --hf-token=SECRET -tp 4 --enforce_eager --block-size 16
    --kv-transfer-config '{"kv_ip": "SECRET"}' --max-num-batched-tokens=24 --max-num-seqs 4
    -sc '{"method": "eagle", "model": "SECRET", "num_speculative_tokens": 2}' --max-model-len 128
"""
LAYERS = (replace(LAYER, window=20), replace(LAYER, id=1))
# The second and third read a page in the very step that writes it.
WORKLOAD = Workload(
    requests=(
        Request(id=0, prompt=30, answer=9),
        Request(id=1, prompt=17, answer=2, shared=16, text=1, forks=2, arrival=3),
        Request(id=2, prompt=3, answer=9, abort_after=3),
    ),
    spare_cache=100,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def session(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAGEFUZZ_RECORD", str(folder))
        spec, flags = f"{HERE / 'vllm_on_cpu.py'}:VllmOnCpu", tuple(shlex.split(PRODUCTION))
        with Session(spec, flags, timeout=600) as session:
            yield session


@pytest.fixture(scope="module")
def setup(session):
    return setup_of(*session.description.flags, layers=LAYERS)


@pytest.fixture(scope="module")
def result(session, setup):
    return session.run(setup, WORKLOAD)


def test_only_flags_that_bear_on_attention_are_kept(session):
    flags, notes = session.description.flags, session.description.notes
    assert "SECRET" not in " ".join(flags + notes)
    assert {"--enforce_eager", "-sc.num_speculative_tokens=2"} <= set(flags)
    assert notes[0].endswith("--port, --api-key, --hf-token, -tp, --kv-transfer-config")


def test_every_token_is_right(result):
    assert result.failure is None
    assert result.tokens >= 30 + 8 + 17 + 3
    assert {"prompt chunks", "rejected drafts", "forks", "aborts"} <= result.activities.keys()


def test_it_uses_only_the_loopback_address(session, result):
    sockets = psutil.Process(session._pid).net_connections()
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}


def test_a_recording_replays_as_an_incident(session, setup, result, folder):
    assert not list(folder.iterdir())
    os.kill(session._pid, signal.SIGUSR2)
    session.run(setup, Workload(requests=(Request(id=7, prompt=5),)))
    paths = sorted(folder.iterdir())
    assert [json.loads(path.read_text()).get("window") for path in paths] == [20, None]
    # One step has become two.
    assert len(load_fixture(paths[0]).scenario.steps) == result.steps + 1
    assert main(["replay", str(folder), "--backend", "tiled"]) == 0
