"""Where a search's scenarios come from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from pagefuzz._errors import UsageError
from pagefuzz._search.job import Job
from pagefuzz._search.novelty import Novelty
from pagefuzz._store.model_fit import fit_model
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._supports import refusal
from pagefuzz.strategies._around import around, conformed
from pagefuzz.strategies._scenarios import seeded_scenarios
from pagefuzz.strategies._sizes import BUDGETS, HUGE_POOL_BYTES

# K and V, their expected copies, and room to compare them.
_FREE_BYTES_FOR_HUGE_POOLS = 6 * HUGE_POOL_BYTES
_SCENARIOS_A_COMPILED_MODEL = 120


def scenarios_for(supports: Supports, job: Job, backend: BackendInfo) -> Iterator[Scenario]:
    """In the order in which they run, with no end."""
    key = f"{job.settings.seed}/{job.stream}"
    if job.around:
        _require_taken(job.around, supports, backend.supports)
        yield from around(key, job.around, supports)
    huge = job.huge_pools and backend.free_bytes > _FREE_BYTES_FOR_HUGE_POOLS
    budget = replace(BUDGETS[backend.device], huge_pools=huge)
    models = fit_model(job.model, supports, backend.supports).models if job.model else ()
    novelty = Novelty(budget)
    if models or "shapes" not in supports.compiles_on:
        yield from novelty.chosen_from(seeded_scenarios(key, supports, budget, models))
    # Every shape compiles, so each round has one drawn model. The first reaches the floor alone.
    turns = max(_SCENARIOS_A_COMPILED_MODEL, 2 * job.settings.min_scenarios)
    for number in count(1):
        drawn = seeded_scenarios(f"{key}/{number}", supports, budget)
        yield from islice(novelty.chosen_from(drawn), turns)
        turns = _SCENARIOS_A_COMPILED_MODEL


def _require_taken(case: Scenario, kept: Supports, declared: Supports) -> None:
    subject = "the case to search around"
    if refused := refusal(declared, conformed(case, declared)):
        raise UsageError(f"{subject} has {refused}, which the backend does not take")
    if refused := refusal(kept, conformed(case, kept)):
        raise UsageError(
            f"{subject} has {refused}, which the backend takes but this search leaves out; "
            "see --dtype and --head-dim"
        )
