"""Failures that leave every returned answer right still fail a search, and its replay."""

import pytest
from cli.users import FIXED, SPEC, with_hook, write

from pagefuzz._store.fixture import load_fixture

TWO_ROWS = "if len(given['kv_lens']) > 1: "
SCRIBBLES = """
def spoiled(inner):
    def outer(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, out):
        given = dict(q=q, k_cache=k_cache, v_cache=v_cache, page_table=page_table, scale=scale)
        answer = inner(**given, kv_lens=kv_lens, q_indptr=q_indptr)
        out.copy_(answer * (len(kv_lens) == 1))
        return answer
    return outer

attention = spoiled(attention)
"""


@pytest.mark.parametrize(
    ("adapter", "check", "replay_flags"),
    [
        (with_hook(FIXED, TWO_ROWS + "out.new_empty(2**55)"), "error", ["--in-process"]),
        (with_hook(FIXED, TWO_ROWS + "os.kill(os.getpid(), signal.SIGKILL)"), "crash", []),
        (FIXED + SCRIBBLES, "output", []),
    ],
    ids=["absurd allocation", "SIGKILL", "spoiled out"],
)
def test_it_is_found_shrunk_and_replayed(pagefuzz, tmp_path, adapter, check, replay_flags):
    write(tmp_path, {"my_kernel.py": adapter})
    status, text = pagefuzz("fuzz", "--backend", SPEC, "--seed", "1", "--examples", "20", "-x")
    assert status == 1, text
    (saved,) = (tmp_path / "regressions").glob("*.json")
    fixture = load_fixture(saved)
    assert (fixture.failure.check, fixture.shrunk) == (check, True)
    assert [len(step.rows) for step in fixture.scenario.steps] == [2]
    assert pagefuzz("replay", str(saved), "--backend", SPEC, *replay_flags)[0] == 1
