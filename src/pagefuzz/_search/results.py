"""What a search found and covered. `--json` writes these as they are."""

from typing import Literal

import msgspec

from pagefuzz._store.fixture import Fixture


class Finding(msgspec.Struct, kw_only=True):
    path: str
    fixture: Fixture
    # Holds of the shrunk case, and of any larger one with the same features.
    condition: tuple[str, ...] = ()
    duplicates: int = 0
    found_after_seconds: float = 0.0
    found_after_scenarios: int = 0
    shrink_seconds: float = 0.0
    advice: str | None = None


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
    covered: dict[str, int] = {}
    refused: dict[str, int] = {}
    steered: dict[str, int] = {}
    opt_in: dict[str, int] = {}
    notes: list[str] = []
    findings: list[Finding] = []

    def problem(self) -> str | None:
        """Why this is no clean run even if it has no finding."""
        if self.error or self.skipped or self.scenarios or self.findings:
            return self.error
        causes = {
            "refused by the adapter": sum(self.refused.values()),
            "steered round known defects": sum(self.steered.values()),
            "out of memory": self.out_of_memory,
        }
        listed = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
        return f"nothing was checked ({listed or 'no time to run a scenario'})"


def headlines(report: BackendReport) -> list[tuple[str, str | None]]:
    """Changes when there is something new to tell about the findings other than a duplicate."""
    return [(finding.path, finding.advice) for finding in report.findings]


def count(tally: dict[str, int], key: str, amount: int = 1) -> None:
    tally[key] = tally.get(key, 0) + amount
