"""Runs searches side by side, each in a process of its own."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from pagefuzz._errors import ToolError
from pagefuzz._search.fuzzing import fuzz_backend
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import Target

_SECONDS_BETWEEN_REPORTS = 0.5


@dataclass(eq=False)
class Job:
    target: Target
    options: Options
    required: bool
    report: BackendReport = field(init=False)

    def __post_init__(self) -> None:
        self.report = BackendReport(backend=self.target.spec)

    def run(self, ledger: Ledger, on_progress: Callable[[str], None]) -> None:
        """Here, in this process."""
        try:
            fuzz_backend(
                self.target,
                self.options,
                ledger,
                self.report,
                required=self.required,
                on_progress=on_progress,
            )
        except ToolError as error:
            self.report.error = str(error)


def plan_jobs(
    targets: Sequence[Target], options: Options, at_once: int, required: bool
) -> list[Job]:
    """Full rounds of `at_once` jobs. The rounds share the time, a backend's jobs its examples."""
    rounds, jobs = -(-len(targets) // at_once), []
    for index, target in enumerate(targets):
        streams = len(range(index, rounds * at_once, len(targets)))
        for stream in range(min(streams, options.examples or streams)):
            share = replace(
                options,
                stream=options.stream + f".{stream}" * bool(stream),
                seconds=options.seconds and options.seconds / rounds,
                examples=options.examples and len(range(stream, options.examples, streams)),
            )
            jobs.append(Job(target, share, required))
    return jobs


def run_jobs(
    jobs: Sequence[Job], at_once: int, ledger: Ledger, on_news: Callable[[Job], None]
) -> None:
    """Keeps each job's `report` up to date, also when this is interrupted."""
    waiting, running = list(jobs), dict[Connection, tuple[Job, BaseProcess]]()

    def listen(stopping: bool) -> Job:
        connection = wait(list(running))[0]
        assert isinstance(connection, Connection)
        with _uninterrupted():
            job, process = running.pop(connection)
            try:
                job.report, finished = connection.recv()
            except (EOFError, OSError):
                process.join()
                finished = True
                if not stopping:
                    job.report.error = f"a search process {_end_of(process)}"
            if finished:
                process.join()
                connection.close()
            else:
                running[connection] = (job, process)
        return job

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                with _uninterrupted():
                    process, connection = start(_work, job, ledger, loads_torch=False)
                    running[connection] = (job, process)
            on_news(listen(stopping=False))
    finally:
        try:
            for _, process in running.values():
                process.terminate()
            while running:
                listen(stopping=True)
        finally:
            for _, process in running.values():
                process.kill()


def _end_of(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts an interrupt off, since half a message would leave the pipe unreadable."""
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def _work(connection: Connection, job: Job, ledger: Ledger) -> None:
    die_with_parent()
    last_sent = 0.0

    def send(activity: str) -> None:
        nonlocal last_sent
        if time.monotonic() - last_sent > _SECONDS_BETWEEN_REPORTS:
            last_sent = time.monotonic()
            with _uninterrupted():
                connection.send((job.report, False))

    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        job.run(ledger, send)
    except KeyboardInterrupt:
        pass
    except Exception:
        job.report.error = traceback.format_exc()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection.send((job.report, True))
