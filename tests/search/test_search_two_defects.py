"""A defect in the ledger hides no other in the same scenario."""

from pathlib import Path

import pytest
from building import eager, layer, pool, replay, row, scenario
from msgspec.structs import replace

from pagefuzz._store.fixture import Fixture, save_fixture
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._triage import replay as replays
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.replay import Outcome
from pagefuzz._triage.triage import Triage
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker

SPEC = "twice.py:Twice"
ADAPTER = """\
import os

from msgspec.structs import replace

from pagefuzz.backends.tiled import Tiled


class Twice(Tiled):
    def attend(self, layer, q, out):
        rows, graph = len(self.batch.rows), self.batch.bucket
        second = layer.id != min(self.cache)
        if rows == 3:
            {listed}
        out, lse = super().attend(layer, q, out)
        return out.mul_(not ({zeros})), lse
"""
LISTED = {
    "output": "layer = replace(layer, scale=2 * layer.scale)",
    "error": "raise KeyError('no room')",
    "crash": "os.abort()",
    "cache": "self.cache[layer.id].k[9] = 1",
}


def rows(count):
    return [row(n, 1, 9, [n + 1]) for n in range(count)]


def case(*steps, layers=1):
    model = [layer(id=n, q_heads=4) for n in range(layers)]
    return scenario(*steps, layers=model, pools=[pool(16, 10)])


def ledger_of(check, zeros):
    Path("twice.py").write_text(ADAPTER.format(listed=LISTED[check], zeros=zeros))
    path = save_fixture(Fixture(format=1, scenario=case(eager(*rows(3)))), Path("known"))
    fields = {"backends": (SPEC,), "checks": (check,), "fixtures": (str(path.resolve()),)}
    return Ledger(defects=(Defect(id="three", summary="known", when=("rows = 3",), **fields),))


def replayed(check, zeros, *scenarios):
    ledger, (*earlier, last) = ledger_of(check, zeros), scenarios
    with Worker(Target(SPEC, "cpu")) as worker:
        fixture = Fixture(format=1, preceded_by=tuple(earlier), scenario=last)
        return replays.replay(worker, fixture, Path("own.json"), ledger)


@pytest.mark.parametrize("check", LISTED)
def test_the_other_steps_are_judged(check):
    steps = case(eager(*rows(3)), eager(*rows(2)))
    assert replayed(check, "False", steps).outcome is Outcome.KNOWN
    result = replayed(check, "rows == 2", steps)
    assert (result.outcome, result.failure.check) == (Outcome.FAILED, "output")
    assert len(result.case.scenario.steps[result.failure.step].rows) == 2


def test_the_steps_before_an_exception_are_judged_in_the_same_run():
    ledger_of("error", "rows == 2")
    with Worker(Target(SPEC, "cpu")) as worker:
        failures = worker.run(case(eager(*rows(2)), eager(*rows(3)))).failures
    assert [(each.check, each.step) for each in failures] == [("output", 0), ("error", 1)]


def test_a_step_after_more_wrong_calls_than_are_reported_is_judged():
    steps = case(*[eager(*rows(3))] * 40, eager(*rows(2)))
    assert replayed("output", "rows == 2", steps).outcome is Outcome.FAILED


def test_earlier_scenarios_are_judged():
    one, two, three = (case(eager(*rows(n))) for n in (1, 2, 3))
    result = replayed("crash", "rows == 2", two, one)
    assert (result.outcome, result.detail) == (Outcome.FAILED, "in preceded_by[0]")
    assert replayed("crash", "False", three, one).outcome is Outcome.KNOWN
    assert replayed("crash", "False", two, one).outcome is Outcome.PASSED


@pytest.mark.parametrize(
    ("zeros", "steps"),
    [("graph", case(replay(*rows(3)))), ("second", case(eager(*rows(3)), layers=3))],
    ids=["graph", "second"],
)
def test_a_defect_of_graphs_or_of_later_layers_is_not_simplified_into_the_known_one(zeros, steps):
    assert replayed("output", "False", steps).outcome is Outcome.KNOWN
    assert replayed("output", f"rows == 3 and {zeros}", steps).outcome is Outcome.FAILED
    with Worker(Target(SPEC, "cpu")) as worker:
        known = KnownDefects(worker, ledger_of("output", f"rows == 3 and {zeros}"))
        triage = Triage(worker, known, FindingStore(Path("found"), []), lambda _: None)
        verdict = triage.without_known(steps, worker.run(steps), worker.info.supports)
        finding = triage.follow_up(steps, verdict.failures, worker.info.supports, (0, 0))
    small = finding.fixture.scenario
    assert (bool(small.steps[0].bucket), len(small.layers)) == (
        (True, 1) if zeros == "graph" else (False, 2)
    )


def test_a_defect_in_one_entry_s_condition_is_not_simplified_into_another_entry_s():
    def of(q_len, kv_len):
        return case(eager(*(row(n, q_len, kv_len, [n + 1]) for n in range(3))))

    zeros = "rows == 3 and (self.batch.max_q_len == 1 or self.batch.max_kv_len > 9)"
    (decodes,), steps = ledger_of("output", zeros).defects, of(2, 12)
    path = save_fixture(Fixture(format=1, scenario=of(2, 9)), Path("known")).resolve()
    entries = (
        replace(decodes, when=("rows = 3", "max_q_len = 1")),
        replace(decodes, id="prefills", when=("rows = 3", "max_q_len > 1"), fixtures=(str(path),)),
    )
    with Worker(Target(SPEC, "cpu")) as worker:
        known = KnownDefects(worker, Ledger(defects=entries))
        triage = Triage(worker, known, FindingStore(Path("found"), []), lambda _: None)
        verdict = triage.without_known(steps, worker.run(steps), worker.info.supports)
        finding = triage.follow_up(steps, verdict.failures, worker.info.supports, (0, 0))
    rows = finding.fixture.scenario.steps[0].rows
    assert (max(each.q_len for each in rows), max(each.kv_len for each in rows)) == (2, 10)


def test_a_failure_with_no_diagnosis_that_shrank_to_the_known_one_does_not_widen_its_entry():
    ledger, steps = ledger_of("output", "rows == 3 and graph"), case(replay(*rows(3)))
    with Worker(Target(SPEC, "cpu")) as worker:
        known, (zeros,) = KnownDefects(worker, ledger), worker.run(steps).failures[:1]
        triage = Triage(worker, known, FindingStore(Path("found"), []), lambda _: None)
        finding = Finding(path="", fixture=Fixture(format=1, scenario=steps))
        triage._fold(finding, known.signature(ledger.defects[0]), zeros)
        assert not known.excuses(steps, [zeros], worker.info.supports)
