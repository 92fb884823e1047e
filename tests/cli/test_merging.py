"""How the findings of jobs and workers become one for each defect."""

from pathlib import Path

import pytest
from building import eager, row, scenario

from pagefuzz._search.events import Counts, Found, Skipped, Started
from pagefuzz._search.merging import Merger, stored_names
from pagefuzz._store.fixture import Fixture, file_name, save_fixture
from pagefuzz._triage.finding import Finding
from pagefuzz._verdict import Failure


def finding(kv_len, check="output", shrunk=True, page=1):
    """From another host."""
    case = scenario(eager(row(0, 1, kv_len, [page])))
    failure = Failure(check=check, message="wrong", step=0, layer=0)
    fixture = Fixture(format=1, backend="tiled", failure=failure, shrunk=shrunk, scenario=case)
    path = f"/elsewhere/{file_name(fixture)}"
    return Finding(path=path, fixture=fixture, condition=(f"max_kv_len >= {kv_len}",))


def name(finding):
    return Path(finding.path).name


def merged(folder, *findings):
    """Each comes from a search of its own."""
    merger = Merger(folder, stored_names(folder))
    for search, each in enumerate(findings):
        merger.record(search, "tiled", Found((each,)))
        merger.save()
    merger.finish()
    return merger


SMALL, TWIN, LARGE = finding(2), finding(2, page=3), finding(4)


@pytest.mark.parametrize(
    "arrivals",
    [
        (SMALL, TWIN, LARGE),
        (LARGE, SMALL, TWIN),
        (finding(2, shrunk=False, page=5), SMALL, SMALL),
    ],
)
def test_the_smallest_shrunk_case_stands_for_a_defect_and_only_its_file_stays(tmp_path, arrivals):
    merger = merged(tmp_path, *arrivals)
    ((kept,),) = (report.findings for report in merger.reports())
    assert (kept.path, kept.duplicates) == (str(tmp_path / name(SMALL)), 2)
    assert stored_names(tmp_path) == [name(SMALL)]
    owners = [search for search in range(3) if merger.findings_of(search) == [(kept, True)]]
    assert owners == [arrivals.index(SMALL)]


@pytest.mark.parametrize("other", [finding(4, "inputs"), finding(1, shrunk=False)])
def test_another_check_or_an_unshrunk_case_does_not_replace_a_finding(tmp_path, other):
    merged(tmp_path, SMALL, other)
    assert set(stored_names(tmp_path)) == {name(SMALL), name(other)}


def test_a_file_from_before_the_run_is_never_deleted(tmp_path):
    save_fixture(LARGE.fixture, tmp_path)
    merged(tmp_path, LARGE, SMALL)
    assert set(stored_names(tmp_path)) == {name(SMALL), name(LARGE)}


def test_a_file_that_another_search_deleted_is_saved_again(tmp_path):
    merger = merged(tmp_path, SMALL)
    (tmp_path / name(SMALL)).unlink()
    merger.finish()
    assert stored_names(tmp_path) == [name(SMALL)]


def reported(folder, *events):
    merger = Merger(folder, [])
    for event in events:
        merger.record("search", "tiled", event)
    (report,) = merger.reports()
    return report


def test_a_searchs_later_findings_replace_its_earlier_ones(tmp_path):
    report = reported(tmp_path, Found((finding(4, "inputs"),)), Found((SMALL,)))
    assert list(map(name, report.findings)) == [name(SMALL)]


def test_counts_add_up_and_a_backend_is_skipped_only_if_every_search_skipped_it(tmp_path):
    started = Started(version=None, device="cpu", graphs=None, out_of_reach={})
    ran, absent = Counts(scenarios=2, seconds=5.0, covered={"windows": 1}), Skipped("no GPU")
    whole = reported(tmp_path, absent, started, ran, ran, absent)
    assert (whole.scenarios, whole.seconds, whole.covered) == (4, 5, {"windows": 2})
    assert (whole.skipped, reported(tmp_path, absent, absent).skipped) == (None, "no GPU")
