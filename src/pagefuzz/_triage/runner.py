"""Runs a saved fixture, in a worker or in this process."""

from collections.abc import Callable
from typing import Protocol

from pagefuzz._store.fixture import Fixture
from pagefuzz._verdict import Verdict
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario

# An intermittent failure is missed with a chance of about e^-7.
_EXPECTED_FAILURES = 7
# For a defect that the ledger calls intermittent, whatever its fixture recorded.
_INTERMITTENT_RUNS = 100
_MOST_RUNS = 1000


class Runner(Protocol):
    info: BackendInfo

    def refresh(self) -> None: ...

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None: ...

    def run(self, scenario: Scenario, explain: bool = False) -> Verdict: ...


def run_fixture(
    runner: Runner,
    fixture: Fixture,
    intermittent: bool = False,
    on_earlier: Callable[[int, Verdict], None] = lambda index, verdict: None,
) -> Verdict:
    """Repeats an intermittent one until it fails."""
    # Whether a stray access faults depends on what else the process has allocated.
    if fixture.preceded_by or (fixture.failure and fixture.failure.check == "crash"):
        runner.refresh()
    for index, earlier in enumerate(fixture.preceded_by):
        if (verdict := runner.run(earlier)).out_of_memory:
            return verdict
        on_earlier(index, verdict)
    seen = fixture.intermittent
    runs = seen.runs_for(_EXPECTED_FAILURES) if seen else 1
    for _ in range(min(max(runs, _INTERMITTENT_RUNS if intermittent else 1), _MOST_RUNS)):
        verdict = runner.run(fixture.scenario, explain=True)
        if verdict.failures or not verdict.checked:
            break
    return verdict
