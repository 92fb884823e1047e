"""What a worker does only on a GPU, with children that are mocked."""

from types import SimpleNamespace

import pytest

from pagefuzz import Supports
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker import worker
from pagefuzz._worker.messages import Target
from pagefuzz.scenario._simple import one_step, plain_layer

SUPPORTS = Supports(compiles_on=["head_dim"])


@pytest.fixture
def children(monkeypatch):
    """Those that are alive, oldest first."""
    alive = []

    class Child:
        info = SimpleNamespace(device="cuda", supports=SUPPORTS)
        is_built, verdict, submit = False, Verdict(calls=1), lambda *_: None

        def __init__(self, target):
            alive.append(self)

        def has_answered(self, within):
            return self.is_built

        def collect(self, timeout):
            return self.verdict

        def close(self):
            alive.remove(self)

    monkeypatch.setattr(worker, "gpus", list)
    monkeypatch.setattr(worker, "Child", Child)
    yield alive
    assert not alive


def with_heads_of(size):
    return one_step(SUPPORTS, layer=plain_layer(size))


@pytest.mark.parametrize(("load", "most"), [(0, 6), (16, 2)])
def test_compiles_are_capped_and_one_that_has_ended_leaves_the_gpu(
    children, monkeypatch, load, most
):
    monkeypatch.setattr(worker.os, "getloadavg", lambda: [load])
    monkeypatch.setattr(worker.os, "cpu_count", lambda: 16)
    with worker.Worker(Target("mine")) as running:
        assert not any(running.is_ready_for(with_heads_of(size)) for size in range(8, 80, 8))
        assert len(children) == most
        first = children[0]
        first.is_built = True
        assert not running.is_ready_for(with_heads_of(16))
        assert first not in children
        assert running.is_ready_for(with_heads_of(8))
        assert running.run(with_heads_of(16)).calls
        assert running.is_ready_for(with_heads_of(16))


def test_a_spare_takes_over_from_a_lost_context(children):
    with worker.Worker(Target("mine")) as running:
        running.keep_spares(2)
        running.run(with_heads_of(8))
        running.refresh()
        running.run(with_heads_of(8))
        lost, spare, _ = children
        lost.verdict = Verdict(failures=(Failure(check="crash", message="a fault"),), poisoned=True)
        assert running.run(with_heads_of(8)).failures
        assert running.run(with_heads_of(8)).calls
        assert (children[0], len(children)) == (spare, 3)
        running.keep_spares(0)
        assert children == [spare]
