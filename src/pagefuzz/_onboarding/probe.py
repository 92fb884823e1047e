"""When a backend raises on plain shapes, finds the shapes it takes and says how to declare them.

A limit raises on shapes outside it and on none inside. An error that also comes from inside is a
bug, so no shape is left out on its account.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice, product
from typing import Any

import msgspec

from pagefuzz._onboarding.plain import (
    EXAMPLES,
    LIMITS,
    NAMED_AXES,
    UNLIKE_Q_LENS,
    Case,
    Limit,
    plain_case,
    scenario_of,
)
from pagefuzz._shrink.trial import OutOfTime
from pagefuzz._triage.runner import Runner
from pagefuzz._triage.signature import error_site
from pagefuzz._verdict import FATAL_CHECKS, Verdict
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._supports import admits, refusal
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios

_HEAD_DIMS = (
    4,
    8,
    16,
    18,
    20,
    24,
    32,
    33,
    40,
    48,
    64,
    72,
    80,
    96,
    112,
    128,
    160,
    192,
    256,
    288,
    320,
    512,
)
_SIZES = {
    "head_dim": _HEAD_DIMS,
    "page_size": (1, 2, 3, 4, 5, 8, 16, 24, 32, 48, 64, 128, 256, 512),
    "group": (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 40),
    "topk": (1, 3, 4, 32, 64, 100, 128, 256, 512, 1024, 2048, 4096),
}
# One check may test several sizes at once, so the usual ones are also tried together.
_USUAL = {
    "group": (1, 4, 8),
    "head_dim": (64, 128, 256, 32, 96),
    "page_size": (16, 32, 64, 128, 256, 1),
}
_BATCHES = (((1, 5),), ((1, 300), (1, 70)), ((4, 4),))
# A field, the value that turns a feature off, and plain cases that must all raise for that.
_SWITCHES: dict[str, tuple[bool, list[Case]]] = {
    "uniform_q_len": (True, UNLIKE_Q_LENS),
    "strided_q": (False, [{"fused_qkv": True, "lengths": ((1, 5), (1, 3))}]),
    **{option.switch: (False, cases) for option, cases in EXAMPLES.items()},
}
_TRIAL_SCENARIOS = 40
# A backend that compiles for each shape could take an hour.
_MOST_SECONDS = 60.0


class Probe:
    def __init__(
        self, worker: Runner, supports: Supports, allowed: Callable[[Scenario], bool]
    ) -> None:
        self.worker, self.supports, self.allowed = worker, supports, allowed
        self._verdicts: dict[bytes, Verdict | None] = {}
        self._bugs: set[str] = set()
        self._deadline = math.inf

    def runs_anything(self) -> bool:
        return self._case_that_runs() is not None

    @cached_property
    def declaration(self) -> dict[str, Any] | None:
        """Arguments for `supports` that leave out what raised; None if it cannot tell."""
        self._deadline = time.monotonic() + _MOST_SECONDS
        try:
            return self._declaration()
        except OutOfTime:
            return None
        finally:
            self._deadline = math.inf

    def _declaration(self) -> dict[str, Any] | None:
        # To keep a backend to the shapes on which it is wrong would mend nothing.
        base = self._case_that_runs(_is_answered_rightly)
        if base is None:
            return None
        while True:
            self._narrowed, self._limits, found = self.supports, set[str](), {}
            for field, value in self._narrowings(base):
                found[field] = value
                self._narrowed = dataclasses.replace(self._narrowed, **{field: value})
            bug = self._limit_raised_from_inside() if found else None
            if bug is None:
                return found
            self._bugs.add(bug)

    def _run(self, scenario: Scenario) -> Verdict | None:
        if refusal(self.supports, scenario) or not self.allowed(scenario):
            return None
        if time.monotonic() > self._deadline:
            raise OutOfTime
        verdict = self.worker.run(scenario)
        return verdict if verdict.checked else None

    def _verdict(self, case: Case) -> Verdict | None:
        """None if it could not be tried."""
        scenario = scenario_of(**case)
        if (key := msgspec.json.encode(scenario)) not in self._verdicts:
            self._verdicts[key] = self._run(scenario)
        return self._verdicts[key]

    def _choices(self) -> dict[str, Sequence[Any]]:
        supports = self.supports
        choices = {axis: getattr(supports, f"{axis}s") for axis in NAMED_AXES}
        for axis, sizes in _SIZES.items():
            declared = getattr(supports, f"{axis}s")
            listed = declared if isinstance(declared, tuple) and len(declared) < 32 else sizes
            choices[axis] = [size for size in listed if admits(declared, size)]
        return {axis: x for axis, x in choices.items() if axis != "topk" or supports.indexer}

    def _case_that_runs(self, suits: Callable[[Verdict], bool] = lambda _: True) -> Case | None:
        """Changes one thing at a time. A new error means that an earlier check was passed."""
        first = plain_case(self.supports, 2, plain_case(self.supports)["group"])
        choices = {**self._choices(), "lengths": _BATCHES, "kv_heads": (1, 8)}
        starts, sites = [first], set[str]()
        usual = {**_USUAL, "dtype": choices["dtype"]}
        changes = [{axis: value} for axis, values in choices.items() for value in values]
        alone = (start | change for start in starts for change in [{}, *changes])
        together = (
            first | dict(zip(usual, each, strict=True)) for each in product(*usual.values())
        )
        for case in chain(alone, together):
            if verdict := self._verdict(case):
                site = _raised(verdict)
                if site is None and suits(verdict):
                    return case
                if _is_fatal(verdict):
                    break
                # Errors that differ every time would never end this.
                if site and site not in sites and len(sites) < len(choices):
                    sites.add(site)
                    starts.append(case)
        return None

    def _is_refused(self, case: Case) -> bool | None:
        """None if it could not be tried. A wrong answer counts as taken: that is a finding."""
        verdict = None if refusal(self._narrowed, scenario_of(**case)) else self._verdict(case)
        if verdict is None:
            return None
        site = _raised(verdict)
        if site is None or site in self._bugs:
            return False
        self._limits.add(site)
        return True

    def _narrowings(self, base: Case) -> Iterator[tuple[str, Any]]:
        """Each is applied before the next is tried, so that one limit narrows one field."""
        for axis, values in self._choices().items():
            own = base[axis]
            refused = {each: self._is_refused(base | {axis: each}) for each in values}
            if any(refused.values()):
                taken = [each for each, outcome in refused.items() if outcome is False]
                yield f"{axis}s", taken if own in taken else [own, *taken]
        for field, limit in LIMITS.items():
            most = getattr(self.supports, field) or limit.ladder[-1]
            ladder = sorted({min(size, most) for size in limit.ladder})
            if largest := _last_taken(ladder, partial(self._refuses_size, base, limit)):
                yield field, largest
        for field, (value, changes) in _SWITCHES.items():
            is_vital = field == "sparse" and self.supports.indexer
            if not is_vital and all(self._is_refused(base | change) for change in changes):
                yield field, value
        yield from self._padding(base)

    def _refuses_size(self, base: Case, limit: Limit, size: int) -> bool | None:
        case = base | limit.cases(size)[0]
        refused = self._is_refused(case)
        # What crashed or hung at one size is not tried at a larger one.
        return None if refused is False and _is_fatal(self._verdict(case)) else refused

    def _padding(self, base: Case) -> Iterator[tuple[str, Any]]:
        def refuses(q_len: int, kv_len: int) -> bool:
            return bool(self._is_refused(base | {"padding": ((q_len, kv_len),)}))

        q_len = base["lengths"][0][0]
        contexts = {"no_context": 0, "dummy_page": q_len}
        refused = {kind for kind, kv_len in contexts.items() if refuses(q_len, kv_len)}
        # A row with no queries is always of one of the other kinds too.
        others = [kv_len for kind, kv_len in contexts.items() if kind not in refused]
        if not others or any(refuses(0, kv_len) for kv_len in others):
            refused.add("no_queries")
        if refused:
            yield "padding", [kind for kind in self.supports.padding if kind not in refused]

    def _limit_raised_from_inside(self) -> str | None:
        """Tries the declaration on a few scenarios, drawn as the search would draw them."""
        drawn = seeded_scenarios("probe", self._narrowed, BUDGETS[self.worker.info.device])
        for scenario in islice(drawn, _TRIAL_SCENARIOS):
            verdict = self._run(scenario)
            if verdict and (site := _raised(verdict)) and site in self._limits:
                return site
            if _is_fatal(verdict):
                break
        return None


def _raised(verdict: Verdict) -> str | None:
    return next((error_site(each) for each in verdict.failures if each.check == "error"), None)


def _is_answered_rightly(verdict: Verdict) -> bool:
    return all(each.check == "lse" or each.overrun for each in verdict.failures)


def _is_fatal(verdict: Verdict | None) -> bool:
    return verdict is not None and any(each.check in FATAL_CHECKS for each in verdict.failures)


def _last_taken(ladder: Sequence[int], is_refused: Callable[[int], bool | None]) -> int | None:
    """The size just below the first that is refused, if all larger sizes are refused too."""
    taken = 0
    for index, size in enumerate(ladder):
        refused = is_refused(size)
        if refused is False:
            taken = size
            continue
        if not refused or not taken or False in map(is_refused, ladder[index + 1 :]):
            return None
        while size - taken > 1:
            middle = (taken + size) // 2
            taken, size = (taken, middle) if is_refused(middle) else (middle, size)
        return taken
    return None


def as_advice(declaration: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in declaration.items())
    return (
        "It raises on some plain shapes. If it is meant to take them, that is a bug. If not,\n"
        "import pagefuzz and put this line above the adapter and its other decorators:\n"
        f"@pagefuzz.supports({arguments})"
    )
