"""The plug-in in the process that prints the results. It imports the rest on first use."""

import random
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pagefuzz._pytest.link import REPLAYED, WORKER_INPUT, T
from pagefuzz._pytest.settings import settings_of

if TYPE_CHECKING:
    from pagefuzz._pytest.outcome import Outcomes

# The other modes give one worker all the tests of a file.
_MODES_THAT_SPREAD_A_FILE = ("load", "loadgroup", "worksteal")


class Controller:
    """Without xdist, this is also the tests' `Link`."""

    searchers, stream_suffix = 1, ""

    def __init__(self, config: pytest.Config) -> None:
        self.seed = random.SystemRandom().randrange(10**6)
        self._config = config
        self._agreed: dict[str, Any] = {}
        self._stored: list[str] | None = None
        self._outcomes: Outcomes | None = None
        # Under xdist, events arrive in execnet's threads.
        self._lock = threading.Lock()
        self._replays = self._skips = 0

    def stored(self) -> list[str]:
        from pagefuzz._search.merging import stored_names

        if self._stored is None:
            self._stored = stored_names(Path(settings_of(self._config).regressions))
        return self._stored

    def agreed(self, key: str, proposal: T) -> T:
        answer: T = self._agreed.setdefault(key, proposal)
        return answer

    def record(self, test: str, event: bytes, worker: object = None) -> None:
        with self._lock:
            self._started_outcomes().record((worker, test), event)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A channel of our own, since a worker that dies or is interrupted sends no test report.
        channel, mode = node.gateway.newchannel(), self._config.getoption("dist")
        channel.setcallback(partial(self._answer, node, channel))
        workers = node.workerinput["workercount"]
        node.workerinput[WORKER_INPUT] = {
            "channel": channel,
            "seed": self.seed,
            "searchers": workers if mode in _MODES_THAT_SPREAD_A_FILE else 1,
            "stream_suffix": f".{node.gateway.id}" if mode == "each" else "",
        }

    def _answer(self, node: object, channel: Any, message: tuple[Any, ...]) -> None:
        match message:
            case ("stored",):
                channel.send(self.stored())
            case ("agreed", key, proposal):
                channel.send(self.agreed(key, proposal))
            case ("record", test, event):
                self.record(test, event, node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and REPLAYED in dict(report.user_properties):
            self._replays += 1
            self._skips += report.skipped and not hasattr(report, "wasxfail")
        search = (getattr(report, "node", None), report.nodeid)
        if report.when not in ("setup", "teardown"):
            with self._lock:
                if self._outcomes and search in self._outcomes.searches:
                    self._outcomes.conclude(search, report)

    # After xdist has waited for its workers.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        with self._lock:
            if not self._outcomes and self._skips == self._replays > 0:
                problem = "nothing was checked, since every fixture was skipped"
                self._started_outcomes().problems.append(problem)
            if self._outcomes:
                self._outcomes.finish(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        with self._lock:
            if self._outcomes:
                terminalreporter.section("pagefuzz")
                terminalreporter.write_line(self._outcomes.summary())

    def _started_outcomes(self) -> "Outcomes":
        from pagefuzz._pytest.outcome import Outcomes

        self._outcomes = self._outcomes or Outcomes(self._config, self.stored())
        return self._outcomes
