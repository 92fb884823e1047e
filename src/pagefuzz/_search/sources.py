"""Where a search's scenarios come from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from pagefuzz._errors import UsageError
from pagefuzz._search.job import Job
from pagefuzz._search.novelty import Novelty
from pagefuzz._settings import Sizes
from pagefuzz._store.model_fit import fit_model
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._supports import refusal
from pagefuzz.strategies._around import around, conformed
from pagefuzz.strategies._costs import BUDGETS, HUGE_POOL_BYTES, Budget
from pagefuzz.strategies._model_sets import ModelSet, past_local_lengths
from pagefuzz.strategies._scenarios import seeded_scenarios
from pagefuzz.strategies._sizes import LONG, MEDIUM, SERVING, SMALL, Tier

# K and V, their expected copies, and room to compare them.
_FREE_BYTES_FOR_HUGE_POOLS = 6 * HUGE_POOL_BYTES
_SCENARIOS_A_COMPILED_MODEL = 120
# Each tier's time for a second of small scenarios, and how many of those run before it has any.
_SHARES: dict[Sizes | None, dict[Tier, tuple[float, int]]] = {
    None: {MEDIUM: (1.25, 8), SERVING: (10, 320), LONG: (12, 320)},
    "small": {MEDIUM: (1.25, 8)},
    "serving": {SERVING: (30, 0), LONG: (20, 0)},
}


def scenarios_for(supports: Supports, job: Job, backend: BackendInfo) -> Iterator[Scenario]:
    """In the order in which they run, with no end."""
    key = f"{job.settings.seed}/{job.stream}"
    if job.around:
        _require_taken(job.around, supports, backend.supports)
        yield from around(key, job.around, supports)
    huge = job.huge_pools and backend.free_bytes > _FREE_BYTES_FOR_HUGE_POOLS
    budget = replace(BUDGETS[backend.device], huge_pools=huge)
    size = job.settings.tensor_parallel_size
    models = fit_model(job.model, supports, backend.supports, size).models if job.model else ()
    yield from past_local_lengths(models, supports, budget)
    tiers = Tiers(supports, budget, models, job.settings.sizes)
    if models or "shapes" not in supports.compiles_on:
        yield from tiers.scenarios(key)
    # Every shape compiles, so each round has one drawn model. The first reaches the floor alone.
    turns = max(_SCENARIOS_A_COMPILED_MODEL, 2 * job.settings.min_scenarios)
    for number in count(1):
        yield from islice(tiers.scenarios(f"{key}/{number}"), turns)
        turns = _SCENARIOS_A_COMPILED_MODEL


class Tiers:
    """Shares a search among the tiers of size, by their estimated cost.

    A scenario runs once its tier has saved up for it. So small ones come first, and on a slow
    backend none takes much longer than the search has already.
    """

    def __init__(
        self, supports: Supports, budget: Budget, models: ModelSet = (), sizes: Sizes | None = None
    ) -> None:
        self._supports, self._budget, self._models = supports, budget, models
        self._novelty, self._count = Novelty(budget), 0
        self._sizes, self._savings = sizes, dict.fromkeys(_SHARES[sizes], 0.0)

    def scenarios(self, key: str) -> Iterator[Scenario]:
        def drawn(tier: Tier) -> Iterator[Scenario]:
            return seeded_scenarios(key, self._supports, self._budget, self._models, tier)

        streams = {tier: self._novelty.chosen_from(drawn(tier)) for tier in (SMALL, MEDIUM)}
        streams |= {tier: self._novelty.best_of_each(drawn(tier), tier) for tier in (SERVING, LONG)}
        due: dict[Tier, tuple[Scenario, float]] = {}
        for small, seconds in streams[SMALL]:
            self._count += 1
            if self._sizes != "serving":
                yield small
            for tier in self._savings:
                share, start = _SHARES[self._sizes][tier]
                self._savings[tier] += share * seconds * (self._count >= start)
                while self._savings[tier] > 0:
                    scenario, cost = due[tier] = due.get(tier) or next(streams[tier])
                    if cost > self._savings[tier]:
                        break
                    self._savings[tier] -= cost
                    del due[tier]
                    yield scenario


def _require_taken(case: Scenario, kept: Supports, declared: Supports) -> None:
    subject = "the case to search around"
    if refused := refusal(declared, conformed(case, declared)):
        raise UsageError(f"{subject} has {refused}, which the backend does not take")
    if refused := refusal(kept, conformed(case, kept)):
        raise UsageError(
            f"{subject} has {refused}, which the backend takes but this search leaves out; "
            "see --dtype and --head-dim"
        )
