"""Draws a search's scenarios in a process of its own, so that the backend never waits for one."""

import gc
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._search.job import Job
from pagefuzz._search.sources import scenarios_for
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import BackendInfo
from pagefuzz._worker.worker import decoded
from pagefuzz.scenario import Scenario, Supports

# Draws and runs both vary a hundredfold in length, so a short queue keeps both sides busy.
_MOST_DRAWN_AHEAD = 16


class ScenarioProducer:
    """What it draws depends on its arguments alone, and not on when each scenario is taken."""

    def __init__(self, supports: Supports, job: Job, backend: BackendInfo) -> None:
        self.supports = supports
        self._process, self._connection = start(_serve, supports, job, backend)

    def take(self) -> Scenario:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ToolError("the process that draws scenarios was killed") from None
        if isinstance(message, Exception):
            raise message
        # If it has ended, a later message says why.
        with suppress(ConnectionError):
            self._connection.send(None)
        return decoded(message)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._connection.close()


def _serve(parent: Connection, supports: Supports, job: Job, backend: BackendInfo) -> None:
    die_with_parent()
    # Otherwise every full collection walks all of torch, which the fork server has imported.
    gc.freeze()
    try:
        for sent, scenario in enumerate(scenarios_for(supports, job, backend)):
            if sent >= _MOST_DRAWN_AHEAD:
                parent.recv()
            parent.send(msgspec.msgpack.encode(scenario))
    except UsageError as error:
        parent.send(error)
    except Exception:
        parent.send(ToolError(f"pagefuzz failed to draw a scenario:\n{traceback.format_exc()}"))
    # Ending with requests unread would reset the connection, and lose that message.
    while True:
        parent.recv()
