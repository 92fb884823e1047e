"""One scenario from start to verdict."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from msgspec.structs import replace

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness import device as devices
from pagefuzz._harness.checks import DEFAULT_CHECKS, failures_of
from pagefuzz._harness.determinism import DRIVERS
from pagefuzz._harness.drive import Driver, first_line
from pagefuzz._harness.flaws import FlawedDriver
from pagefuzz._harness.review import Diagnose, Review
from pagefuzz._harness.staging import Stage
from pagefuzz._verdict import FLAWS, Phase, Verdict
from pagefuzz.backends._protocol import AdapterFactory
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._types import OptInCheck


def run_scenario(
    factory: AdapterFactory,
    supports: Supports,
    scenario: Scenario,
    device: torch.device,
    *,
    explain: bool = False,
    diagnose: Diagnose | None = None,
    on_phase: Callable[[Phase], None] = lambda phase: None,
    digests: bool = False,
) -> Verdict:
    """With `explain`, a wrong answer comes with a map of its errors and a diagnosis."""

    def reviews(driver: Driver) -> Iterator[Review]:
        return map(partial(Review, explain=explain, diagnose=diagnose), driver.record(on_phase))

    try:
        with torch.no_grad():
            inputs = Inputs(scenario, device, supports.fp8_queries)
            driver = Driver(Stage(inputs), factory, supports, explain)
            verdict = replace(_verdict(reviews(driver), digests), backend_seconds=driver.seconds)
            del driver
            if not (scenario.opt_in and _is_right(verdict)):
                return verdict
            on_phase(Phase.SECOND_RUN)
            if scenario.opt_in == "invalid":
                flawed = FlawedDriver(Stage(inputs), factory, supports, explain)
                second = _of_flaw(reviews(flawed), flawed)
            else:
                repeating = DRIVERS[scenario.opt_in](Stage(inputs), factory, supports, explain)
                second = _of_reruns(reviews(repeating), scenario.opt_in)
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        return Verdict(out_of_memory=True, shortage=first_line(error), poisoned=True)
    if second.suspect and not verdict.failures:
        return second
    failures, poisoned = verdict.failures + second.failures, second.poisoned or second.out_of_memory
    return replace(verdict, failures=failures, opt_in=second.opt_in, poisoned=poisoned)


def _is_right(verdict: Verdict) -> bool:
    """An overrun of the backend's own tensor leaves its answers right."""
    return verdict.checked and all(each.overrun for each in verdict.failures)


def _verdict(reviews: Iterator[Review], digests: bool) -> Verdict:
    """Ends with the first stretch that goes wrong."""
    verdict = Verdict()
    for run in reviews:
        overran = {each.origin for each in verdict.failures}
        found = (each for each in failures_of(run, DEFAULT_CHECKS) if each.origin not in overran)
        ending, failures = run.recording.ending, (*verdict.failures, *found)
        # The steps before a refusal or an exception were answered, perhaps wrongly.
        if ending and not (ending.refusal and failures):
            poisoned = ending.poisoned or run.answers.verdict.poisoned
            return replace(ending, failures=failures, poisoned=poisoned)
        own = run.answers.verdict
        verdict = Verdict(
            failures=failures,
            calls=verdict.calls + own.calls,
            lse_calls=verdict.lse_calls + own.lse_calls,
            worst_ratio=max(verdict.worst_ratio, own.worst_ratio),
            digest=run.digest(verdict.digest) if digests else 0,
            poisoned=own.poisoned,
        )
        if not _is_right(verdict):
            break
        del run  # The next stretch takes its memory.
    return verdict


def _of_reruns(reviews: Iterator[Review], check: OptInCheck) -> Verdict:
    has_reruns = False
    for run in reviews:
        if run.recording.ending:
            return run.recording.ending
        if failures := failures_of(run, [check]):
            return Verdict(failures=failures)
        has_reruns |= bool(run.recording.reruns)
    return Verdict(opt_in=f"{check}, the same bits" if has_reruns else None)


def _of_flaw(reviews: Iterator[Review], driver: FlawedDriver) -> Verdict:
    flaw, ending = driver.scenario.flaw, None
    assert flaw is not None
    for run in reviews:
        ending = run.recording.ending
        if driver.has_flawed and (failures := failures_of(run, ["invalid"])):
            return replace(run.answers.verdict, failures=failures)
    if not driver.has_flawed:
        return Verdict(poisoned=bool(ending and ending.poisoned))
    if ending is None:
        return Verdict(opt_in=f"{FLAWS[flaw]}, answered rightly")
    if ending.out_of_memory:
        return replace(ending, suspect=None)
    crashed = any(failure.check == "crash" for failure in ending.failures)
    outcome = f"{FLAWS[flaw]}, {'crashed' if crashed else 'refused'}"
    return Verdict(opt_in=outcome, poisoned=ending.poisoned)
