"""Runs the passes until none of them helps."""

from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from pagefuzz._shrink import large, masks, numbers, structure
from pagefuzz._shrink.needs import Need, possible_needs, shape_needs
from pagefuzz._shrink.trial import OutOfTime, Trial, is_large
from pagefuzz._store.conditions import all_hold
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._repair import repair


class Shrunk(NamedTuple):
    complete: bool
    needs: tuple[str, ...]


def shrink(trial: Trial) -> Shrunk:
    """Leaves the result in `trial.best`. It needs a feature if it was seen to pass without."""
    try:
        structure.isolate_failure(trial)
        large.thin_out(trial)
        for trial.varies_data in (False, True):
            before: Scenario | None = None
            while trial.best is not before:
                before = trial.best
                _one_round(trial)
        complete = True
    except OutOfTime:
        complete = False
    known = (*possible_needs(trial.supports), *shape_needs(trial.supports))
    needed = (each for each in known if each.name in trial.needs)
    return Shrunk(complete, tuple(each.name for each in needed if _is_in(trial.best, each)))


def remove_features(trial: Trial) -> None:
    _remove(trial, *possible_needs(trial.supports))


def _is_in(scenario: Scenario, need: Need) -> bool:
    calls = (facts for _, _, facts in all_call_facts(scenario))
    return not need.condition or any(all_hold([need.condition], each) for each in calls)


def _one_round(trial: Trial) -> None:
    structure.drop_parts(trial)
    remove_features(trial)
    structure.make_padding_live(trial)
    structure.compact_pools(trial)
    numbers.even_out_queries(trial)
    numbers.shorten_all_rows(trial)
    large.shorten_bystanders(trial)
    numbers.choose_page_size(trial)
    structure.tighten_buckets(trial)
    numbers.shorten_each_row(trial)
    masks.simplify_masks(trial)
    numbers.merge_rows(trial)
    structure.drop_widening_rows(trial)
    trial.lower(lambda s, spare: replace(s, spare_context=spare), trial.best.spare_context, 0)
    _remove(trial, *shape_needs(trial.supports))
    numbers.shrink_layers(trial)
    structure.renumber_requests(trial)
    _plain_data(trial)


def _remove(trial: Trial, *candidates: Need) -> None:
    """A run that fails may cost a restart, so this first tries to keep only one feature or none."""
    present = [each for each in candidates if each.remove(trial.best) != trial.best]

    def with_only(kept: Need | None) -> Scenario:
        removed = (each for each in present if each is not kept)
        return reduce(lambda s, each: repair(each.remove(s), trial.supports), removed, trial.best)

    if len(present) > 2:
        trial.first_of(map(with_only, (None,) if is_large(trial.best) else (None, *present)))
    for need in candidates:
        trial.attempt(need.remove(trial.best), without=need.name)


def _plain_data(trial: Trial) -> None:
    """Aimed queries and dense values give the clearest diagnosis."""
    data = trial.best.data
    if (data.queries, data.values, data.seed) != ("aimed", "dense", 0):
        plain = replace(data, queries="aimed", values="dense", seed=0)
        trial.first_of(replace(trial.best, data=each) for each in (plain, replace(data, seed=0)))
