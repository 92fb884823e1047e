"""One scenario from start to verdict."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness import device as devices
from pagefuzz._harness.drive import BackendRaised, Driver
from pagefuzz._harness.flaws import with_flaw
from pagefuzz._harness.judge import judge
from pagefuzz._harness.retakes import Isolating, Repeating, Retaking
from pagefuzz._harness.staging import Stage
from pagefuzz._logs import is_plumbing, portable
from pagefuzz._verdict import FLAWS, PROTOCOL, Explain, Failure, Verdict
from pagefuzz.backends._protocol import AdapterFactory, AdapterMistake, Unsupported
from pagefuzz.scenario import Scenario, Supports


def run_scenario(
    factory: AdapterFactory,
    supports: Supports,
    scenario: Scenario,
    device: torch.device,
    *,
    explain: Explain = False,
    on_backend: Callable[[bool], None] = lambda running: None,
) -> Verdict:
    """With `explain`, the oracle runs on the CPU, where no wild write on the GPU can reach it."""
    try:
        with torch.no_grad():
            inputs = Inputs(scenario, torch.device("cpu") if explain else device)
            driver = Driver(Stage(inputs, device), factory, supports, explain)
            verdict = _judged(driver, on_backend)
            # An overrun of the backend's own tensor leaves its answers right.
            is_right = verdict.checked and all(each.overrun for each in verdict.failures)
            if not (scenario.opt_in and is_right):
                return verdict
            del driver
            stage = Stage(inputs, device)
            if scenario.flaw:
                second = _on_flawed(Driver(stage, factory, supports, explain), on_backend)
            else:
                retaking = Repeating if scenario.opt_in == "repeat" else Isolating
                second = _retaken(retaking(stage, factory, supports, explain), on_backend)
            failures = (*verdict.failures, *second.failures)
            return replace(
                verdict, failures=failures, opt_in=second.opt_in, poisoned=second.poisoned
            )
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        return _out_of_memory(error)


def _out_of_memory(error: BaseException) -> Verdict:
    return Verdict(out_of_memory=True, shortage=_summary(error), poisoned=True)


def _summary(error: BaseException) -> str:
    return portable(str(error).strip().partition("\n")[0])[:400]


def _judged(driver: Driver, on_backend: Callable[[bool], None]) -> Verdict:
    started = time.perf_counter()
    stopped = _drive(driver, on_backend)
    seconds = time.perf_counter() - started
    verdict = stopped or judge(driver, explain=driver.explain)
    if verdict.refusal and driver.observed:
        # The steps before the refusal were answered, and may have been answered wrongly.
        earlier = judge(driver, explain=driver.explain)
        verdict = earlier if earlier.failures else verdict
    return replace(verdict, backend_seconds=seconds)


def _retaken(driver: Retaking, on_backend: Callable[[bool], None]) -> Verdict:
    if stopped := _drive(driver, on_backend):
        return stopped
    if failure := driver.difference():
        return Verdict(failures=(failure,))
    return Verdict(opt_in=f"{driver.check}, the same bits" if driver.retakes else None)


def _on_flawed(driver: Driver, on_backend: Callable[[bool], None]) -> Verdict:
    """An exception or a crash is not silent, so it passes."""
    flaw, steps = driver.scenario.flaw, driver.stage.steps
    assert flaw is not None
    flawed = [with_flaw(staged, flaw) for staged in steps]
    if not any(flawed):
        return Verdict()
    steps[:] = [new or old for new, old in zip(flawed, steps, strict=True)]
    verdict = _judged(driver, on_backend)
    failure = next((each for each in verdict.failures if not each.overrun), None)
    if failure and failure.check not in ("error", "crash"):
        message = f"it took {FLAWS[flaw]} without complaint, and {failure.message}"
        silent = replace(failure, check="invalid", message=message, origin=flaw)
        return replace(verdict, failures=(silent,))
    if verdict.out_of_memory:
        return verdict
    ending = "refused" if failure or verdict.refusal else "answered rightly"
    ending = "crashed" if failure and failure.check == "crash" else ending
    return Verdict(opt_in=f"{FLAWS[flaw]}, {ending}", poisoned=verdict.poisoned)


def _drive(driver: Driver, on_backend: Callable[[bool], None]) -> Verdict | None:
    """The verdict, if the backend did not get to the end."""
    on_backend(True)
    try:
        driver.run()
    except BackendRaised as raised:
        devices.forget_failed_launch(driver.device)
        return _crash(driver) or _raised(driver, raised.__cause__ or raised)
    except RuntimeError:
        # A kernel's fault surfaces in whichever call comes next, ours included.
        if crash := _crash(driver):
            return crash
        raise
    finally:
        on_backend(False)
    return None


def _crash(driver: Driver) -> Verdict | None:
    if fault := devices.fault(driver.device):
        # A host that runs ahead is no longer at the step that faulted.
        step = None if driver.scenario.overlap else driver.step
        return Verdict(failures=(Failure(check="crash", message=fault, step=step),), poisoned=True)
    return None


def _raised(driver: Driver, error: BaseException) -> Verdict:
    capturing = driver.device.type != "cpu" and "captured" in driver.activity
    # Ending a broken capture raises too, and hides the error that broke it.
    while capturing and error.__context__ and "during capture" in str(error):
        error = error.__context__
    if isinstance(error, Unsupported):
        return Verdict(refusal=str(error) or "no reason given")
    if devices.is_out_of_memory(error):
        return _out_of_memory(error)
    during = f" ({driver.activity})" if driver.activity else ""
    failure = Failure(
        check="error",
        message=_summary(error) + during,
        step=driver.step,
        layer=driver.layer,
        origin=PROTOCOL,
    )
    if not isinstance(error, AdapterMistake):
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not is_plumbing(frame.filename)] or frames[-1:]
        name, last = type(error).__name__, theirs[-1]
        log = "".join(traceback.format_list(theirs) + traceback.format_exception_only(error))
        failure = replace(
            failure,
            message=f"{name}: {failure.message}",
            origin=f"{name} in {Path(last.filename).name}:{last.name}",
            log=portable(log),
        )
    return Verdict(failures=(failure,), poisoned=capturing)
