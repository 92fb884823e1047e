"""Draws a search's scenarios in a process of its own, so that the backend never waits for one."""

import gc
from multiprocessing.connection import Connection

import msgspec

from pagefuzz._errors import ToolError
from pagefuzz._search.job import Job
from pagefuzz._search.sources import scenarios_for
from pagefuzz._worker.messages import BackendInfo
from pagefuzz._worker.process import Died, Process
from pagefuzz.scenario import Scenario, Supports

# Draws and runs both vary a hundredfold in length, so a short queue keeps both sides busy.
_MOST_DRAWN_AHEAD = 16


class ScenarioProducer:
    """What it draws depends on its arguments alone, and not on when each scenario is taken."""

    def __init__(self, supports: Supports, job: Job, backend: BackendInfo) -> None:
        self.supports = supports
        self._process = Process(f"{__name__}:_serve", supports, job, backend)

    def take(self) -> Scenario:
        try:
            message = self._process.receive()
        except Died:
            raise ToolError("the process that draws scenarios was killed") from None
        self._process.send(None)
        return msgspec.msgpack.decode(message, type=Scenario)

    def close(self) -> None:
        self._process.close()


def _serve(parent: Connection, supports: Supports, job: Job, backend: BackendInfo) -> None:
    # Otherwise every full collection walks all of torch, which the fork server has imported.
    gc.freeze()
    for sent, scenario in enumerate(scenarios_for(supports, job, backend)):
        if sent >= _MOST_DRAWN_AHEAD:
            parent.recv()
        parent.send(msgspec.msgpack.encode(scenario))
