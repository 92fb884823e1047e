"""A run as one page that needs nothing else: no scripts, fonts or images."""

from collections import Counter
from collections.abc import Sequence

from pagefuzz._report.html.backend import backend_section, status_badge
from pagefuzz._report.html.finding import finding_section
from pagefuzz._report.html.markup import Html, tag
from pagefuzz._report.html.style import STYLE
from pagefuzz._report.text import plural
from pagefuzz._search.report import BackendReport

_HEAD = Html(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(reports: Sequence[BackendReport], seed: int) -> str:
    findings = [finding for report in reports for finding in report.findings]
    headline = _headline(reports, len(findings))
    checked = plural(sum(report.scenarios for report in reports), "scenario")
    numbered = list(enumerate(reports, 1))
    index = (
        tag("li", tag("a", report.backend, href=f"#backend-{number}"), " ", status_badge(report))
        for number, report in numbered
    )
    body = [
        tag("h1", f"pagefuzz: {headline}"),
        tag("p.facts", f"Seed {seed} · {checked} checked"),
        tag("ul.index", index),
        tag("h2", "Findings") if findings else None,
        (finding_section(finding, number) for number, finding in enumerate(findings, 1)),
        tag("h2", "Backends"),
        (backend_section(report, number) for number, report in numbered),
    ]
    head = tag("head", _HEAD, tag("title", f"pagefuzz: {headline}"), tag("style", Html(STYLE)))
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('main', body)), lang='en')}\n"


def _headline(reports: Sequence[BackendReport], findings: int) -> str:
    """Only a run with a clean search, and no other verdict, is called clean."""
    statuses = Counter(report.status for report in reports)
    parts = [
        plural(findings, "finding") * bool(findings),
        plural(statuses["error"], "error") * bool(statuses["error"]),
        f"{statuses['inconclusive']:,} inconclusive" * bool(statuses["inconclusive"]),
    ]
    return ", ".join(filter(None, parts)) or (
        "clean" if statuses["clean"] else "nothing was checked"
    )
