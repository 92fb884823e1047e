"""A run as one page that needs nothing else: no scripts, fonts or images."""

from collections import Counter
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from pagefuzz._report import folding, history, text
from pagefuzz._report.html import grids
from pagefuzz._report.html.pages import PageTables
from pagefuzz._search.report import BackendReport
from pagefuzz.scenario import _geometry

_LONGEST_TEXT = 6000


def render(reports: Sequence[BackendReport], seed: int) -> str:
    templates = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.tests["left_out"] = lambda indices: isinstance(indices, range)
    templates.filters["commas"] = "{:,}".format
    templates.globals.update(folding=folding, history=history, text=text, geometry=_geometry)
    templates.globals.update(grids=grids, PageTables=PageTables)
    findings = [finding for report in reports for finding in report.findings]
    return templates.get_template("page.html").render(
        reports=reports, findings=findings, seed=seed, headline=_headline(reports, len(findings))
    )


def _shown(value: object) -> object:
    """Text from adapters and fixtures may be of any length, and need not be valid Unicode."""
    if type(value) is not str:
        return value
    if len(value) > _LONGEST_TEXT:
        value = f"{value[: _LONGEST_TEXT // 2]}\n[…]\n{value[-_LONGEST_TEXT // 2 :]}"
    return text.printable(value)


def _headline(reports: Sequence[BackendReport], findings: int) -> str:
    """Only a run with a clean search, and no other verdict, is called clean."""
    statuses = Counter(report.status for report in reports)
    parts = [
        text.plural(findings, "finding") * bool(findings),
        text.plural(statuses["error"], "error") * bool(statuses["error"]),
        f"{statuses['inconclusive']:,} inconclusive" * bool(statuses["inconclusive"]),
    ]
    otherwise = "clean" if statuses["clean"] else "nothing was checked"
    return ", ".join(filter(None, parts)) or otherwise
