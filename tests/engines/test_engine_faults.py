"""Faults in a real engine's scheduler and cache manager become small findings that replay."""

import re

import pytest
from engine_runs import BROKEN, FLAGS, LAYER, needs_transformers, searched, setup_of
from msgspec.structs import replace

from pagefuzz._engines.fixture import load_workload, steps_path
from pagefuzz._engines.session import Refused, Session
from pagefuzz._engines.text import summary_text
from pagefuzz._engines.triage import EngineTriage, run_fixture, signature
from pagefuzz._errors import ToolError
from pagefuzz._store.fixture import load_fixture
from pagefuzz.scenario._workload import Request, Workload

pytestmark = needs_transformers


@pytest.fixture(scope="module")
def session():
    with Session(BROKEN, (), timeout=60) as session:
        yield session


def finding_of(session, folder, fault):
    (finding,) = searched(
        session, folder, setup_of(fault, *FLAGS), examples=100, exitfirst=True
    ).findings
    return finding


@pytest.mark.parametrize(
    ("fault", "most_requests", "words"),
    [
        ("hash_without_parent", 2, r"read position \d+ from (position \d+ of )?request"),
        ("hash_without_last_token", 2, r"read position \d+ from request"),
        ("page_given_away", 3, r"read position \d+ from (position \d+ of )?request"),
        ("preemption_loses_a_token", 3, r"gave the model token \d+ at position"),
        ("answer_out_of_order", 3, r"token 0 of the answer .* but the model chose"),
        ("abort_blocks_new_requests", 2, r"runs no batch, but request \d+ is unanswered"),
        ("decodes_go_unrecorded", 1, r"was answered, but its position \d+ is in no batch"),
        ("fork_raises", 1, "KeyError: 'no such block'"),
        ("fork_crashes", 1, "died of SIGSEGV"),
    ],
)
def test_a_fault_is_found_shrunk_and_named(session, tmp_path, fault, most_requests, words):
    finding = finding_of(session, tmp_path, fault)
    fixture = load_workload(finding.path)
    failure = fixture.failure
    assert fixture == finding.fixture
    assert fixture.shrunk
    assert len(fixture.workload.requests) <= most_requests
    assert re.search(words, failure.diagnosis.text if failure.diagnosis else failure.message)
    assert list(tmp_path.glob("*.workload.json")) == [finding.path]
    assert signature(run_fixture(session, fixture)[-1].failure) == signature(failure)
    if fault == "hash_without_last_token":
        assert fixture.needs == ("prefix hits",)


def test_a_refused_allocation_is_no_finding_whatever_the_library_calls_it(session):
    workload = Workload(requests=(Request(id=0, prompt=6, forks=3),), spare_cache=99)
    with pytest.raises(ToolError, match="ran out of memory: aten::new_empty"):
        session.run(setup_of("fork_runs_short", *FLAGS), workload)


def test_a_known_defect_in_one_layer_hides_no_fault_in_another(session, tmp_path):
    layers = (replace(LAYER, window=1), replace(LAYER, id=1))
    setup = setup_of("fork_not_copied", *FLAGS, layers=layers)
    (finding,) = searched(session, tmp_path, setup, examples=20, exitfirst=True).findings
    assert finding.fixture.failure.layer == 1
    assert max(request.forks for request in finding.fixture.workload.requests) > 1


def test_a_known_exception_hides_no_wrong_output_before_it(session):
    setup, raises = setup_of("fork_not_copied", *FLAGS), Request(id=1, prompt=1, forks=2, arrival=9)
    if session.start(setup).version != "5.19.0":
        pytest.skip("the defect is known in another release")
    assert "fork-without-queries" in session.run(setup, Workload(requests=(raises,))).known
    wrong = Request(id=0, prompt=6, forks=3)
    result = session.run(setup, Workload(requests=(wrong, raises), spare_cache=99))
    assert (result.failure.origin, result.known) == ("attention", None)


def test_a_failure_that_needs_an_earlier_workload_keeps_it(session, tmp_path):
    fixture = finding_of(session, tmp_path, "fork_not_copied_once_worn").fixture
    assert fixture.preceded_by
    assert not fixture.intermittent
    assert run_fixture(session, fixture)[-1].failure


def test_a_step_that_never_ends_is_a_hang_with_its_stack(session, monkeypatch):
    monkeypatch.setattr(session, "timeout", 2)
    setup, plain = setup_of("fork_hangs", *FLAGS), Request(id=0, prompt=6)
    failure = session.run(setup, Workload(requests=(Request(id=0, prompt=6, forks=2),))).failure
    assert failure.check == "hang"
    assert "fork_hangs" in failure.log
    monkeypatch.undo()
    assert session.run(setup, Workload(requests=(plain,))).tokens == 6


def test_a_run_that_reaches_no_prefix_hit_is_not_clean(session, tmp_path):
    report = searched(session, tmp_path, setup_of("never_hits", *FLAGS), examples=12)
    assert report.status == "inconclusive"
    assert report.missing == ["prefix hits"]
    assert "a clean verdict needs prefix hits" in summary_text(report)


def test_a_replay_on_the_backend_says_whose_fault_it_is(session, tmp_path):
    finding = finding_of(session, tmp_path, "fork_not_copied")
    assert (
        "(fork 2) read position 0 from a slot that nothing" in finding.result.failure.diagnosis.text
    )
    assert "No registered backend" in finding.on_backend
    steps = load_fixture(steps_path(finding.path)).scenario.steps
    assert len(steps) == finding.fixture.failure.step + 1
    (tmp_path / "wrong.py").write_text(
        "def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):\n"
        "    return q * 0\n"
    )
    blame = {"tiled": "the scheduler", f"{tmp_path}/wrong.py:attention": "the backend"}
    for backend, culprit in blame.items():
        session.facts = session.facts._replace(backend=backend)
        triage = EngineTriage(session, finding.fixture, finding.result, tmp_path)
        triage._replay_on_backend()
        assert f"points to {culprit}" in triage.finding.on_backend


def test_an_engine_that_cannot_be_forked_is_imported_for_each_start(monkeypatch):
    monkeypatch.setenv("IMPORT_USES_CUDA", "1")
    plain, forked = (Workload(requests=(Request(id=0, prompt=6, forks=n),)) for n in (1, 2))
    with Session(BROKEN, (), timeout=60) as session:
        setup = setup_of("fork_crashes", *FLAGS)
        assert session.run(setup, forked).failure.message == "the process died of SIGSEGV"
        assert session.run(setup, plain).tokens == 6
        assert session._pid == session._process._pid
        with pytest.raises(Refused, match="page_size"):
            session.start(setup_of("fork_crashes", "--page-size", "1"))
