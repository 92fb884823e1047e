"""Runs a saved workload again."""

from pathlib import Path

from msgspec.structs import replace

from pagefuzz._engines.fixture import WorkloadFixture
from pagefuzz._engines.session import Session
from pagefuzz._engines.setups import require_features
from pagefuzz._engines.text import failure_text
from pagefuzz._engines.triage import run_fixture
from pagefuzz._errors import within
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.replay import Outcome, Replayed


def replay_workload(
    spec: str, fixture: WorkloadFixture, path: Path, timeout: float, folder: str = "."
) -> Replayed:
    """Raises Unavailable."""
    ledger = load_ledger(ledger_folder_of(path))
    with Session(spec, fixture.setup.flags, timeout, folder, ledger) as session:
        require_features(fixture.setup.layers, session.description, str(path))
        # A fixture is data, so it gives the engine only such flags as a user could.
        setup = replace(fixture.setup, flags=tuple(session.description.flags))
        with within(f"{path}: "):
            results = run_fixture(session, replace(fixture, setup=setup))
    own = fixture if spec == fixture.engine else replace(fixture, engine=spec, needs=())
    # The last workload's pass proves nothing if one before it failed.
    workloads = (*own.preceded_by, own.workload)
    for at, result in reversed(list(enumerate(results))):
        if result.failure and not result.known:
            part = replace(own, preceded_by=workloads[:at], workload=workloads[at])
            text = failure_text(own if part == own else replace(part, needs=()), result)
            return Replayed(Outcome.FAILED, text)
    known = next((result.known for result in reversed(results) if result.known), None)
    return Replayed(Outcome.KNOWN, known) if known else Replayed(Outcome.PASSED)
