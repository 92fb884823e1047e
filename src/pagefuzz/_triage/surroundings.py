"""Whether a graph, or the other layers, add a defect of their own to a known one.

They do not change a call's inputs, so a known defect gives the same wrong answer without them. If
the answer changes, a simpler case must keep them: it would lose the new defect, and be excused.
"""

from collections.abc import Callable, Sequence
from math import isclose
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from pagefuzz._shrink.needs import eager
from pagefuzz._triage.runner import Runner
from pagefuzz._triage.signature import Signature
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._edits import map_steps
from pagefuzz.scenario._geometry import layer_by_id

# Rounding, which a graph may change, moves a large error by less than this share.
_SAME_ERROR = 0.1
_CALL = attrgetter("check", "step", "layer")


class Surroundings(NamedTuple):
    graph: bool = False
    # The failing layer's place among the layers.
    place: int | None = None

    def are_in(self, scenario: Scenario, failure: Failure) -> bool:
        in_graph = not self.graph or scenario.steps[failure.step or 0].bucket is not None
        return in_graph and self.place in (None, _place(scenario, failure.layer))


def _place(scenario: Scenario, id: int | None) -> int | None:
    """None for a layer that is alone."""
    ids = [layer.id for layer in scenario.layers]
    return ids.index(id) if id in ids and len(ids) > 1 else None


def surroundings_of(
    runner: Runner,
    is_off_limits: Callable[[Scenario], bool],
    suspects: Sequence[Signature],
    scenario: Scenario,
    failure: Failure,
) -> Surroundings:
    step, id, ratio = failure.step, failure.layer, failure.ratio
    if not suspects or step is None or id is None or not ratio or failure.is_slight:
        return Surroundings()

    def changes(other: Scenario) -> bool:
        for seen in () if is_off_limits(other) else runner.run(other).failures:
            if _CALL(seen) == _CALL(failure):
                is_same = isclose(seen.ratio or 0, ratio, rel_tol=_SAME_ERROR)
                # What they add may be a suspect too.
                return not is_same and all(each.may_explain(other, seen) for each in suspects)
        return False

    so_far = replace(scenario, steps=scenario.steps[: step + 1])
    graph = bool(so_far.steps[-1].bucket) and changes(map_steps(so_far, eager))
    owners = (id, layer_by_id(scenario, id).shares_cache)
    own = tuple(each for each in scenario.layers if each.id in owners)
    if own != scenario.layers and changes(replace(so_far, layers=own)):
        return Surroundings(graph, _place(scenario, id))
    return Surroundings(graph)
