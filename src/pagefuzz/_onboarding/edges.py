"""What a backend does with input just outside its declaration. None of that is a finding."""

from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from pagefuzz._narrowing import narrowed
from pagefuzz._onboarding.edge_cases import Edge, base_case, cases_inside, cases_outside, edges
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._verdict import PROTOCOL, Failure
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._features import FEATURES


class Result(Enum):
    """From the worst. An edge gets the worst result of its cases."""

    WRONG = "silently wrong"
    CRASHES = "crashes"
    HANGS = "hangs"
    RAISES = "raises"
    REFUSED = "adapter refuses"
    WORKS = "works"
    NOT_PASSED_ON = "not passed on"
    NOT_TRIED = "not tried"


# These may leave the process damaged, or cost a new one.
_DAMAGING = (Result.WRONG, Result.CRASHES, Result.HANGS)
_FEATURE_AXES = {each.compile_axis for each in FEATURES if each.compile_axis}
_COMPILE_SECONDS = 600.0


class Outcome(NamedTuple):
    result: Result
    detail: str = ""

    @property
    def rank(self) -> int:
        return list(Result).index(self.result)


class EdgeProbe:
    def __init__(self, worker: Worker, ledger: Ledger, compiles: Collection[str]) -> None:
        self.worker, self.supports = worker, worker.info.supports
        # `compiles_on` is silent on features that are not taken, so any of those may need a build.
        declared = set(self.supports.compiles_on) - {"shapes"}
        self._compiling, self._may_compile = declared and declared | _FEATURE_AXES, compiles
        self._base = base_case(narrowed(self.supports, Settings())[0])
        self._known = KnownDefects(worker, ledger)

    def inside(self) -> Outcome:
        """Unless these cases work, a failure outside says nothing about an edge."""
        return self._worst_of(cases_inside(self.supports, self._base))

    def edges(self, names_read: Collection[str]) -> list[Edge]:
        return edges(self.supports, self._base, scales_caches="k_scale" in names_read)

    def outside(self, edge: Edge, names_read: Collection[str]) -> Outcome:
        if edge.options and not any(option in names_read for option in edge.options):
            return Outcome(Result.NOT_PASSED_ON)
        cases = cases_outside(self.supports, self._base, edge)
        compiles = edge.compile_axis in self._compiling
        if cases and compiles and edge.compile_axis not in self._may_compile:
            return Outcome(Result.NOT_TRIED, f"it may compile (--compile {edge.compile_axis})")
        return self._worst_of(cases, first_compiles=compiles)

    def _worst_of(self, cases: list[Scenario], first_compiles: bool = False) -> Outcome:
        outcomes: list[Outcome] = []
        for case in cases:
            # The worker warms up only what is declared.
            patience = _COMPILE_SECONDS if first_compiles and not outcomes else 0.0
            outcomes.append(self._outcome(case, max(patience, self.worker.timeout)))
            if outcomes[-1].result in _DAMAGING:
                break
        none = Outcome(Result.NOT_TRIED, "each case would be outside in another way too")
        worst = min(outcomes, key=lambda outcome: outcome.rank, default=none)
        right = sum(outcome.result is Result.WORKS for outcome in outcomes)
        counted = f"{right} case{'s' * (right != 1)}"
        if worst.result is Result.WORKS:
            return Outcome(Result.WORKS, counted)
        return worst._replace(detail=worst.detail + f" ({counted} passed)" * bool(right))

    def _outcome(self, case: Scenario, timeout: float) -> Outcome:
        if names := self._known.unsafe_in(case):
            return Outcome(Result.NOT_TRIED, f"it meets the ledger's {names[0]}")
        verdict = self.worker.run(case, explain=True, timeout=timeout)
        excuses = self._known.excuses(case, verdict.failures, self.supports)
        if failure := next((each for each in verdict.failures if each not in excuses), None):
            return _failed(failure)
        for failure, defect in excuses.items():
            # A wrong LSE or an overrun leaves the output judged.
            if failure.check != "lse" and not failure.overrun:
                return Outcome(Result.NOT_TRIED, f"it meets the ledger's {defect.name}")
        if verdict.out_of_memory:
            return Outcome(Result.NOT_TRIED, "it ran out of memory")
        return Outcome(Result.REFUSED if verdict.refusal else Result.WORKS, verdict.refusal or "")


def _failed(failure: Failure) -> Outcome:
    if fatal := {"crash": Result.CRASHES, "hang": Result.HANGS}.get(failure.check):
        return Outcome(fatal, failure.message)
    if failure.check == "error" and failure.origin != PROTOCOL:
        # The place tells the library's refusal from a slip in the adapter.
        place = (failure.origin or "").partition(" in ")[2]
        return Outcome(Result.RAISES, f"{failure.message} (in {place})")
    cause = failure.diagnosis.text if failure.diagnosis else failure.message
    return Outcome(Result.WRONG, f"{failure.check}: {cause}")
