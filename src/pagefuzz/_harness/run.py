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
from pagefuzz._harness.judge import judge
from pagefuzz._harness.staging import Stage
from pagefuzz._logs import is_plumbing, portable
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz.backends._protocol import AdapterFactory, AdapterMistake, Unsupported
from pagefuzz.scenario import Scenario, Supports


def run_scenario(
    factory: AdapterFactory,
    supports: Supports,
    scenario: Scenario,
    device: torch.device,
    *,
    explain: bool = False,
    on_backend: Callable[[bool], None] = lambda running: None,
) -> Verdict:
    """With `explain`, the oracle runs on the CPU, where no wild write on the GPU can reach it."""
    try:
        with torch.no_grad():
            inputs = Inputs(scenario, torch.device("cpu") if explain else device)
            driver = Driver(Stage(inputs, device), factory, supports, explain)
            on_backend(True)
            started = time.perf_counter()
            stopped = _drive(driver)
            seconds = time.perf_counter() - started
            on_backend(False)
            verdict = stopped or judge(driver, explain=explain)
            if verdict.refusal and driver.observed:
                # The steps before the refusal were answered, and may have been answered wrongly.
                earlier = judge(driver, explain=explain)
                verdict = earlier if earlier.failures else verdict
            return replace(verdict, backend_seconds=seconds)
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        return Verdict(out_of_memory=True, poisoned=True)


def _drive(driver: Driver) -> Verdict | None:
    """The verdict, if the backend did not get to the end."""
    try:
        driver.run()
    except BackendRaised as raised:
        return _crash(driver) or _raised(driver, raised.__cause__ or raised)
    except RuntimeError:
        # A kernel's fault surfaces in whichever call comes next, ours included.
        if crash := _crash(driver):
            return crash
        raise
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
        return Verdict(out_of_memory=True, poisoned=True)
    summary = portable(str(error).strip().partition("\n")[0])[:400]
    during = f" ({driver.activity})" if driver.activity else ""
    failure = Failure(
        check="error",
        message=summary + during,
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
