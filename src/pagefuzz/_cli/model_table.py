"""The table that ends a search of one model on several backends."""

from collections.abc import Sequence

from pagefuzz._cli.backend_tables import table_text
from pagefuzz._report.text import plural, status_of
from pagefuzz._search.model import NOT_TAKEN
from pagefuzz._search.report import BackendReport


def model_table(reports: Sequence[BackendReport]) -> str:
    here = [each for each in reports if not each.skipped or each.skipped.startswith(NOT_TAKEN)]
    rows = [(each.backend, *_cells(each)) for each in sorted(here, key=lambda x: bool(x.skipped))]
    table = table_text(["backend", "on this model", ""], rows, unbroken=2)
    absent = len(reports) - len(here)
    return table + f"\nThis machine does not run {plural(absent, 'other backend')}." * bool(absent)


def _cells(report: BackendReport) -> tuple[str, str]:
    if report.skipped:
        return "does not take it", report.skipped.removeprefix(f"{NOT_TAKEN}: ")
    met = [*report.excused, *(name for name in report.avoided if not name.endswith(".json"))]
    risks = report.model.known_defects if report.model else ()
    known = ({name: name for name in met} | {each.id: str(each) for each in risks}).values()
    remarks = [
        *(each.path for each in report.findings),
        *(report.problem() or "").splitlines()[:1],
        *(f"can meet {name}" for name in known),
        *[f"{plural(report.scenarios, 'scenario')} checked"] * (report.status == "clean"),
        *(report.model.limits if report.model else ()),
        *(f"refused {count:,}: {reason}" for reason, count in report.refused.items()),
    ]
    verdict = "known defect" if known and report.status == "clean" else status_of(report)
    return verdict, "\n".join(remarks)
