"""The parent's end of an engine, which is started again whenever it must be."""

import os
import signal
import time
from contextlib import suppress
from functools import partial
from typing import Any, Self

from pagefuzz._engines.protocol import ENGINES, Description, Facts, Result, Setup
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._spelling import did_you_mean
from pagefuzz._store.ledger import Ledger, load_ledger
from pagefuzz._verdict import Failure, Phase
from pagefuzz._worker.process import OWN_WORK_SECONDS, Died, Process, describe_exit
from pagefuzz._worker.specs import checked_spec
from pagefuzz.scenario._workload import Workload


class Refused(UsageError):
    """The engine does not start with these settings."""


class _Ended(Exception):
    pass


class Session:
    def __init__(
        self,
        spec: str,
        flags: tuple[str, ...],
        timeout: float,
        folder: str = ".",
        ledger: Ledger | None = None,
    ) -> None:
        """Raises Unavailable. `timeout` is for one step of the engine."""
        self.spec, self.timeout = spec, timeout
        given = spec, folder, list(flags), list((ledger or load_ledger()).engine_defects)
        self._spawn = partial(Process, "pagefuzz._engines.child:serve", *given)
        # It is spent once it has run an engine itself, and not in a fork.
        self._process, self._is_spent = self._spawn(), False
        self._pid: int | None = None
        self._setup: Setup | None = None
        self.facts: Facts
        # What the engine has served since it started.
        self.served: list[Workload] = []
        try:
            self.description: Description = self._receive(OWN_WORK_SECONDS)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def start(self, setup: Setup) -> Facts:
        """Keeps an engine that already runs with this setup."""
        if self._pid and setup == self._setup:
            return self.facts
        self.stop()
        if self._is_spent:
            self._process.close()
            self._process, self._is_spent = self._spawn(), False
            self._receive(OWN_WORK_SECONDS)
        self._process.send(setup)
        self._pid, self._setup = self._receive(OWN_WORK_SECONDS), setup
        self._is_spent = not self.description.forks
        try:
            facts: Facts = self._receive(OWN_WORK_SECONDS)
        except _Ended as ending:
            raise Refused(f"{describe_exit(*ending.args)}\n{self._process.log_tail()}") from None
        except UsageError as error:
            self.stop()
            raise Refused(str(error)) from None
        except TimeoutError:
            raise ToolError(f"{self.spec} took over {OWN_WORK_SECONDS} s to start") from None
        self.facts = facts
        return facts

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        while self._pid:
            with suppress(_Ended):
                self._receive(OWN_WORK_SECONDS)
        self.served = []

    def run(self, setup: Setup, workload: Workload) -> Result:
        self.start(setup)
        self.served.append(workload)
        self._process.send(workload)
        result = self._collect()
        if result.failure and not result.is_drained:
            self.stop()
        return result

    def _collect(self) -> Result:
        phase = Phase.ORACLE
        try:
            while True:
                seconds = self.timeout if phase is Phase.BACKEND else OWN_WORK_SECONDS
                message = self._receive(seconds)
                if isinstance(message, Result):
                    return message
                phase = message
        except _Ended as ending:
            death, log = describe_exit(*ending.args), self._process.log_tail()
            if ending.args == (-signal.SIGKILL,):
                raise ToolError(f"{self.spec} was killed, perhaps for want of memory") from None
            return Result(Failure(check="crash", message=death, origin=death, log=log))
        except TimeoutError:
            if phase is not Phase.BACKEND:
                raise ToolError(f"the {phase.name.lower()} took over {seconds} s") from None
            self._signal(signal.SIGUSR1)
            time.sleep(0.05)
            silence = f"a step took over {seconds:.3g} s"
            return Result(Failure(check="hang", message=silence, log=self._process.log_tail()))
        except (UsageError, ToolError):
            self.stop()
            raise

    def _receive(self, seconds: float) -> Any:
        try:
            message = self._process.receive(seconds)
        except Died:
            if not self._is_spent:
                raise ToolError(f"lost {self.spec}: {self._process.last_words()}") from None
            message = "ended", self._process.exit_status()
        if type(message) is tuple:
            self._pid = None
            raise _Ended(message[1])
        return message

    def _signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


def checked_engine(spec: str) -> str:
    if spec in ENGINES:
        return spec
    if ":" not in spec:
        hint = did_you_mean(spec, ENGINES) or "."
        raise UsageError(
            f"no engine is called {spec!r}{hint} Give one of {', '.join(ENGINES)}, "
            "or module:Class, or path/file.py:Class"
        )
    return checked_spec(spec)
