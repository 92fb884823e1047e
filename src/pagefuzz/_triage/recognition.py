"""Tells whether a failure is a defect that is already known, by what the kernel did in it.

Meeting a defect's condition is not enough, since another defect may lie inside it.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from pagefuzz._shrink.needs import without_holes
from pagefuzz._shrink.numbers import enlarge_pages
from pagefuzz._shrink.shrink import remove_features, shrink
from pagefuzz._shrink.structure import compact_pools, isolate_failure
from pagefuzz._shrink.trial import OutOfTime, Trial, Untestable, is_runnable
from pagefuzz._triage.runner import Runner
from pagefuzz._triage.signature import DIAGNOSED_CHECKS, Signature, is_like, symptom
from pagefuzz._triage.surroundings import surroundings_of
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import all_rows
from pagefuzz.scenario._geometry import cache_elements, cached_layers
from pagefuzz.scenario._repair import repair

_MOST_SECONDS = 30.0
# Past this many keys in all, elements in those keys, or elements in a cache, a failure may lack a
# diagnosis only because of its size.
_DIAGNOSABLE_KEYS, _DIAGNOSABLE_ELEMENTS, _DIAGNOSABLE_POOL = 1024, 2**19, 2**21
_RUNS_THAT_SETTLE = 3
_OTHER_DATA = (("aimed", 1), ("plain", 1), ("aimed", 2))


class Recognition(NamedTuple):
    """The defect, if it is a known one, and a simpler case of the failure."""

    defect: Signature | None
    scenario: Scenario
    failure: Failure


def recognise(
    runner: Runner,
    supports: Supports,
    is_off_limits: Callable[[Scenario], bool],
    suspects: Sequence[Signature],
    scenario: Scenario,
    failure: Failure,
    listed: Callable[[Scenario, Failure], Sequence[Signature]],
) -> Recognition:
    """`suspects` are the defects that may explain it, and `listed` gives those of any failure."""
    if not suspects or failure.check not in DIAGNOSED_CHECKS:
        return Recognition(next(iter(suspects), None), scenario, failure)

    kept = surroundings_of(runner, is_off_limits, suspects, scenario, failure)

    def fails(candidate: Scenario, explain: bool = False) -> Failure | None:
        if is_off_limits(candidate):
            raise Untestable
        alike = (each for each in runner.run(candidate, explain).failures if is_like(failure, each))
        seen = next((each for each in alike if kept.are_in(candidate, each)), None)
        # A case that has gone from their conditions into another defect's says nothing of this one.
        has_left = seen and not any(each.may_explain(candidate, seen) for each in suspects)
        if seen and has_left and listed(candidate, seen):
            raise Untestable
        return seen

    trial = Trial(scenario, failure, supports, fails, time.monotonic() + _MOST_SECONDS)
    if_it_never_recurs = next((each for each in suspects if not each.recurs), None)
    best = Recognition(if_it_never_recurs, scenario, failure)
    shown = Counter[str]()
    for case in _simpler_cases(trial):
        with suppress(Untestable):
            if not (seen := fails(case, explain=True)):
                continue
            # Once it has shown what it does, data on which it shows nothing proves nothing.
            if best.failure.diagnosis and not seen.diagnosis:
                continue
            defect = next((each for each in suspects if each.explains(case, seen)), None)
            best = Recognition(defect, case, seen)
            shown[symptom(seen)] += bool(seen.diagnosis)
            is_settled = best.defect or shown[symptom(seen)] == _RUNS_THAT_SETTLE
            if is_settled or not any(each.may_explain(case, seen) for each in suspects):
                break
    return best


def _simpler_cases(trial: Trial) -> Iterator[Scenario]:
    """Lengths stay at first: a shorter case could slip from a new defect to a known one."""
    with suppress(OutOfTime):
        isolate_failure(trial)
        yield (isolated := trial.best)
        remove_features(trial)
        enlarge_pages(trial)
        if trial.best != isolated:
            yield trial.best
        pools, layers = trial.best.pools, cached_layers(trial.best)
        if any(cache_elements(each, pools[each.pool]) > _DIAGNOSABLE_POOL for each in layers):
            compact_pools(trial)
            yield trial.best
    # An evicted page holds large decoys, so the shrinker keeps it. But it turns a key that should
    # be hidden into a foreign slot.
    if (whole := without_holes(trial.best)) != trial.best:
        whole = repair(whole, trial.supports)
        if is_runnable(whole, trial.supports):
            yield whole
    yield from _on_other_data(trial.best)
    if has_many_keys(trial.best):
        shrink(trial)
        yield trial.best
        yield from _on_other_data(trial.best)


def has_many_keys(scenario: Scenario) -> bool:
    keys = sum(row.kv_len for row in all_rows(scenario))
    width = max(layer.kv_heads * layer.head_dim for layer in scenario.layers)
    return keys > _DIAGNOSABLE_KEYS or keys * width > _DIAGNOSABLE_ELEMENTS


def _on_other_data(scenario: Scenario) -> Iterator[Scenario]:
    for queries, seed in _OTHER_DATA:
        data = replace(scenario.data, queries=queries, values="dense", seed=seed)
        yield replace(scenario, data=data)
