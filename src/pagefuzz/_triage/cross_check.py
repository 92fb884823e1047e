"""Keeps a shrunk case's diagnosis only if other data bears it out."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec.structs import replace as with_fields

from pagefuzz._diagnosis.consensus import consensus
from pagefuzz._shrink.trial import Untestable, outgrows
from pagefuzz._triage.case import Case
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import more_heads, more_keys
from pagefuzz.scenario._geometry import context_limit
from pagefuzz.scenario._repair import repair

# (queries, values, seed). Plain queries spread their weight, so they show where a part ends.
_OTHER_DATA = [(queries, "dense", seed) for seed in range(1, 5) for queries in ("aimed", "plain")]
_FEW_STYLES = 3
# A case of no more keys than this may be given more, for the sake of its diagnosis.
_FEW_KEYS = 256


@dataclass(frozen=True)
class CrossCheck:
    supports: Supports
    may_run: Callable[[Scenario], bool]
    # A scenario's failure with its diagnosis, after those earlier scenarios.
    run: Callable[[Sequence[Scenario], Scenario], Failure | None]
    # For all the data that one case is tried on.
    seconds: float
    # Whether the failure met the condition of a known defect.
    is_near_known: bool

    def diagnosed(self, case: Case) -> Case:
        """So small a case may fit a guess by chance, or several. Other data tells."""
        if case.failure.check not in ("output", "lse") or case.intermittent:
            return case
        agreed = self._agreed(case, judged=case)
        diagnosis = agreed and agreed.failure.diagnosis
        if diagnosis and "also the answer for no " in diagnosis.text:
            # An option that is ignored, or an edge that is off by one: a third key tells.
            agreed = self._with_more_keys(case, 2, "option_ignored") or agreed
        elif not diagnosis and case.failure.is_slight:
            # What sums lose grows with the number of keys.
            agreed = self._with_more_keys(case, 4 * _FEW_KEYS, "lost_precision")
        return agreed or replace(case, failure=with_fields(case.failure, diagnosis=None))

    def _agreed(self, case: Case, judged: Case) -> Case | None:
        for variant in (case, *self._with_more_heads(case)):
            cases = list(self._on_other_data(variant, judged.scenario))
            if variant is judged:
                # Spiky values are hard to tell apart, so their case is the last choice.
                cases.insert(0 if case.scenario.data.values == "dense" else len(cases), case)
            if (chosen := consensus([each.failure.diagnosis for each in cases])) is not None:
                return cases[chosen]
        return None

    def _with_more_keys(self, case: Case, count: int, kind: str) -> Case | None:
        """Only if it is diagnosed as that `kind`, since a longer row may meet another fault."""
        keys = context_limit(case.scenario)
        count = min(count, (self.supports.max_kv_len or keys + count) - keys)
        # A known defect is told by the diagnosis of its smallest case.
        if case.preceded_by or self.is_near_known or keys > _FEW_KEYS or count < 1:
            return None
        longer = repair(more_keys(case.scenario, count), self.supports)
        if not self.may_run(longer):
            return None
        agreed = self._agreed(replace(case, scenario=longer), judged=case)
        diagnosis = agreed and agreed.failure.diagnosis
        return agreed if diagnosis and diagnosis.kind == kind else None

    def _with_more_heads(self, case: Case) -> Iterator[Case]:
        """Each head is another sample of what the kernel did, and adds no row or key."""
        originals = (*case.preceded_by, case.scenario)
        *earlier, last = wider = [*map(more_heads, originals)]
        fits = not any(map(outgrows, wider, originals))
        if last != case.scenario and fits and all(map(self.may_run, wider)):
            yield replace(case, scenario=last, preceded_by=tuple(earlier))

    def _on_other_data(self, case: Case, judged: Scenario) -> Iterator[Case]:
        styles = _OTHER_DATA[: _FEW_STYLES if case.preceded_by else None]
        deadline = time.monotonic() + self.seconds
        for queries, values, seed in styles:
            data = with_fields(case.scenario.data, queries=queries, values=values, seed=seed)
            other = with_fields(case.scenario, data=data)
            if other == judged or time.monotonic() > deadline:
                continue
            with suppress(Untestable):
                failure = self.run(case.preceded_by, other)
                if failure and failure.is_as_large_as(case.failure):
                    yield replace(case, scenario=other, failure=failure)
