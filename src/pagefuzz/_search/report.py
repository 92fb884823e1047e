"""What a backend's searches found and covered, and the verdict that follows from it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, Self

from msgspec import field
from msgspec.structs import asdict, replace

from pagefuzz._search.coverage import CLASSES
from pagefuzz._search.events import (
    Counts,
    Errored,
    Event,
    Finished,
    Found,
    ModelFacts,
    Note,
    Skipped,
    Started,
)
from pagefuzz._triage.finding import Finding

Status = Literal["error", "findings", "skipped", "inconclusive", "clean"]


class BackendReport(Counts, frozen=True, kw_only=True):
    backend: str
    skipped: str | None = None
    error: str | None = None
    version: str | None = None
    device: str | None = None
    graphs: Literal["cuda", "recorder"] | None = None
    out_of_reach: dict[str, str] = field(default_factory=dict)
    model: ModelFacts | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def after(self, event: Event) -> Self:
        match event:
            case Started():
                # What one search of the run cannot reach, another may.
                earlier = self.out_of_reach if self.device else event.out_of_reach
                kept = {what: why for what, why in event.out_of_reach.items() if what in earlier}
                return replace(self, skipped=None, **asdict(event) | {"out_of_reach": kept})
            case Counts():
                added = asdict(event).items()
                sums = {k: _sum(getattr(self, k), v) for k, v in added if v}
                largest = Counter(self.largest) | Counter(event.largest)
                return replace(self, **sums | {"largest": dict(largest)})
            case Finished():
                return replace(self, unfinished=self.unfinished - 1)
            case Found(findings):
                return replace(self, findings=list(findings))
            case Note(text) if text not in self.notes:
                return replace(self, notes=[*self.notes, text])
            # Another host may have run it.
            case Skipped(reason) if not self.device:
                return replace(self, skipped=reason)
            case Errored(message):
                return replace(self, error=self.error or message)
        return self

    @property
    def status(self) -> Status:
        if self.error:
            return "error"
        if self.findings:
            return "findings"
        if self.skipped:
            return "skipped"
        # One that was cut off may have been stuck in a hang, or shrinking a failure.
        is_enough = self.calls and self.scenarios >= self.min_scenarios and not self.unfinished
        return "clean" if is_enough else "inconclusive"

    def problem(self) -> str | None:
        """What is wrong with the run itself, whatever it found."""
        if self.status != "inconclusive":
            return self.error
        causes = self._unchecked()[1]
        if not self.calls:
            return f"nothing was checked ({causes or 'no time to run a scenario'})"
        if self.unfinished:
            return "the search was stopped before its end"
        return (
            f"only {self.scenarios:,} of the {self.min_scenarios:,} scenarios that a clean verdict "
            f"needs were checked ({causes or 'see the settings extra-time and min-scenarios'})"
        )

    def warnings(self) -> Iterator[str]:
        """Where a clean run says less than it seems to."""
        if self.status != "clean":
            return
        unchecked, causes = self._unchecked()
        if unchecked > self.scenarios:
            tried = unchecked + self.scenarios
            yield f"only {self.scenarios:,} of {tried:,} scenarios were checked ({causes})"
        for check in (name for name, made in self.opt_in_made.items() if not made):
            yield f"the check `{check}` was asked for, but could not be made on any scenario"

    def not_tested(self) -> str:
        """One line. It goes by what checked scenarios held, not by what was meant to be drawn."""
        if not self.calls:
            return "anything"
        gaps = dict.fromkeys(CLASSES, "in no checked scenario") | self.out_of_reach
        gaps = {what: why for what, why in gaps.items() if what not in self.covered}
        if not self.lse_calls:
            gaps["the LSE"] = "none was judged"
        gaps |= {f"steps that meet {name}": "known defects" for name in self.avoided}
        return gaps_text(gaps)

    def as_json(self) -> dict[str, Any]:
        verdict = {"backend": self.backend, "status": self.status, "not_tested": self.not_tested()}
        fields = asdict(self)
        del fields["out_of_reach"]
        fields["steered"] = fields.pop("avoided")
        return verdict | fields

    def _unchecked(self) -> tuple[int, str]:
        causes = {
            "refused by the adapter": sum(self.refused.values()),
            "lost all steps to avoid known defects": self.dropped,
            "with no call to judge": self.unjudged,
            "out of memory": self.out_of_memory,
        }
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        return sum(causes.values()), listed


def gaps_text(gaps: dict[str, str]) -> str:
    """What was not tested, grouped by why."""
    return "; ".join(
        f"{', '.join(what for what in gaps if gaps[what] == why)} ({why})"
        for why in dict.fromkeys(gaps.values())
    )


def _sum(total: Any, more: Any) -> Any:
    if isinstance(more, dict):
        return total | {key: total.get(key, 0) + count for key, count in more.items()}
    return max(total, more) if isinstance(more, float) else total + more
