"""Runs searches: one in this process, or several side by side in processes of their own."""

import dataclasses
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from msgspec.structs import replace

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._search.events import Busy, Counts, Errored, Event, Finished, Skipped
from pagefuzz._search.job import Job
from pagefuzz._search.merging import Merger
from pagefuzz._search.search import Search
from pagefuzz._spelling import closest
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.bare_kernel import culprit
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import Unavailable
from pagefuzz._worker.process import describe_exit
from pagefuzz._worker.worker import Worker, why_absent
from pagefuzz.backends._registry import is_registered, kernels_under
from pagefuzz.scenario._geometry import ceil_div


def run_job(job: Job, ledger: Ledger, on_event: Callable[[Event], None]) -> None:
    """However it ends, even by an interrupt, every finding has been in an event."""
    on_event(Counts(unfinished=1, min_scenarios=job.min_scenarios))
    on_event(Busy("starting"))
    try:
        _reject_misspelt_table(job)
        with Worker(job.target, job.settings.timeout) as worker:
            search = Search(worker, job, ledger, lambda activity: on_event(Busy(activity)))
            try:
                for event in search:
                    on_event(event)
            finally:
                on_event(search.found())
        kernels = [dataclasses.replace(job.target, spec=x) for x in kernels_under(job.target.spec)]
        for finding in search.findings if kernels else ():
            on_event(Busy("replaying a finding on the bare kernel"))
            verdict = culprit(finding, kernels, ledger, job.settings.timeout)
            finding.advice = "\n".join(filter(None, (finding.advice, verdict)))
            on_event(search.found())
        on_event(Finished())
    except Unavailable as reason:
        message = reason.of(job.target.spec)
        on_event(Errored(message) if job.required else Skipped(str(reason)))
        on_event(Finished())
    except (UsageError, ToolError) as error:
        on_event(Errored(str(error)))


def _reject_misspelt_table(job: Job) -> None:
    """Only loading a name tells whether it is another backend's, or nobody's."""
    tables = [name for name in job.settings.by_backend if not is_registered(name)]
    if job.target.spec not in tables and (name := closest(job.target.spec, tables)):
        try:
            why_absent(dataclasses.replace(job.target, spec=name))
        except UsageError as error:
            raise UsageError(f"[tool.pagefuzz] backend.{name}: {error}") from None


def shared_out(jobs: Sequence[Job], at_once: int) -> list[Job]:
    """Splits one job a backend into full rounds of `at_once`.

    The rounds share the time, and the jobs of a backend its examples and its floor.
    """
    rounds, parts = ceil_div(len(jobs), at_once), []
    for index, job in enumerate(jobs):
        whole, streams = job.settings, len(range(index, rounds * at_once, len(jobs)))
        has_own_time = "time" in whole.by_backend.get(job.target.spec, ())
        for stream in range(min(streams, whole.examples or streams)):
            share = replace(
                whole,
                time=whole.time and whole.time / (1 if has_own_time else rounds),
                examples=whole.examples and len(range(stream, whole.examples, streams)),
                min_scenarios=len(range(stream, whole.min_scenarios, streams)),
            )
            name = job.stream + f".{stream}" * bool(stream)
            parts.append(dataclasses.replace(job, settings=share, stream=name))
    return parts


def run_jobs(
    jobs: Sequence[Job],
    at_once: int,
    ledger: Ledger,
    merger: Merger,
    on_event: Callable[[Job, Event], None],
) -> bool:
    """Records every event in `merger`, also when it is interrupted.

    Returns whether it stopped at a finding, as `exitfirst` asks.
    """

    def record(job: Job, event: Event) -> None:
        merger.record(job.key, job.target.spec, event)

    def is_last(job: Job) -> bool:
        return job.settings.exitfirst and bool(merger.findings_of(job.key))

    def tell(job: Job, event: Event) -> None:
        record(job, event)
        on_event(job, event)

    if at_once == 1:
        for job in jobs:
            run_job(job, ledger, partial(tell, job))
            if is_last(job):
                return True
        return False

    waiting, running = list(jobs), dict[Connection, tuple[Job, BaseProcess]]()

    def listen(stopping: bool) -> tuple[Job, Event | None]:
        """None once that job has ended."""
        connection = wait(list(running))[0]
        assert isinstance(connection, Connection)
        job, process = running[connection]
        with _uninterrupted():
            try:
                event: Event | None = connection.recv()
            except (EOFError, OSError):
                process.join()
                event = None
                if not stopping:
                    record(job, Errored(f"a search ended: {describe_exit(process.exitcode)}"))
            if event is None:
                process.join()
                connection.close()
                del running[connection]
            else:
                record(job, event)
        return job, event

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                with _uninterrupted():
                    process, connection = start(_work, job, ledger, loads_torch=False)
                    running[connection] = (job, process)
            job, event = listen(stopping=False)
            if event is not None:
                on_event(job, event)
            elif is_last(job):
                return True
        return False
    finally:
        # A backend is not clean on part of its floor.
        for job in waiting:
            record(job, Counts(unfinished=1, min_scenarios=job.min_scenarios))
        try:
            for _, process in running.values():
                process.terminate()
            while running:
                listen(stopping=True)
        finally:
            for _, process in running.values():
                process.kill()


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

    def send(event: Event | None) -> None:
        with _uninterrupted():
            connection.send(event)

    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        run_job(job, ledger, send)
    except KeyboardInterrupt:
        pass
    except Exception:
        send(Errored(traceback.format_exc()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection.send(None)
