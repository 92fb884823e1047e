"""A `Worker` under another Python interpreter.

That interpreter runs this very pagefuzz, so both sides of a comparison have the same judge.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import distributions
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario

_SECONDS_TO_CLOSE = 10


class RemoteWorker:
    """Any method of `Worker` that is not named here is forwarded."""

    def __init__(self, python: Path, target: Target, timeout: float) -> None:
        self.on_compile: Callable[[str], None] = lambda what: None
        self.is_off_limits: Callable[[Scenario], bool] = lambda scenario: False
        self.timeout, self.setup_seconds, self._python = timeout, 0.0, python
        with ExitStack() as undo:
            # Only the package goes on the path. Its folder may hold this environment's libraries.
            folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="pagefuzz-"))
            Path(folder, "pagefuzz").symlink_to(Path(__file__).absolute().parents[1])
            self._log = undo.enter_context(tempfile.TemporaryFile())
            self._connection, theirs = map(undo.enter_context, Pipe())
            try:
                self._process = subprocess.Popen(
                    [python, "-P", "-m", __name__, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    # Libraries that compile look for their environment's tools, such as ninja.
                    env=os.environ | _led_by(PYTHONPATH=folder, PATH=str(python.parent)),
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"{python}: {error.strerror}") from None
            undo.callback(self._stop)
            theirs.close()
            self.info, self.installed = self._ask(target, timeout)
            self.close = undo.pop_all().close

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None:
        self.is_off_limits = is_off_limits

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._ask(method, args, kwargs)

    def _ask(self, *request: object) -> Any:
        try:
            self._connection.send(request)
            while True:
                callback, value, self.setup_seconds = self._connection.recv()
                if callback is None:
                    break
                self._connection.send(getattr(self, callback)(value))
        except (EOFError, ConnectionError):
            self._stop()
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").splitlines()[-12:]
            needs = "It must be Python 3.11 or newer, with pagefuzz's dependencies installed"
            raise ToolError("\n  ".join([f"{self._python} stopped. {needs}:", *said])) from None
        if isinstance(value, Exception):
            raise value
        return value

    def _stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLOSE)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def installed() -> dict[str, str]:
    """This environment's versions. Of two copies, the first on the path is the one imported."""
    return {each.name: each.version for each in reversed([*distributions()]) if each.name}


def _led_by(**firsts: str) -> dict[str, str]:
    lists = {name: filter(None, (first, os.environ.get(name))) for name, first in firsts.items()}
    return {name: os.pathsep.join(each) for name, each in lists.items()}


def _serve(parent: Connection) -> None:
    def call_back(name: str, value: object) -> Any:
        parent.send((name, value, worker.setup_seconds))
        return parent.recv()

    try:
        with Worker(*parent.recv()) as worker:
            worker.on_compile = partial(call_back, "on_compile")
            worker.keep_warm_ups_off(partial(call_back, "is_off_limits"))
            answer = worker.info, installed()
            while True:
                parent.send((None, answer, worker.setup_seconds))
                method, args, kwargs = parent.recv()
                answer = getattr(worker, method)(*args, **kwargs)
    except (Unavailable, UsageError, ToolError) as error:
        parent.send((None, error, 0.0))


def _end_with_parent() -> None:
    """Its end of this pipe closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError):
        _serve(Connection(int(sys.argv[1])))
