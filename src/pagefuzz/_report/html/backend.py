"""What a run did with one backend: what it covered, and what it left out."""

from collections.abc import Mapping

from pagefuzz._report.html.markup import Content, Html, tag
from pagefuzz._report.text import details, status_of, tallies_of
from pagefuzz._search.report import BackendReport

_MOST_REASONS = 20


def status_badge(report: BackendReport) -> Html:
    status = status_of(report)
    tone = {"clean": "good", "skipped": "idle"}.get(status, "bad")
    return tag(f"span.badge.{tone}", status)


def backend_section(report: BackendReport, number: int) -> Html:
    name = " ".join(filter(None, (report.backend, report.version)))
    problem = report.problem()
    # The tallies get tables of their own, and the problem a box.
    lines = list(details(report, tallies=False))[bool(problem) :]
    tallies = [
        _tally(heading.capitalize(), counts, report.scenarios * (counts is report.covered))
        for heading, (counts, _) in tallies_of(report).items()
    ]
    lines = [f"skipped, {report.skipped}"] if report.skipped else lines
    return tag(
        "article",
        tag("h3", name, f" on {report.device}" * bool(report.device), " ", status_badge(report)),
        tag("pre.problem", problem) if problem else None,
        tag("ul.evidence", (tag("li", line) for line in lines)),
        tag("div.tallies", tallies),
        id=f"backend-{number}",
    )


def _tally(heading: str, counts: Mapping[str, int], total: int = 0) -> Content:
    """With a total, each count is drawn as a share of it."""
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    if len(ranked) > _MOST_REASONS and not total:
        ranked, rest = ranked[:_MOST_REASONS], ranked[_MOST_REASONS:]
        ranked.append((f"and {len(rest):,} more", sum(count for _, count in rest)))
    rows = [
        tag(
            "tr",
            tag("td", name),
            tag("td.bar", tag("i", style=f"width:{min(1, count / total):.1%}")) if total else None,
            tag("td.count", f"{count:,}"),
        )
        for name, count in ranked
    ]
    unit = tag("small", f" of {total:,} scenarios") if total else None
    return tag("div", tag("h4", heading, unit), tag("table.tally", rows))
