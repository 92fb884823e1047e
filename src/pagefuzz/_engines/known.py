"""Matches a whole engine's failure with the ledger's entries for engines."""

from collections.abc import Iterable

from pagefuzz._engines.protocol import Facts, Setup
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._verdict import Failure
from pagefuzz.scenario._facts import workload_facts
from pagefuzz.scenario._workload import Workload


def known_defect(
    defects: Iterable[EngineDefect],
    engine: Facts,
    setup: Setup,
    workload: Workload,
    failure: Failure,
    paused: int = 0,
) -> str | None:
    facts = workload_facts(setup.layers, workload, failure.layer, paused)
    for each in defects:
        is_alike = failure.origin == each.origin and each.message in failure.message
        is_met = is_alike and all_hold(each.when, facts, of_engine=True)
        if is_met and each.applies_to(engine.name, engine.version, setup.flags):
            return f"{each.id}: {each.summary}"
    return None
