"""What a search tells as it goes. Events cross pipes and hosts, so they are plain data."""

from typing import Literal, TypeAlias

import msgspec

from pagefuzz._triage.finding import Finding


class _Event(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    pass


class KnownRisk(msgspec.Struct, frozen=True):
    """A ledger entry that a model can meet, with the conditions that are left to the batch."""

    id: str
    summary: str
    when: tuple[str, ...]

    def __str__(self) -> str:
        return self.id + f" if {' and '.join(self.when)}" * bool(self.when)


class ModelFacts(msgspec.Struct, frozen=True):
    """What is known of a backend and the user's model, before any search."""

    known_defects: tuple[KnownRisk, ...]
    # What the backend leaves to another kernel.
    limits: tuple[str, ...]


class Started(_Event, frozen=True, kw_only=True):
    """The backend has loaded."""

    version: str | None
    device: str
    graphs: Literal["cuda", "recorder"] | None
    # What this search cannot reach, and why.
    out_of_reach: dict[str, str]
    model: ModelFacts | None = None


class Counts(_Event, frozen=True, kw_only=True):
    """What to add to the backend's totals. Of the two floats, the largest counts."""

    seconds: float = 0.0
    worst_ratio: float = 0.0
    # Searches that were due to run. Each `Finished` takes one off.
    unfinished: int = 0
    # How many must be checked for a clean verdict, and how many were.
    min_scenarios: int = 0
    scenarios: int = 0
    calls: int = 0
    lse_calls: int = 0
    out_of_memory: int = 0
    # Drawn, but every step met a known defect and was taken out.
    dropped: int = 0
    # Run, but no call was left to judge.
    unjudged: int = 0
    covered: dict[str, int] = msgspec.field(default_factory=dict)
    # Along each axis, the most in a scenario with every call judged. Here too the largest counts.
    largest: dict[str, int] = msgspec.field(default_factory=dict)
    refused: dict[str, int] = msgspec.field(default_factory=dict)
    # By known defect: scenarios that lost steps, and failures that were that defect.
    avoided: dict[str, int] = msgspec.field(default_factory=dict)
    excused: dict[str, int] = msgspec.field(default_factory=dict)
    # Opt-in checks that passed, by how each ended; and by check, how often it was made.
    opt_in: dict[str, int] = msgspec.field(default_factory=dict)
    opt_in_made: dict[str, int] = msgspec.field(default_factory=dict)


class Found(_Event, frozen=True):
    """All of the search's findings. A later failure may shrink or replace an earlier one."""

    findings: tuple[Finding, ...]


class Note(_Event, frozen=True):
    text: str


class Busy(_Event, frozen=True):
    """For a progress line."""

    activity: str


class Finished(_Event, frozen=True):
    """The search ran to its end, or was skipped."""


class Skipped(_Event, frozen=True):
    reason: str


class Errored(_Event, frozen=True):
    message: str


Event: TypeAlias = Started | Counts | Found | Note | Busy | Finished | Skipped | Errored
