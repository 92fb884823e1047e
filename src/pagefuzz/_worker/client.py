"""The parent's end of a process that runs a backend. A death or a hang becomes a verdict."""

import signal
import time
from collections import deque
from contextlib import suppress
from functools import cached_property, partial

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._verdict import Explain, Failure, Phase, Verdict
from pagefuzz._worker.messages import BackendInfo, NoRoom, Target
from pagefuzz._worker.process import OWN_WORK_SECONDS, Died, Process, describe_exit

_SECONDS_BETWEEN_STARTS = (1, 2, 4, 8, 16)


class Child:
    """Starts loading the backend at once; `info` waits for that."""

    def __init__(self, target: Target) -> None:
        self._spec = target.spec
        # A scenario with an opt-in check has two runs.
        self.was_lost_in_second_run = False
        self._unread = deque[Phase | Verdict]()
        self._start = partial(Process, "pagefuzz._worker.child:serve", target)
        self._process = self._start()

    @cached_property
    def info(self) -> BackendInfo:
        for pause in _SECONDS_BETWEEN_STARTS:
            with suppress(NoRoom):
                return self._receive_info()
            time.sleep(pause)
            failed, self._process = self._process, self._start()
            failed.close()
        try:
            return self._receive_info()
        except NoRoom as shortage:
            raise ToolError(f"no memory is free to start {self._spec}: {shortage}") from None

    def _receive_info(self) -> BackendInfo:
        try:
            info: BackendInfo = self._process.receive(OWN_WORK_SECONDS)
        except Died:
            cause = self._process.last_words()
            raise UsageError(f"{self._spec} could not be imported: {cause}") from None
        except TimeoutError:
            raise UsageError(f"{self._spec} took over {OWN_WORK_SECONDS} s to import") from None
        return info

    def submit(self, encoded_scenario: bytes, explain: Explain) -> None:
        assert self.info
        self._process.send((encoded_scenario, explain))

    def has_answered(self, within: float) -> bool:
        """Whether `collect` would return at once."""
        deadline = time.monotonic() + within
        while not self._unread or isinstance(self._unread[-1], Phase):
            try:
                self._unread.append(self._process.receive(max(0, deadline - time.monotonic())))
            except (TimeoutError, Died) as ending:
                return isinstance(ending, Died)
        return True

    def collect(self, timeout: float) -> Verdict:
        process, phase, is_second_run = self._process, Phase.ORACLE, False
        try:
            while True:
                seconds = timeout if phase is Phase.BACKEND else OWN_WORK_SECONDS
                message = self._unread.popleft() if self._unread else process.receive(seconds)
                if isinstance(message, Verdict):
                    return message
                phase = message
                is_second_run |= phase is Phase.SECOND_RUN
        except Died:
            status = process.exit_status()
            death = describe_exit(status)
            failure = Failure(check="crash", message=death, origin=death, log=process.log_tail())
            if status == -signal.SIGKILL:
                # The kernel's out-of-memory killer sends this one, and may pick any process.
                suspect = None if phase is Phase.ORACLE or is_second_run else failure
                return Verdict(out_of_memory=True, shortage=death, suspect=suspect, poisoned=True)
        except TimeoutError:
            if phase is not Phase.BACKEND:
                raise ToolError(f"the {phase.name.lower()} took over {seconds} s") from None
            process.dump_stack()
            silence = f"no answer within {timeout:.3g} s"
            failure = Failure(check="hang", message=silence, log=process.log_tail())
        self.was_lost_in_second_run = is_second_run
        return Verdict(failures=(failure,), poisoned=True)

    def close(self) -> None:
        self._process.close()
