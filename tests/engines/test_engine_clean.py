"""A sound engine is clean, and the counts are of what it really did."""

import pytest
from engine_runs import FLAGS, LAYER, needs_transformers, searched, setup_of
from msgspec.structs import replace

from pagefuzz._engines.search import EngineSearch
from pagefuzz._engines.session import Refused, Session
from pagefuzz._errors import UsageError
from pagefuzz._settings import Settings
from pagefuzz.scenario._workload import Request, Workload

pytestmark = needs_transformers


@pytest.fixture(scope="module")
def session():
    with Session("transformers", (), timeout=60) as session:
        yield session


def test_drawn_settings_are_clean(session, tmp_path):
    search = EngineSearch(session, Settings(seed=2, examples=24, regressions=str(tmp_path)), True)
    assert list(search.run()) == []
    assert search.report.status == "clean"
    assert len(search.report.setups) > 2
    assert 0.1 < search.report.worst_ratio < 1


def request(id, prompt, answer=1, **more):
    return Request(id=id, prompt=prompt, answer=answer, **more)


@pytest.mark.parametrize(
    ("requests", "spare", "tokens", "activities"),
    [
        ([request(0, 10, 3)], 0, 12, {}),
        ([request(0, 130)], 0, 130, {"prompt chunks": 2}),
        ([request(n, 10, 2, shared=9, arrival=n) for n in (0, 1)], 99, 14, {"prefix hits": 1}),
        ([request(0, 9, 2, shared=9), request(1, 9, shared=9, changed=3, arrival=1)], 99, 19, {}),
        ([request(0, 3, 9, abort_after=2)], 0, 4, {"aborts": 1}),
        ([request(0, 6, forks=3)], 99, 8, {"forks": 2, "prompt chunks": 1}),
        ([request(0, 1, 5), request(1, 1, 5)], 0, 14, {"preemptions": 1}),
    ],
)
def test_what_is_counted(session, requests, spare, tokens, activities):
    result = session.run(setup_of(*FLAGS), Workload(requests=tuple(requests), spare_cache=spare))
    assert result.failure is None
    assert result.tokens == tokens
    assert {k: n for k, n in result.activities.items() if k != "reused pages"} == activities


def test_a_known_defect_is_excused_and_counts_for_nothing(session, tmp_path):
    setup = setup_of(*FLAGS, layers=(replace(LAYER, window=1),))
    if session.start(setup).version != "5.19.0":
        pytest.skip("the defect is known in another release")
    report = searched(session, tmp_path, setup, examples=2)
    assert report.known == {
        "transformers-window-of-one: A window of one key is taken for no window": 2
    }
    assert (report.status, report.tokens) == ("inconclusive", 0)


def test_an_abort_after_a_preemption_is_a_known_stall(session):
    setup = setup_of("--page-size", "64", "--max-batch-tokens", "16", "--safety-margin", "0")
    if session.start(setup).version != "5.19.0":
        pytest.skip("the defect is known in another release")
    requests = (request(0, 182, 12), request(1, 116, 5, abort_after=23))
    result = session.run(setup, Workload(requests=requests, spare_cache=64))
    assert "abort-after-preemption" in result.known
    assert session.run(setup, Workload(requests=requests, spare_cache=999)).failure is None


def test_too_few_workloads_are_inconclusive(session, tmp_path):
    report = searched(session, tmp_path, setup_of(*FLAGS), time=0.01, extra_time=0)
    assert (report.status, report.workloads) == ("inconclusive", 1)


def test_the_engine_goes_on_after_a_refusal(session):
    with pytest.raises(Refused, match="page_size"):
        session.start(setup_of("--page-size", "1"))
    with pytest.raises(UsageError, match="this engine takes"):
        session.run(setup_of(*FLAGS), Workload(requests=(request(0, 10**5),)))
    assert session.run(setup_of(*FLAGS), Workload(requests=(request(0, 2),))).tokens == 2
