"""What tests ask of the process that prints the results. Under xdist it may be on another host."""

from typing import Any, Protocol, TypeVar

import pytest

T = TypeVar("T")
WORKER_INPUT = "pagefuzz"
# The property by which the controller knows the report of a replay.
REPLAYED = "pagefuzz_fixture"


class Link(Protocol):
    seed: int
    # How many workers the searches of one test file are spread over.
    searchers: int
    # Tells this worker's scenarios from those of the others that run the same test.
    stream_suffix: str

    def stored(self) -> list[str]:
        """The fixtures that the controller's regressions folder held when the run began."""

    def agreed(self, key: str, proposal: T) -> T:
        """What the first worker to ask proposed: xdist needs them all to collect the same tests."""

    def record(self, test: str, event: bytes) -> None:
        """A backend's name and an event of its search, in MessagePack."""


LINK = pytest.StashKey[Link]()


class RemoteLink:
    """An xdist worker's end."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.seed, self.searchers = given["seed"], given["searchers"]
        self.stream_suffix, self._channel = given["stream_suffix"], given["channel"]

    def stored(self) -> list[str]:
        self._channel.send(("stored",))
        return list(self._channel.receive())

    def agreed(self, key: str, proposal: T) -> T:
        self._channel.send(("agreed", key, proposal))
        answer: T = self._channel.receive()
        return answer

    def record(self, test: str, event: bytes) -> None:
        self._channel.send(("record", test, event))
