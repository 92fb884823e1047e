"""The engines' own glue under Triton's interpreter: right as it is, and found out when broken."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from building import eager, layer, pool, replay, row, scenario
from interpreting import needs_the_interpreter
from msgspec.structs import replace

from pagefuzz._engines.incident import incident_of
from pagefuzz._engines.protocol import Batch
from pagefuzz._store.fixture import load_fixture
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario._supports import refusal

pytestmark = needs_the_interpreter

FAULTY = Path(__file__).with_name("faulty_engines.py")
FAULTS = ["rtp-llm-980", "trtllm-17643", "atom-1412", "trtllm-16714"]
KNOBS = {
    "vllm": {"draft_tokens": 3, "mixed_graphs": 0, "blocks_outermost": 1, "recurrent_state": 1},
    "sglang": {"drafts": 1, "window_pool": 1},
}
FULL, LOCAL = layer(head_dim=32), layer(id=3, head_dim=32, window=8, pool=1)
POOLS = [pool(page_size=16, pages=8, scratch_page=page) for page in (0, 4)]

# A request leaves a graph, whose next replay has padding where it was.
SHRINKING = scenario(
    replay(row(0, 1, 17, [5, 3]), row(1, 1, 4, [2])),
    replay(row(0, 1, 18, [5, 3]), row(None, 0, 0, []), tokens=2),
    layers=[FULL],
    pools=POOLS[:1],
)
# A prefill comes before a decode. Its window's oldest key ends a page, and page 0 is in use.
MIXED = scenario(
    eager(row(0, 5, 27, [5, 3], [0, 6]), row(1, 1, 4, [2], [1])),
    layers=[FULL, LOCAL],
    pools=POOLS,
)
WITNESSES = dict(zip(FAULTS, [SHRINKING, MIXED, SHRINKING, MIXED], strict=True))
# Drafts are verified in a graph and one is rejected; then a prefill's attention is piecewise.
DRAFTS = scenario(
    replay(row(0, 2, 16, [5]), row(None, 0, 0, []), tokens=4),
    replay(row(1, 2, 5, [2]), row(0, 2, 17, [5, 3])),
    replay(row(2, 18, 18, [6, 1]), row(0, 1, 18, [5, 3]), tokens=20),
    layers=[FULL],
    pools=POOLS[:1],
    fused_qkv=True,
)


@pytest.fixture(scope="module", params=KNOBS)
def run(request):
    if find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with Worker(Target(f"{FAULTY}:{request.param}", "cpu")) as worker:

            def run(case, fault=0):
                knobs = KNOBS[request.param] | case.knobs | {"fault": fault}
                return worker.run(replace(case, knobs=knobs))

            run.supports = worker.info.supports
            yield run


def test_the_engine_agrees_with_the_oracle(run):
    verdicts = [run(case) for case in (SHRINKING, MIXED, DRAFTS)]
    assert [(each.calls, each.failures) for each in verdicts] == [(2, ()), (2, ()), (3, ())]


def test_a_recorded_replay_with_padding_runs(run, tmp_path):
    recorded = Batch(
        ["a"], [1], [0], torch.tensor([17]), [torch.tensor([[5, 3]])], [], graph=(2, 2)
    )
    path = tmp_path / "recorded.json"
    path.write_text(json.dumps(incident_of([recorded], FULL, "float16", 0, 16, None)))
    case = load_fixture(path).on(run.supports).scenario
    assert refusal(run.supports, case) is None
    verdict = run(case)
    assert (verdict.calls, verdict.failures) == (1, ())


def test_each_founding_fault_in_its_glue_is_a_failure(run):
    verdicts = [run(WITNESSES[name], number) for number, name in enumerate(FAULTS, 1)]
    checks = [each.failures and each.failures[0].check for each in verdicts]
    assert checks[0] == "cache"
    assert set(checks[1:]) <= {"output", "cache"}


def test_a_batch_that_the_graph_cannot_take_is_refused(run):
    step = replay(row(0, 2, 16, [5]), row(1, 1, 4, [2]), tokens=4)
    assert "a graph that verifies drafts" in run(replace(DRAFTS, steps=(step,))).refusal


only_vllm = pytest.mark.parametrize("run", ["vllm"], indirect=True)


@only_vllm
def test_a_graph_is_not_captured_with_the_metadata_of_its_warm_up(run):
    verdict = run(replace(SHRINKING, knobs={"lazy_schedule": 1}))
    assert (verdict.calls, verdict.failures) == (2, ())


@only_vllm
def test_a_freed_block_holds_recurrent_state_in_the_next_step(run):
    # Page 2 is block 4, and its request has left by the second step.
    (failure,) = run(replace(SHRINKING, knobs={"reads_block": 4})).failures
    assert (failure.check, failure.step) == ("output", 1)


@only_vllm
def test_state_that_is_left_in_a_new_block_is_a_failure(run):
    verdict = run(replace(SHRINKING, knobs={"zeroes_half": 1}))
    assert [(each.check, each.step) for each in verdict.failures] == [("cache", 0)]


@only_vllm
def test_a_bucket_too_small_for_drafts_in_every_row_takes_mixed_batches(run):
    step = replay(row(0, 3, 16, [5]), row(1, 1, 4, [2]), tokens=5)
    verdict = run(replace(DRAFTS, steps=(step,)))
    assert (verdict.calls, verdict.failures) == (1, ())
