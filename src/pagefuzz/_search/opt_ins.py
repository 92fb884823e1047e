"""Deals the opt-in checks that were asked for out to the scenarios."""

from collections.abc import Collection
from itertools import cycle
from typing import get_args

from msgspec.structs import replace

from pagefuzz.scenario import Scenario
from pagefuzz.scenario._types import Flaw, OptInCheck


class OptIns:
    def __init__(self, checks: Collection[OptInCheck]) -> None:
        self._checks, self._flaws = cycle(sorted(set(checks))), cycle(get_args(Flaw))

    def added_to(self, scenario: Scenario) -> Scenario:
        check = None if scenario.opt_in or scenario.is_indexer else next(self._checks, None)
        if check != "invalid":
            return replace(scenario, opt_in=check) if check else scenario
        eager = tuple(replace(step, bucket=None) for step in scenario.steps)
        return replace(scenario, steps=eager, opt_in=check, flaw=next(self._flaws))
