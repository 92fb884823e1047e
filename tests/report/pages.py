"""Renders reports, and reads a page back as a tree."""

from xml.etree import ElementTree

from pagefuzz._report.html import render
from pagefuzz._search.report import BackendReport
from pagefuzz._store.fixture import Fixture
from pagefuzz._triage.finding import Finding


def report_of(case, failure, backend="tiled", path="regressions/a.json", **fields):
    fixture = Fixture(format=1, backend=backend, scenario=case, failure=failure, **fields)
    return BackendReport(backend=backend, findings=[Finding(path=path, fixture=fixture)])


def body_of(*reports):
    """An XML parser also checks that every element is closed."""
    page = render(reports, seed=7)
    return ElementTree.fromstring(page[page.index("<body>") : page.index("</html>")])


def text_of(element):
    return "".join(element.itertext())


def having(element, *classes):
    return [each for each in element.iter() if set(classes) <= set(each.get("class", "").split())]


def texts(element, *classes):
    return [each.text for each in having(element, *classes)]
