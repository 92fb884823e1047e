"""Where a search's scenarios come from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from random import Random
from typing import NamedTuple

from hypothesis.strategies import SearchStrategy

from pagefuzz._errors import UsageError
from pagefuzz._search.job import Job
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Layer, Scenario, Supports
from pagefuzz.scenario._supports import layer_refusal, refusal
from pagefuzz.strategies._around import around, conformed
from pagefuzz.strategies._palette import Palette, of_model, to_compile
from pagefuzz.strategies._scenarios import scenarios_within
from pagefuzz.strategies._sizes import BUDGETS

# Two caches of 4 GiB, their expected twins, and room to compare them.
_HUGE_POOL_BYTES = 24 * 2**30
_SCENARIOS_A_PALETTE = 120


class Round(NamedTuple):
    strategy: SearchStrategy[Scenario]
    key: str
    turns: Iterator[int]  # ends when the next round is due


def next_round(supports: Supports, job: Job, backend: BackendInfo, number: int) -> Round:
    key, declared = f"{job.settings.seed}/{job.stream}/{number}", backend.supports
    if case := job.around:
        subject = "the case to search around"
        _require_taken(subject, lambda by: refusal(by, conformed(case, by)), supports, declared)
        return Round(around(case, supports), key, count(1))
    huge = job.huge_pools and backend.free_bytes > _HUGE_POOL_BYTES
    budget = replace(BUDGETS[backend.device], huge_pools=huge)
    if job.model:
        palette = _fitting(job.model, supports, declared)
        return Round(scenarios_within(supports, budget, palette), key, count(1))
    if "shapes" in supports.compiles_on:
        palette = to_compile(Random(key), supports)
        turns = iter(range(1, _SCENARIOS_A_PALETTE))
        return Round(scenarios_within(supports, budget, palette), key, turns)
    return Round(scenarios_within(supports, budget), key, count(1))


def _fitting(
    forms: tuple[tuple[Layer, ...], ...], supports: Supports, declared: Supports
) -> Palette:
    models = [model for layers in forms for model in of_model(layers).models]

    def refusal_of_all(by: Supports) -> str | None:
        refusals = [layer_refusal(by, model) for model in models]
        return refusals[0] if all(refusals) else None

    _require_taken("the model", refusal_of_all, supports, declared)
    return Palette(tuple(model for model in models if not layer_refusal(supports, model)))


def _require_taken(
    subject: str, refusal_by: Callable[[Supports], str | None], kept: Supports, declared: Supports
) -> None:
    if refused := refusal_by(declared):
        raise UsageError(f"{subject} has {refused}, which the backend does not take")
    if refused := refusal_by(kept):
        raise UsageError(
            f"{subject} has {refused}, which the backend takes but this search leaves out; "
            "see --dtype and --head-dim"
        )
