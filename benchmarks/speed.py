"""Checked attention calls a second: pagefuzz, and a per-request baseline on the same scenarios.

Serving sizes are left out, since there the baseline's loop over requests would flatter pagefuzz.

python benchmarks/speed.py --backend fa3 --processes 16
"""

import multiprocessing
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import reduce
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

from pagefuzz._search.events import Counts
from pagefuzz._search.job import Job
from pagefuzz._search.producer import ScenarioProducer
from pagefuzz._search.report import BackendReport
from pagefuzz._search.search import Search
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import load_ledger
from pagefuzz._verdict import Verdict
from pagefuzz._worker.gpu_slots import gpus, slots
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cached_layers

_LEDGER = Path(__file__).parents[1] / "regressions"
_DRAWS_TIMED = 100
HEADER = f"{'processes':>9}  {'pagefuzz':>9}  {'baseline':>9}  {'ratio':>5}  calls"


class Rate(NamedTuple):
    calls: int
    seconds: float


class Recording(Search):
    checked: list[Scenario]
    driving = 0.0

    def _counts(self, scenario: Scenario, verdict: Verdict) -> Counts:
        self.driving += verdict.backend_seconds
        if verdict.checked and not verdict.failures:
            self.checked.append(scenario)
        return super()._counts(scenario, verdict)


def measure(arguments: Namespace, number: int, barrier: Barrier) -> tuple[Rate, Rate]:
    """(pagefuzz, baseline) among all processes. Before that, process 0 prints its rates alone."""
    try:
        return _measure(arguments, number, barrier)
    except BaseException:
        barrier.abort()
        raise


def _measure(arguments: Namespace, number: int, barrier: Barrier) -> tuple[Rate, Rate]:
    import per_request
    import torch

    from pagefuzz._harness import device as devices
    from pagefuzz.backends._loading import load

    torch.set_num_threads(1)
    with Worker(Target(arguments.backend)) as worker, tempfile.TemporaryDirectory() as folder:
        factory, device = load(arguments.backend).factory, torch.device(worker.info.device)

        def fuzz(seconds: float, stream: str) -> tuple[Rate, list[Scenario]]:
            settings = Settings(
                seed=arguments.seed,
                time=seconds,
                min_scenarios=1,
                sizes="small",
                regressions=folder,
            )
            job = Job(target=worker.target, settings=settings, stream=stream)
            search = Recording(worker, job, load_ledger(_LEDGER))
            search.checked = []
            report = reduce(BackendReport.after, search, BackendReport(backend=arguments.backend))
            if stream == "0.0":
                print(time_of_a_scenario(search, report), flush=True)
            return Rate(report.calls, report.seconds), search.checked

        def baseline(scenarios: list[Scenario]) -> Rate:
            started, calls = time.monotonic(), 0
            for scenario in scenarios:
                # As in the search, a huge pool that does not fit costs time and checks nothing.
                with suppress(torch.OutOfMemoryError):
                    try:
                        calls += per_request.check(factory, scenario, device)
                    except AssertionError as error:
                        # pagefuzz passed it, so it counts for the baseline all the same.
                        calls += len(scenario.steps) * len(cached_layers(scenario))
                        print(f"the baseline's tolerance failed: {error}", file=sys.stderr)
                devices.release_memory(device)
            return Rate(calls, time.monotonic() - started)

        baseline(fuzz(2, "warm-up")[1])
        rates = []
        for phase, takes_part in enumerate((number == 0, True)):
            barrier.wait()
            ours, scenarios = (
                fuzz(arguments.time, f"{phase}.{number}") if takes_part else (None, [])
            )
            barrier.wait()
            if ours:
                rates.append((ours, baseline(scenarios)))
                if phase == 0:
                    print(HEADER, line(rates), sep="\n", flush=True)
        return rates[-1]


def seconds_to_draw(search: Search) -> float:
    info = search.worker.info
    with closing(ScenarioProducer(search.supports, search.job, info)) as producer:
        producer.take()
        started = time.monotonic()
        for _ in range(_DRAWS_TIMED):
            producer.take()
        return (time.monotonic() - started) / _DRAWS_TIMED


def time_of_a_scenario(search: Recording, report: BackendReport) -> str:
    drawing = 1000 * seconds_to_draw(search)
    whole, driving = (1000 * each / report.scenarios for each in (report.seconds, search.driving))
    return (
        f"alone, a scenario has {report.calls / report.scenarios:.1f} calls and takes "
        f"{whole:.0f} ms: {driving:.0f} to play it to the backend, {whole - driving:.0f} for the "
        f"rest; drawing takes {drawing:.0f} ms of another core"
    )


def per_second(rates: list[Rate]) -> float:
    """Over the mean time, so that the last process to finish does not set the pace."""
    return sum(rate.calls for rate in rates) / sum(rate.seconds for rate in rates) * len(rates)


def line(pairs: list[tuple[Rate, Rate]]) -> str:
    ours, theirs = (per_second(list(rates)) for rates in zip(*pairs, strict=True))
    calls = sum(rate.calls for rate, _ in pairs)
    return f"{len(pairs):9}  {ours:7.0f}/s  {theirs:7.0f}/s  {ours / theirs:5.2f}  {calls}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="fa3")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--time", type=float, default=20, help="seconds of each search")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    context, count = multiprocessing.get_context("spawn"), arguments.processes
    if gpus() and count > len(slots(gpus())):
        parser.error(f"--processes: the GPUs hold only {len(slots(gpus()))} workers")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count)
        running = [pool.submit(measure, arguments, number, barrier) for number in range(count)]
        print(line([each.result() for each in running]), flush=True)


if __name__ == "__main__":
    main()
