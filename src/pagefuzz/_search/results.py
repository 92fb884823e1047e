"""What a search found and covered. `--json` writes these as they are."""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from pagefuzz._triage.finding import Finding
from pagefuzz._verdict import Verdict
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import context_limit


class BackendReport(msgspec.Struct, kw_only=True):
    backend: str
    skipped: str | None = None
    error: str | None = None
    version: str | None = None
    device: str | None = None
    graphs: Literal["cuda", "recorder"] | None = None
    seconds: float = 0.0
    scenarios: int = 0
    calls: int = 0
    lse_calls: int = 0
    worst_ratio: float = 0.0
    out_of_memory: int = 0
    # Drawn, but left with no step by the steering.
    dropped: int = 0
    covered: dict[str, int] = {}
    refused: dict[str, int] = {}
    steered: dict[str, int] = {}
    excused: dict[str, int] = {}
    opt_in: dict[str, int] = {}
    # For each opt-in check that was asked for, how often it was made.
    opt_in_made: dict[str, int] = {}
    notes: list[str] = []
    findings: list[Finding] = []

    def add(self, scenario: Scenario, classes: Iterable[str], verdict: Verdict) -> None:
        if verdict.out_of_memory and not self.out_of_memory:
            rows = max(len(step.rows) for step in scenario.steps)
            size = f"rows: {rows:,}; context: {context_limit(scenario):,}"
            self.notes.append(f"the first to run out of memory ({size}): {verdict.shortage}")
        self.out_of_memory += verdict.out_of_memory
        if verdict.refusal:
            count(self.refused, verdict.refusal)
        if verdict.opt_in:
            count(self.opt_in, verdict.opt_in)
        failed = {failure.check for failure in verdict.failures}
        if scenario.opt_in and (verdict.opt_in or scenario.opt_in in failed):
            count(self.opt_in_made, scenario.opt_in)
        if verdict.checked:
            self.scenarios += 1
            self.calls += verdict.calls
            self.lse_calls += verdict.lse_calls
            for name in classes:
                count(self.covered, name)
        if not verdict.failures:
            self.worst_ratio = max(self.worst_ratio, verdict.worst_ratio)

    def problem(self) -> str | None:
        """Why this is no clean run even if it has no finding."""
        if self.error or self.skipped or self.scenarios or self.findings:
            return self.error
        return f"nothing was checked ({self._unchecked()[1] or 'no time to run a scenario'})"

    def warnings(self) -> Iterator[str]:
        """Where a clean run says less than it seems to."""
        if self.findings or not self.scenarios:
            return
        unchecked, causes = self._unchecked()
        if unchecked > self.scenarios:
            tried = unchecked + self.scenarios
            yield f"only {self.scenarios:,} of {tried:,} scenarios were checked ({causes})"
        for check in (name for name, made in self.opt_in_made.items() if not made):
            yield f"the check `{check}` was asked for, but could not be made on any scenario"

    def _unchecked(self) -> tuple[int, str]:
        causes = {
            "refused by the adapter": sum(self.refused.values()),
            "steered round known defects": self.dropped,
            "out of memory": self.out_of_memory,
        }
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        return sum(causes.values()), listed


def headlines(report: BackendReport) -> list[tuple[str, str | None]]:
    """Changes when there is something new to tell about the findings other than a duplicate."""
    return [(finding.path, finding.advice) for finding in report.findings]


def count(tally: dict[str, int], key: str, amount: int = 1) -> None:
    tally[key] = tally.get(key, 0) + amount
