"""What passes between the command and the process that writes its scripts."""

import msgspec

from pagefuzz._store.fixture import Fixture
from pagefuzz._verdict import Failure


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
