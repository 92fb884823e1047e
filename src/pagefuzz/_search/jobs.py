"""Runs searches side by side, each in a process of its own."""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from hypothesis.configuration import set_hypothesis_home_dir

from pagefuzz._errors import ToolError
from pagefuzz._search.fuzzing import fuzz_backend
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.ledger import Ledger
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import Target

_SECONDS_BETWEEN_REPORTS = 0.5


@dataclass
class Job:
    target: Target
    options: Options
    required: bool
    report: BackendReport = field(init=False)
    finished: bool = False

    def __post_init__(self) -> None:
        self.report = BackendReport(backend=self.target.spec)


def run_jobs(
    jobs: Sequence[Job], at_once: int, ledger: Ledger, home: str, on_news: Callable[[Job], None]
) -> None:
    """Keeps each job's `report` up to date, also when this is interrupted."""
    waiting, running = list(jobs), dict[Connection, tuple[Job, BaseProcess]]()

    def listen() -> None:
        for connection in wait(list(running)):
            assert isinstance(connection, Connection)
            job, process = running[connection]
            try:
                job.report, job.finished = connection.recv()
            except (EOFError, ConnectionError):
                process.join()
                job.report.error = f"a search process ended with status {process.exitcode}"
                job.finished = True
            if job.finished:
                del running[connection]
                process.join()
            on_news(job)

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                process, connection = start(_work, job, ledger, home, loads_torch=False)
                running[connection] = (job, process)
            listen()
    finally:
        for _, process in running.values():
            assert process.pid
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
        while running:
            listen()


def _work(connection: Connection, job: Job, ledger: Ledger, home: str) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    set_hypothesis_home_dir(home)
    last_sent = 0.0

    def send(activity: str) -> None:
        nonlocal last_sent
        if time.monotonic() - last_sent > _SECONDS_BETWEEN_REPORTS:
            last_sent = time.monotonic()
            connection.send((job.report, False))

    try:
        fuzz_backend(
            job.target, job.options, ledger, job.report, required=job.required, on_progress=send
        )
    except KeyboardInterrupt:
        pass
    except ToolError as error:
        job.report.error = str(error)
    except Exception:
        job.report.error = traceback.format_exc()
    connection.send((job.report, True))
