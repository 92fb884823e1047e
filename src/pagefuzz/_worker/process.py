"""A process with torch loaded that works for this one, and may die or hang at any time."""

import faulthandler
import os
import pkgutil
import re
import resource
import signal
import tempfile
import time
import traceback
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._logs import is_ours, portable
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import NoRoom, Unavailable

# For imports, compilers and the oracle. Running past it is the tool's fault or the machine's.
OWN_WORK_SECONDS = 900
_LOG_LINES = 25
_LOG_NOISE = ("<frozen importlib", "Extension modules:")
# In a stack dump, these lie between an operator and the backend's code that called it.
_DISPATCH_FRAME = re.compile(
    r'  File ".*/(_harness/overruns|torch/(_ops|_compile|_dynamo/eval_frame))\.py", line \d+ in '
)


class Died(Exception):
    pass


class Process:
    def __init__(self, main: str, *arguments: object) -> None:
        """Runs `main(connection, *arguments)`: a `module:function`, since only it may import it."""
        self._log = tempfile.NamedTemporaryFile(prefix="pagefuzz-")  # noqa: SIM115
        self._process, self._connection = start(_serve, self._log.name, main, *arguments)
        assert self._process.pid
        self._pid = self._process.pid

    def send(self, message: object) -> None:
        # If it has died, `receive` says so.
        with suppress(ConnectionError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Raises what `main` raised, Died or TimeoutError."""
        # A process that the backend forked may hold the pipe open after this one has died.
        if not wait([self._connection, self._process.sentinel], timeout):
            raise TimeoutError
        if not self._connection.poll():
            raise Died
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Died from None
        if isinstance(message, Exception):
            raise message
        return message

    def exit_status(self) -> int | None:
        self._process.join(10)
        # multiprocessing also gives this status when it has lost the server that reports them.
        if self._process.exitcode == 255 and psutil.pid_exists(self._pid):
            raise ToolError("pagefuzz's fork server was killed, perhaps for want of memory")
        return self._process.exitcode

    def last_words(self) -> str:
        return f"{describe_exit(self.exit_status())}\n{self.log_tail() or ''}".rstrip()

    def dump_stack(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.05)

    def log_tail(self) -> str | None:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        lines = [line for line in lines if not any(noise in line for noise in _LOG_NOISE)]
        lines = [line for line in lines if not _DISPATCH_FRAME.match(line)]
        # A stack dump runs from the backend outwards, so it is cut where our frames begin.
        ours = [i for i, line in enumerate(lines) if is_ours(line)]
        kept = lines[: ours[0]] if ours else lines
        return portable("\n".join(line[:300] for line in kept[-_LOG_LINES:])) or None

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        for each in (self._process, self._connection, self._log):
            each.close()


def call(purpose: str, function: str, *arguments: object) -> Any:
    """The result of `module:function` in a process of its own. `purpose` is for error messages."""
    with closing(Process(f"{__name__}:_answer", function, *arguments)) as process:
        try:
            return process.receive(OWN_WORK_SECONDS)
        except Died:
            raise ToolError(f"could not {purpose}: {process.last_words()}") from None
        except TimeoutError:
            raise ToolError(f"could not {purpose} within {OWN_WORK_SECONDS} s") from None
        except ToolError as error:
            raise ToolError(f"could not {purpose}: {error}") from None


def describe_exit(status: int | None) -> str:
    if status is None:
        return "the process did not end"
    if status < 0:
        return f"the process died of {signal.Signals(-status).name}"
    return f"the process exited with status {status}"


def _answer(connection: Connection, function: str, *arguments: object) -> None:
    connection.send(pkgutil.resolve_name(function)(*arguments))


def _serve(connection: Connection, log_path: str, main: str, *arguments: object) -> None:
    die_with_parent()
    # Shrinking a crash means hundreds of them, and a core dump with torch in it takes gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, all_threads=False)
    try:
        pkgutil.resolve_name(main)(connection, *arguments)
    except (NoRoom, Unavailable, UsageError, ToolError) as error:
        connection.send(error)
    except Exception:
        connection.send(ToolError(f"pagefuzz failed in its worker:\n{traceback.format_exc()}"))
