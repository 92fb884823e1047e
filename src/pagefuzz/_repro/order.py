"""What passes between the command and the process that writes its scripts."""

import msgspec

from pagefuzz._report.text import evidence
from pagefuzz._store.fixture import Fixture
from pagefuzz._verdict import Failure
from pagefuzz.scenario._geometry import call_count


class Order(msgspec.Struct):
    """`fixture` holds the failure as it was just seen, and where."""

    spec: str
    fixture: Fixture
    device: str
    timeout: float
    runs: int

    @property
    def failure(self) -> Failure:
        assert self.fixture.failure is not None
        return self.fixture.failure

    def evidence(self) -> list[str]:
        """A script's data is its own, so the fixture's wrong value would only mislead."""
        failure = msgspec.structs.replace(self.failure, largest=None)
        stale = failure.check in ("output", "lse")
        return [x for x in evidence(self.fixture, failure) if not (stale and failure.message in x)]

    def why_long(self) -> str | None:
        """Why the case needs the long script, as far as the case itself tells."""
        scenario, check = self.fixture.scenario, self.failure.check
        reasons = {
            f"the check `{check}` needs its driver": check not in ("output", "lse", "error"),
            "the failure needs earlier scenarios": self.fixture.preceded_by,
            "the failure is intermittent": self.runs > 1,
            "the case replays a graph": any(step.bucket for step in scenario.steps),
            "the case has several calls": call_count(scenario) > 1,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    seed: int
    aimed_queries: int
    # Guard zones and every field of each record, whether or not they seem to matter.
    faithful: bool = False
    exact: bool = False


# From the shortest script to the one that is most like the fixture.
ATTEMPTS = (
    Attempt(seed=0, aimed_queries=1),
    Attempt(seed=1, aimed_queries=8),
    Attempt(seed=2, aimed_queries=8, faithful=True),
    Attempt(seed=0, aimed_queries=0, faithful=True, exact=True),
)


class Script(msgspec.Struct, kw_only=True):
    text: str
    # How its tensors are made, in words.
    data: str
    copied_files: list[str]
    # Folders that hold libraries which it imports, but which are not installed.
    python_path: list[str]
    # Of the libraries that it runs on, by name.
    versions: dict[str, str] = {}
    # The line that it must print, where the adapter itself was run on the same data.
    says: str | None = None
