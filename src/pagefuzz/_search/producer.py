"""Draws a search's scenarios in a process of its own, so that the backend never waits for one."""

import gc
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection

import msgspec

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._search.job import Job
from pagefuzz._search.sources import Round, next_round
from pagefuzz._search.variety import Variety
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import BackendInfo
from pagefuzz._worker.worker import decoded
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.strategies._feed import feed
from pagefuzz.strategies._sizes import BUDGETS

# Draws and runs both vary a hundredfold in length, so a short queue keeps both sides busy.
_MOST_DRAWN_AHEAD = 16
_HYPOTHESIS_FOLDER = "HYPOTHESIS_STORAGE_DIRECTORY"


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


@contextmanager
def no_hypothesis_folder() -> Iterator[None]:
    """Hypothesis would leave its caches in the user's folder, also from child processes."""
    with ExitStack() as undo:
        if _HYPOTHESIS_FOLDER not in os.environ:
            os.environ[_HYPOTHESIS_FOLDER] = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(os.environ.pop, _HYPOTHESIS_FOLDER)
        yield


def _serve(parent: Connection, supports: Supports, job: Job, backend: BackendInfo) -> None:
    die_with_parent()
    # Otherwise every full collection walks all of torch, which the fork server has imported.
    gc.freeze()
    variety, sent = Variety(BUDGETS[backend.device]), count()

    def send(scenario: Scenario) -> None:
        if next(sent) >= _MOST_DRAWN_AHEAD:
            parent.recv()
        parent.send(msgspec.msgpack.encode(scenario))

    try:
        for number in count(1):
            this_round = next_round(supports, job, backend, number)
            _draw(this_round, None if job.around else variety, send)
    except UsageError as error:
        parent.send(error)
    except Exception:
        parent.send(ToolError(f"pagefuzz failed to draw a scenario:\n{traceback.format_exc()}"))
    # Ending with requests unread would reset the connection, and lose that message.
    while True:
        parent.recv()


def _draw(this_round: Round, variety: Variety | None, send: Callable[[Scenario], None]) -> None:
    def offer(scenario: Scenario) -> bool:
        send(scenario)
        return bool(next(this_round.turns, 0))

    feed(this_round.strategy, this_round.key, variety.choosing_for(offer) if variety else offer)
