"""Feeds scenarios from Hypothesis to a consumer, for as long as it wants them."""

from collections import deque
from collections.abc import Callable
from itertools import count

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import SearchStrategy

from pagefuzz._errors import UsageError
from pagefuzz.scenario import Scenario

# Every setting is named, so that no profile of the user's, or CI's, changes the search.
_SETTINGS = settings(
    max_examples=2000,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    derandomize=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
    backend="hypothesis",
)
_MUTATIONS_IN_A_ROW = 8


class _Stop(BaseException):
    """Not an Exception, which Hypothesis would take for a failure and run again."""


def feed(strategy: SearchStrategy[Scenario], key: str, consume: Callable[[Scenario], bool]) -> None:
    """The same `key` gives the same scenarios. `consume` returns whether it wants more."""
    recent: deque[Scenario] = deque(maxlen=_MUTATIONS_IN_A_ROW)

    def body(scenario: Scenario) -> None:
        # A mutation may change nothing. The window is short, so that a small space still ends.
        if scenario in recent:
            recent.popleft()
            return
        recent.append(scenario)
        try:
            wants_more = consume(scenario)
        except Exception as error:
            raise _Stop from error
        if not wants_more:
            raise _Stop from None

    try:
        for round_number in count():
            seed(f"{key}/{round_number}")(_SETTINGS(given(strategy)(body)))()
    except Unsatisfiable:
        raise UsageError("no scenario fits what the backend declares in `supports`") from None
    except _Stop as stop:
        if error := stop.__cause__:
            raise error from error.__cause__
