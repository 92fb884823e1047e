"""vLLM's own glue under Triton's interpreter: right as it is, and found out when it is broken."""

from contextlib import contextmanager
from pathlib import Path

import pytest
from building import eager, layer, pool, row, scenario
from interpreting import needs_the_interpreter

from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker

pytestmark = needs_the_interpreter

# A request grows by a page, changes its row, and leaves its place to another.
HISTORY = scenario(
    eager(row(0, 16, 16, [5]), row(1, 3, 3, [2])),
    eager(row(1, 1, 4, [2]), row(0, 1, 17, [5, 3])),
    eager(row(2, 2, 2, [6]), row(0, 1, 18, [5, 3])),
    layers=[layer(head_dim=32), layer(id=3, head_dim=32, window=8)],
    pools=[pool(page_size=16, pages=8, storage="fused")],
    knobs={"draft_tokens": 0},
)
BROKEN = Path(__file__).with_name("broken_vllm.py")


@contextmanager
def interpreted(spec, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with Worker(Target(spec, "cpu")) as worker:
        yield worker


@pytest.fixture(scope="module")
def engines_verdict():
    try:
        with pytest.MonkeyPatch.context() as patch, interpreted("vllm-engine", patch) as worker:
            return worker.run(HISTORY)
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_the_engine_agrees_with_the_oracle(engines_verdict):
    assert (engines_verdict.calls, list(engines_verdict.failures)) == (6, [])


@pytest.mark.usefixtures("engines_verdict")
def test_a_fault_in_its_block_tables_is_a_failure(monkeypatch):
    with interpreted(f"{BROKEN}:Engine", monkeypatch) as worker:
        failures = worker.run(HISTORY).failures
    assert {failure.step for failure in failures} == {2}
