import json
from pathlib import Path

ADAPTER = """\
from pathlib import Path

import pagefuzz
from pagefuzz.oracle import reference


@pagefuzz.supports(
    head_dims=[16, 32],
    groups=[1],
    max_kv_len=40,
    max_q_len=4,
    max_rows=2,
    max_pool_tokens=256,
    compiles_on=["dtype", "head_dim"],
)
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
    build = f"{str(q.dtype).removeprefix('torch.')}, head size {q.shape[-1]}"
    with open("builds", "a") as builds:
        print(build, file=builds)
    scale *= 1 + Path(build).exists()
    return reference(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale).out.to(q.dtype)
"""
BUILDS = [f"{dtype}, head size {dim}" for dtype in ("float16", "bfloat16") for dim in (16, 32)]
SWEEP = ["fuzz", "--backend", "swept.py:attention", "--examples", "2", "--sweep", "sweep.json"]


def builds_run():
    builds = set(Path("builds").read_text().splitlines())
    Path("builds").unlink()
    return builds


def test_a_sweep_goes_through_every_build_and_resumes_where_it_stopped(pagefuzz):
    Path("swept.py").write_text(ADAPTER)
    Path(BUILDS[2]).touch()
    assert pagefuzz(*SWEEP, "-x", "--seed", "1")[0] == 1
    assert builds_run() == set(BUILDS[:3])

    Path(BUILDS[2]).unlink()
    status, _ = pagefuzz(*SWEEP, "--json", "results.json")
    (backend,) = json.loads(Path("results.json").read_text())["backends"]
    assert (status, backend["scenarios"], builds_run()) == (0, 4, set(BUILDS[2:]))
    assert f"[{BUILDS[0]}], [{BUILDS[1]}] (swept before this run)" in backend["not_tested"]
    assert "head sizes other than" not in backend["not_tested"]
    assert json.loads(Path("sweep.json").read_text()) == {"swept": {}}


def test_a_sweep_starts_anew_once_the_adapter_is_edited(pagefuzz):
    Path("swept.py").write_text(ADAPTER)
    Path(BUILDS[2]).touch()
    assert pagefuzz(*SWEEP, "-x", "--seed", "1")[0] == 1
    Path(BUILDS[2]).rename(BUILDS[0])
    Path("swept.py").write_text(f"{ADAPTER}# mended")
    assert pagefuzz(*SWEEP, "-x", "--seed", "1")[0] == 1


def test_a_build_that_checks_too_little_is_not_made_up_for_by_the_others(pagefuzz):
    refusing = "    if q.shape[-1] == 32:\n        raise pagefuzz.Unsupported('not built')\n"
    Path("swept.py").write_text(ADAPTER.replace("    scale *=", f"{refusing}    scale *="))
    limits = ["--time=1", "--extra-time=3", "--min-scenarios=1", "--dtype=float16", "--seed=1"]
    status, output = pagefuzz(*SWEEP[:3], *SWEEP[5:], *limits, "--json", "results.json")
    (backend,) = json.loads(Path("results.json").read_text())["backends"]
    assert (status, backend["status"]) == (2, "inconclusive")
    assert f"[{BUILDS[1]}]: nothing was checked" in output


def test_another_file_is_not_taken_for_a_sweep_and_is_left_alone(pagefuzz):
    Path("swept.py").write_text(ADAPTER)
    Path("sweep.json").write_text('{"seed": 1}')
    status, output = pagefuzz(*SWEEP)
    assert (status, Path("sweep.json").read_text()) == (2, '{"seed": 1}')
    assert "sweep.json" in output
