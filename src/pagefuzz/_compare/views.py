"""Two workers as one, so that the search and the shrinker see only how they differ."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as with_fields

from pagefuzz._triage.signature import follows_from
from pagefuzz._verdict import NO_ANSWER_CHECKS, OPT_IN_CHECKS, Explain, Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._geometry import call_count


def is_unshared(failure: Failure, other: Verdict, scenario: Scenario) -> bool:
    """Whether the other backend is known to be right where this one failed."""

    def is_alike(theirs: Failure) -> bool:
        if failure.overrun or theirs.overrun:
            return bool(failure.overrun and theirs.overrun)
        place = (failure.check, failure.step, failure.layer)
        is_same = place == (theirs.check, theirs.step, theirs.layer)
        # A wrong answer in place of an exception is no fix, and the reverse is no break.
        is_there = failure.step in (None, theirs.step) and failure.layer in (None, theirs.layer)
        is_same |= is_there and failure.check in NO_ANSWER_CHECKS and theirs.check == "output"
        # An opt-in check is made only after right answers.
        return is_same or follows_from(theirs, failure) or failure.check in OPT_IN_CHECKS

    # A run that ended early says nothing of the calls that it did not judge.
    is_whole = other.calls == call_count(scenario)
    return other.checked and is_whole and not any(map(is_alike, other.failures))


class View:
    """`own` as a `Worker`, with only the failures that `other` lacks."""

    def __init__(self, own: Worker, other: Worker, common: Supports) -> None:
        self.own, self.other = own, other
        self.info = replace(own.info, supports=common)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None:
        self.own.keep_warm_ups_off(is_off_limits)
        self.other.keep_warm_ups_off(is_off_limits)

    def run(
        self, scenario: Scenario, explain: Explain = False, timeout: float | None = None
    ) -> Verdict:
        verdict = self.own.run(scenario, explain, timeout)
        if not verdict.failures:
            return verdict
        other = self.other.run(scenario, False, timeout)
        if kept := tuple(each for each in verdict.failures if is_unshared(each, other, scenario)):
            return with_fields(verdict, failures=kept)
        # It did fail, so to the shrinker it is no pass.
        return Verdict(refusal="it does not tell the two backends apart")


class Pair(View):
    """The new backend to a search. `judge` makes one verdict of the old one's and its own."""

    def __init__(
        self,
        old: Worker,
        new: Worker,
        common: Supports,
        judge: Callable[[Scenario, Verdict, Verdict], Verdict],
    ) -> None:
        super().__init__(new, old, common)
        self._judge = judge
        # Scenarios are drawn for the slower device, and for the memory that both must fit in.
        device = "cpu" if "cpu" in (old.info.device, new.info.device) else new.info.device
        free_bytes = min(old.info.free_bytes, new.info.free_bytes) // 2
        self.info = replace(self.info, device=device, free_bytes=free_bytes)

    @property
    def setup_seconds(self) -> float:
        return self.own.setup_seconds + self.other.setup_seconds

    def is_ready_for(self, scenario: Scenario) -> bool:
        return all([self.other.is_ready_for(scenario), self.own.is_ready_for(scenario)])

    def submit(self, scenario: Scenario) -> None:
        self._submitted = scenario
        self.other.submit(scenario)
        self.own.submit(scenario)

    def collect(self) -> Verdict:
        return self._judge(self._submitted, self.other.collect(), self.own.collect())
