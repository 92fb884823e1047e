"""Puts one planted backend through the ordinary search and through the baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pagefuzz._search.events import Busy, Event
from pagefuzz._search.job import Job
from pagefuzz._search.jobs import run_job
from pagefuzz._search.report import BackendReport
from pagefuzz._selftest.children import run_baseline
from pagefuzz._selftest.planted._catalog import Planted
from pagefuzz._selftest.results import Catch, GridRun, SeedRun
from pagefuzz._settings import DEFAULT_TIMEOUT, Settings
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import why_absent

# The default would spend twice a search's time on its first hang.
_HANG_SECONDS = 3.0


@dataclass(kw_only=True)
class Bench:
    folder: Path
    use_gpu: bool
    seconds: float | None
    examples: int
    _absences: dict[str, str | None] = field(default_factory=dict)

    def why_skipped(self, planted: Planted) -> str | None:
        if planted.cuda_only and not self.use_gpu:
            return "it needs a CUDA GPU"
        if planted.wraps and planted.wraps not in self._absences:
            self._absences[planted.wraps] = _why_absent(planted.wraps)
        return self._absences[planted.wraps] if planted.wraps else None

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


def _device(planted: Planted) -> str:
    return "cuda" if planted.cuda_only else "cpu"


def _timeout(planted: Planted) -> float:
    return _HANG_SECONDS if planted.hangs else DEFAULT_TIMEOUT


def _why_absent(backend: str) -> str | None:
    reason = why_absent(Target(backend, "cuda"))
    return reason and f"{backend} does not run here: {reason}"
