"""Puts one planted backend through the ordinary search and through the baseline."""

import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pagefuzz._errors import ToolError
from pagefuzz._search.events import Busy, Event
from pagefuzz._search.job import Job
from pagefuzz._search.jobs import run_job
from pagefuzz._search.report import BackendReport
from pagefuzz._selftest.planted._catalog import Planted, catalog
from pagefuzz._selftest.results import Catch, GridRun, SeedRun
from pagefuzz._settings import DEFAULT_TIMEOUT, Settings
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.messages import Target
from pagefuzz._worker.process import OWN_WORK_SECONDS, Died, Process, call
from pagefuzz._worker.worker import why_absent

# The default would spend twice a search's time on its first hang.
_HANG_SECONDS = 3.0


class Inventory(NamedTuple):
    backends: list[Planted]
    has_gpu: bool


def inventory() -> Inventory:
    """Taken in a child, so that this process never loads torch."""
    return Inventory(*call("list the planted backends", f"{__name__}:_inventory"))


def _inventory() -> Inventory:
    from pagefuzz._harness.device import gpu_count

    return Inventory(list(catalog().values()), gpu_count() > 0)


@dataclass(kw_only=True)
class Bench:
    folder: Path
    use_gpu: bool
    seconds: float | None
    examples: int

    def why_skipped(self, planted: Planted) -> str | None:
        if planted.cuda_only and not self.use_gpu:
            return "it needs a CUDA GPU"
        return planted.wraps and _why_absent(planted.wraps)

    def search(
        self, planted: Planted, seed: int, on_progress: Callable[[str], None] = lambda _: None
    ) -> SeedRun:
        """A fault has `seconds`, or `examples` if that is None; a correct backend `examples`."""
        seconds = self.seconds if planted.family else None
        settings = Settings(
            seed=seed,
            time=seconds,
            examples=None if seconds else self.examples,
            # A fault that outlasts its time is missed, however few scenarios fitted in it.
            min_scenarios=1,
            timeout=_timeout(planted),
            regressions=str(self.folder / "regressions"),
            exitfirst=True,
        )
        report = BackendReport(backend=planted.name)

        def tell(event: Event) -> None:
            nonlocal report
            report = report.after(event)
            on_progress(event.activity if isinstance(event, Busy) else "searching")

        target = Target(planted.name, _device(planted))
        run_job(Job(target=target, settings=settings), Ledger(), tell)
        finding = next(iter(report.findings), None)
        return SeedRun(
            seed=seed,
            seconds=finding.found_after_seconds if finding else report.seconds,
            scenarios=finding.found_after_scenarios if finding else report.scenarios,
            worst_ratio=report.worst_ratio,
            catch=Catch.of(finding, planted) if finding else None,
            error=report.problem(),
        )

    def baseline(self, planted: Planted) -> GridRun:
        return run_baseline(planted.name, _device(planted), self.folder, _timeout(planted))


def run_baseline(name: str, device: str, answers: Path, timeout: float) -> GridRun:
    run = GridRun(cases=0)
    with closing(Process("pagefuzz._selftest.baseline:run_grid", name, device, answers)) as child:
        try:
            while not run.failure and child.receive(OWN_WORK_SECONDS):
                run = GridRun(cases=run.cases + 1, failure=_failure_of_case(child, timeout))
        except (Died, TimeoutError):
            raise ToolError(f"could not run the baseline: {child.last_words()}") from None
    return run


def _failure_of_case(child: Process, timeout: float) -> str | None:
    try:
        failure: str | None = child.receive(timeout)
    except TimeoutError:
        return "a hang"
    except Died:
        # Any other signal may have come from outside.
        if child.exit_status() not in (-signal.SIGABRT, -signal.SIGSEGV):
            raise
        return "a crash"
    return failure


def _device(planted: Planted) -> str:
    return "cuda" if planted.cuda_only else "cpu"


def _timeout(planted: Planted) -> float:
    return _HANG_SECONDS if planted.hangs else DEFAULT_TIMEOUT


@cache
def _why_absent(backend: str) -> str | None:
    reason = why_absent(Target(backend, "cuda"))
    return reason and f"{backend} does not run here: {reason}"
