"""One scenario from start to verdict."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness import device as devices
from pagefuzz._harness.checks import DEFAULT_CHECKS, failures_of
from pagefuzz._harness.determinism import DRIVERS
from pagefuzz._harness.drive import Driver, first_line
from pagefuzz._harness.flaws import with_flaw
from pagefuzz._harness.recording import Recording
from pagefuzz._harness.review import Diagnose, Review
from pagefuzz._harness.staging import Stage
from pagefuzz._verdict import FLAWS, Verdict
from pagefuzz.backends._protocol import AdapterFactory
from pagefuzz.scenario import Scenario, Supports


def run_scenario(
    factory: AdapterFactory,
    supports: Supports,
    scenario: Scenario,
    device: torch.device,
    *,
    explain: bool = False,
    diagnose: Diagnose | None = None,
    on_backend: Callable[[bool], None] = lambda running: None,
) -> Verdict:
    """With `explain`, the oracle runs on the CPU, where no wild write on the GPU can reach it."""
    review = partial(Review, literal=explain, diagnose=diagnose)

    def record(stage: Stage, driver: type[Driver] = Driver) -> Recording:
        return driver(stage, factory, supports, explain).record(on_backend)

    try:
        with torch.no_grad():
            inputs = Inputs(scenario, torch.device("cpu") if explain else device)
            verdict = _verdict(review(record(Stage(inputs, device))))
            # An overrun of the backend's own tensor leaves its answers right.
            is_right = verdict.checked and all(each.overrun for each in verdict.failures)
            if not (scenario.opt_in and is_right):
                return verdict
            stage = Stage(inputs, device)
            if not scenario.flaw:
                second = _of_reruns(review(record(stage, DRIVERS[scenario.opt_in])))
            elif any(flawed := [with_flaw(staged, scenario.flaw) for staged in stage.steps]):
                stage.steps = [new or old for new, old in zip(flawed, stage.steps, strict=True)]
                second = _of_flaw(review(record(stage)))
            else:
                return verdict
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        return Verdict(out_of_memory=True, shortage=first_line(error), poisoned=True)
    if second.suspect and not verdict.failures:
        return second
    failures, poisoned = verdict.failures + second.failures, second.poisoned or second.out_of_memory
    return replace(verdict, failures=failures, opt_in=second.opt_in, poisoned=poisoned)


def _verdict(run: Review) -> Verdict:
    ending, failures = run.recording.ending, failures_of(run, DEFAULT_CHECKS)
    # The steps before a refusal were answered, and may have been answered wrongly.
    verdict = run.answers.verdict if not ending or (ending.refusal and failures) else ending
    return replace(verdict, failures=failures, backend_seconds=run.recording.seconds)


def _of_reruns(run: Review) -> Verdict:
    check, recording = run.recording.scenario.opt_in, run.recording
    assert check is not None
    if recording.ending:
        return recording.ending
    failures = failures_of(run, [check])
    has_passed = recording.reruns and not failures
    return Verdict(failures=failures, opt_in=f"{check}, the same bits" if has_passed else None)


def _of_flaw(run: Review) -> Verdict:
    flaw, ending = run.recording.scenario.flaw, run.recording.ending
    assert flaw is not None
    if failures := failures_of(run, ["invalid"]):
        return replace(run.answers.verdict, failures=failures)
    if ending is None:
        return Verdict(opt_in=f"{FLAWS[flaw]}, answered rightly")
    if ending.out_of_memory:
        return replace(ending, suspect=None)
    crashed = any(failure.check == "crash" for failure in ending.failures)
    outcome = f"{FLAWS[flaw]}, {'crashed' if crashed else 'refused'}"
    return Verdict(opt_in=outcome, poisoned=ending.poisoned)
