"""One child process, seen from the parent."""

import contextlib
import os
import signal
import tempfile
import time
from collections import deque
from functools import cached_property
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._logs import is_ours, portable
from pagefuzz._verdict import Explain, Failure, Verdict
from pagefuzz._worker.context import start
from pagefuzz._worker.messages import BackendInfo, NoRoom, Phase, Target

# For imports, compilers and the oracle. Running past it is the tool's fault or the machine's.
_OWN_WORK_SECONDS = 900
_SECONDS_BETWEEN_STARTS = (1, 2, 4, 8, 16)
_LOG_LINES = 25
_LOG_NOISE = ("<frozen importlib", "Extension modules:")


def _serve(connection: Connection, target: Target, log: str) -> None:
    from pagefuzz._worker.child import serve

    serve(connection, target, log)


def _end(process: BaseProcess, connection: Connection) -> None:
    assert process.pid
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
    process.close()
    connection.close()


class _Died(Exception):
    pass


class Child:
    """Starts loading the backend at once; `info` waits for that."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # A scenario with an opt-in check has two runs.
        self.was_lost_in_second_run = False
        self._unread = deque[object]()
        self._log = tempfile.NamedTemporaryFile(prefix="pagefuzz-")  # noqa: SIM115
        self._process, self._connection = start(_serve, target, self._log.name)

    @cached_property
    def info(self) -> BackendInfo:
        for pause in _SECONDS_BETWEEN_STARTS:
            with contextlib.suppress(NoRoom):
                return self._greeting()
            time.sleep(pause)
            failed = self._process, self._connection
            self._process, self._connection = start(_serve, self._target, self._log.name)
            _end(*failed)
        try:
            return self._greeting()
        except NoRoom as shortage:
            raise ToolError(f"no memory is free to start {self._target.spec}: {shortage}") from None

    def _greeting(self) -> BackendInfo:
        spec = self._target.spec
        try:
            info = self._receive(_OWN_WORK_SECONDS)
        except _Died:
            cause = f"{self._death()}\n{self._log_tail() or ''}".rstrip()
            raise UsageError(f"{spec} could not be imported: {cause}") from None
        except TimeoutError:
            raise UsageError(f"{spec} took over {_OWN_WORK_SECONDS} s to import") from None
        assert isinstance(info, BackendInfo)
        return info

    def submit(self, encoded_scenario: bytes, explain: Explain) -> None:
        assert self.info
        # If the child has died, `collect` says how.
        with contextlib.suppress(ConnectionError):
            self._connection.send((encoded_scenario, explain))

    def has_answered(self, within: float) -> bool:
        """Whether `collect` would return at once."""
        deadline = time.monotonic() + within
        while not self._unread or isinstance(self._unread[-1], Phase):
            try:
                self._unread.append(self._receive(max(0, deadline - time.monotonic())))
            except (TimeoutError, _Died) as ending:
                return isinstance(ending, _Died)
        return True

    def collect(self, timeout: float) -> Verdict:
        phase, runs_ended = Phase.ORACLE, 0
        try:
            while True:
                seconds = timeout if phase is Phase.BACKEND else _OWN_WORK_SECONDS
                message = self._unread.popleft() if self._unread else self._receive(seconds)
                if isinstance(message, Verdict):
                    return message
                assert isinstance(message, Phase)
                phase = message
                runs_ended += phase is Phase.ORACLE
        except _Died:
            death = self._death()
            failure = Failure(check="crash", message=death, origin=death, log=self._log_tail())
            if self._process.exitcode == -signal.SIGKILL:
                # The kernel's out-of-memory killer sends this one, and may pick any process.
                suspect = None if phase is Phase.ORACLE or runs_ended else failure
                return Verdict(out_of_memory=True, shortage=death, suspect=suspect, poisoned=True)
        except TimeoutError:
            if phase is not Phase.BACKEND:
                raise ToolError(
                    f"the {phase.name.lower()} took over {_OWN_WORK_SECONDS} s"
                ) from None
            message = f"no answer within {timeout:.3g} s"
            failure = Failure(check="hang", message=message, log=self._stack())
        self.was_lost_in_second_run = runs_ended + (phase is not Phase.ORACLE) == 2
        return Verdict(failures=(failure,), poisoned=True)

    def close(self) -> None:
        _end(self._process, self._connection)
        self._log.close()

    def _receive(self, timeout: float) -> object:
        # A process that the backend forked may hold the pipe open after the child has died.
        if not wait([self._connection, self._process.sentinel], timeout):
            raise TimeoutError
        if not self._connection.poll():
            raise _Died
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise _Died from None
        if isinstance(message, Exception):
            raise message
        return message

    def _death(self) -> str:
        self._process.join(10)
        code = self._process.exitcode
        # multiprocessing also gives this status when it has lost the server that reports them.
        if code == 255 and self._exists():
            raise ToolError("pagefuzz's fork server was killed, perhaps for want of memory")
        if code is not None and code < 0:
            return f"the process died of {signal.Signals(-code).name}"
        return f"the process exited with status {code}"

    def _exists(self) -> bool:
        assert self._process.pid
        try:
            os.kill(self._process.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def _stack(self) -> str | None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(0.05)
        return self._log_tail()

    def _log_tail(self) -> str | None:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        lines = [line for line in lines if not any(noise in line for noise in _LOG_NOISE)]
        # A stack dump runs from the backend outwards, so it is cut where our frames begin.
        ours = [i for i, line in enumerate(lines) if is_ours(line)]
        kept = lines[: ours[0]] if ours else lines
        return portable("\n".join(line[:300] for line in kept[-_LOG_LINES:])) or None
