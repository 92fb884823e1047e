"""A failure with all that it takes to show it."""

from dataclasses import dataclass

from pagefuzz._shrink.shrink import Shrunk
from pagefuzz._store.fixture import Fixture, Recurrence
from pagefuzz._verdict import Failure
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    failure: Failure
    preceded_by: tuple[Scenario, ...] = ()
    intermittent: Recurrence | None = None
    shrunk: Shrunk = Shrunk(complete=False, needs=())  # noqa: RUF009

    def as_fixture(self, backend: BackendInfo) -> Fixture:
        return Fixture(
            format=1,
            backend=backend.name,
            version=backend.version,
            device=backend.device_name,
            torch=backend.torch_version,
            failure=self.failure,
            needs=self.shrunk.needs,
            shrunk=self.shrunk.complete,
            intermittent=self.intermittent,
            preceded_by=self.preceded_by,
            scenario=self.scenario,
        )
