"""What a self-test measured. `--json` writes these as they are."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import median
from typing import Literal, Self

import msgspec

from pagefuzz._selftest.planted._catalog import Planted, Threshold
from pagefuzz._triage.finding import Finding
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.scenario import Scenario, Step


class Size(msgspec.Struct, frozen=True, kw_only=True):
    """Steps in all, and the most rows (padding included), queries and keys of any."""

    steps: int
    rows: int
    q_len: int
    kv_len: int

    @classmethod
    def of(cls, scenarios: Iterable[Scenario]) -> Self:
        steps = [step for scenario in scenarios for step in scenario.steps]
        return cls(
            steps=len(steps),
            rows=max(len(step.rows) for step in steps),
            q_len=max(map(_most_queries, steps)),
            kv_len=max(row.kv_len for step in steps for row in step.rows),
        )

    def is_at(self, threshold: Threshold) -> bool:
        limits = asdict(threshold).items()
        return all(limit is None or getattr(self, name) <= limit for name, limit in limits)


def _most_queries(step: Step) -> int:
    """A graph runs the code for its bucket's longest query, whatever its rows have."""
    return step.bucket.max_q_len if step.bucket else max(row.q_len for row in step.rows)


class Catch(msgspec.Struct, kw_only=True):
    """A finding, judged by what is known of the backend."""

    failure: Failure
    size: Size
    at_threshold: bool
    diagnosis: Literal["right", "wrong", "none"]
    shrink_seconds: float
    # With these two, the case can be saved and replayed.
    scenario: Scenario
    preceded_by: tuple[Scenario, ...]

    @classmethod
    def of(cls, finding: Finding, planted: Planted) -> Self:
        fixture = finding.fixture
        assert fixture.failure is not None
        size = Size.of(fixture.scenarios)
        return cls(
            failure=fixture.failure,
            size=size,
            at_threshold=size.is_at(planted.threshold),
            diagnosis=_judged(fixture.failure.diagnosis, planted),
            shrink_seconds=finding.shrink_seconds,
            scenario=fixture.scenario,
            preceded_by=fixture.preceded_by,
        )


def _judged(diagnosis: Diagnosis | None, planted: Planted) -> Literal["right", "wrong", "none"]:
    if diagnosis is None:
        return "none"
    return "right" if diagnosis.kind in planted.kinds else "wrong"


class SeedRun(msgspec.Struct, kw_only=True):
    """One seed. Time and scenarios run until the first failure, if there was one."""

    seed: int
    seconds: float
    scenarios: int
    worst_ratio: float
    catch: Catch | None = None
    error: str | None = None


class GridRun(msgspec.Struct, kw_only=True):
    """The baseline stops at its first failure."""

    cases: int
    failure: str | None = None


class Measured(msgspec.Struct, kw_only=True):
    backend: Planted
    skipped: str | None = None
    searches: list[SeedRun] = []
    baseline: GridRun | None = None


class Totals(msgspec.Struct, kw_only=True):
    """Medians and the worst time are over the searches that found their fault."""

    faults: int
    skipped: int
    errors: int
    searches: int
    found: int
    median_seconds: float | None
    worst_seconds: float | None
    median_rows: float | None
    median_steps: float | None
    at_threshold: int
    diagnoses_right: int
    diagnoses_wrong: int
    baseline_found: int
    # Less those that take no case of the grid, as an indexer does not.
    baseline_faults: int
    correct_backends: int
    correct_scenarios: int
    alarms: int

    @classmethod
    def of(cls, outcomes: Sequence[Measured]) -> Self:
        ran = [outcome for outcome in outcomes if outcome.searches]
        faults = [outcome for outcome in ran if outcome.backend.family]
        on_faults = [search for outcome in faults for search in outcome.searches]
        on_correct = [s for outcome in ran if not outcome.backend.family for s in outcome.searches]
        catches = [search.catch for search in on_faults if search.catch]
        seconds = [search.seconds for search in on_faults if search.catch]
        return cls(
            faults=len(faults),
            skipped=sum(bool(outcome.skipped) for outcome in outcomes),
            errors=sum(bool(search.error) for search in (*on_faults, *on_correct)),
            searches=len(on_faults),
            found=len(catches),
            median_seconds=_median(seconds),
            worst_seconds=max(seconds, default=None),
            median_rows=_median([catch.size.rows for catch in catches]),
            median_steps=_median([catch.size.steps for catch in catches]),
            at_threshold=sum(catch.at_threshold for catch in catches),
            diagnoses_right=sum(catch.diagnosis == "right" for catch in catches),
            diagnoses_wrong=sum(catch.diagnosis == "wrong" for catch in catches),
            baseline_found=sum(bool(each.baseline and each.baseline.failure) for each in faults),
            baseline_faults=sum(not x.baseline or x.baseline.cases > 0 for x in faults),
            correct_backends=len(ran) - len(faults),
            correct_scenarios=sum(search.scenarios for search in on_correct),
            alarms=sum(search.catch is not None for search in on_correct),
        )

    @property
    def passed(self) -> bool:
        return self.found == self.searches and not self.diagnoses_wrong and not self.alarms


def _median(values: Sequence[float]) -> float | None:
    return median(values) if values else None
