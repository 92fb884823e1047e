import errno
import html
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from cli.users import (
    BUGGY,
    FIXED,
    PAGEFUZZ,
    REFERENCE,
    SPEC,
    ending,
    run,
    saved,
    started,
    with_hook,
    write,
)

from pagefuzz._cli import fuzz
from pagefuzz._errors import ToolError
from pagefuzz._search import jobs
from pagefuzz._store.fixture import load_fixture

FUZZ = ["fuzz", "--backend", SPEC, "--seed", "1"]


def results():
    return json.loads(Path("results.json").read_text(encoding="utf-8"))


def test_a_finding_exits_1_and_prints_a_command_that_replays_it(pagefuzz, tmp_path):
    write(tmp_path, {"my_kernel.py": BUGGY})
    status, output = pagefuzz(*FUZZ, "--examples", "15", "--json", "results.json")
    (backend,) = results()["backends"]
    (finding,) = backend["findings"]
    assert (status, results()["exit"], results()["seed"], backend["scenarios"]) == (1, 1, 1, 15)
    assert [tmp_path / finding["path"]] == saved(tmp_path)
    assert json.loads(Path(finding["path"]).read_text())["failure"] == finding["fixture"]["failure"]
    assert not [key for key in (*results(), *backend, *finding) if f"`{key}`" not in REFERENCE]
    assert pagefuzz(*shlex.split(re.findall("Replay it: pagefuzz (.*)", output)[-1]))[0] == 1


def test_a_seed_repeats_a_clean_search_and_each_shard_has_its_own(pagefuzz, tmp_path):
    logging = "print(given['q'].shape, given['kv_lens'], file=open('calls', 'a'))"
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, logging)})

    def calls(*more):
        assert pagefuzz(*FUZZ, "--examples", "5", *more)[0] == 0
        text = Path("calls").read_text()
        Path("calls").unlink()
        return text

    assert calls() == calls() != calls("--shard", "3/4")
    assert not Path("regressions").exists()


def test_advice_that_comes_after_its_finding_is_printed_too(pagefuzz, tmp_path):
    adapter = with_hook(FIXED, "assert given['q'].dtype == torch.float16")
    write(tmp_path, {"my_kernel.py": adapter})
    status, output = pagefuzz(*FUZZ, "--examples=15")
    assert status == 1
    assert "@pagefuzz.supports(dtypes=['float16'])" in output


def test_a_run_that_checked_nothing_exits_2(pagefuzz, tmp_path):
    write(tmp_path, {"my_kernel.py": with_hook(FIXED, "raise pagefuzz.Unsupported('not today')")})
    status, output = pagefuzz(*FUZZ, "--time=0.1", "--extra-time=1", "--json", "results.json")
    assert status == results()["exit"] == 2
    assert "nothing was checked" in output


def test_a_search_under_its_floor_is_inconclusive_in_every_output(pagefuzz, tmp_path):
    write(tmp_path, {"my_kernel.py": FIXED})
    limits = ["--time=0.1", "--extra-time=5", "--min-scenarios=1000000"]
    status, output = pagefuzz(*FUZZ, *limits, "--json=results.json", "--report=page.html")
    (backend,), page = results()["backends"], Path("page.html").read_text(encoding="utf-8")
    assert (status, results()["exit"], backend["status"]) == (2, 2, "inconclusive")
    assert f"{SPEC} on cpu: inconclusive" in output
    assert "<h1>pagefuzz: 1 inconclusive</h1>" in page
    assert {"covered", "refused", "steered", "excused", "dropped", "opt_in_made"} < backend.keys()
    assert "windows, " in backend["not_tested"]
    assert f"not tested: {backend['not_tested']}\n" in output
    assert f"not tested: {backend['not_tested']}<" in html.unescape(page)


def test_the_table_is_read_and_flags_win(pagefuzz, tmp_path):
    keys = f'backends = ["{SPEC}"]\nexamples = 2\nseed = 5\njson = "results.json"\n'
    keys += f'backend."./{SPEC}".dtypes = ["float16"]'
    write(tmp_path, {"my_kernel.py": FIXED, "pyproject.toml": f"[tool.pagefuzz]\n{keys}"})
    for flags, scenarios, dtype in [
        ([], 2, "float16"),
        (["--examples=3", "--dtype=bf16"], 3, "bfloat16"),
    ]:
        assert pagefuzz("fuzz", *flags)[0] == 0
        (backend,) = results()["backends"]
        assert (results()["seed"], backend["backend"]) == (5, SPEC)
        assert backend["scenarios"] == backend["covered"][dtype] == scenarios


@pytest.mark.parametrize("flags", ["--shard=3/2", "--shard=0/2", "--model=a --around=b"])
def test_settings_that_make_no_sense_are_refused(pagefuzz, flags):
    status, output = pagefuzz("fuzz", *flags.split())
    assert (status, flags[2:7] in output) == (2, True)


def test_a_backend_that_cannot_run_is_a_skip_unless_it_was_named(pagefuzz, monkeypatch):
    monkeypatch.setattr(fuzz, "registered", lambda: ["fa2-varlen", "tiled"])
    status, output = pagefuzz("fuzz", "--device=cpu", "--examples=1")
    assert status == 0
    assert re.search("fa2-varlen: skipped.*pip install.*flash-attn", output)
    status, output = pagefuzz("fuzz", "--device=cpu", "--backend=fa2-varlen")
    assert status == 2
    assert re.search("fa2-varlen cannot run here.*pip install.*flash-attn", output)
    monkeypatch.setattr(fuzz, "registered", lambda: ["fa2-varlen"])
    status, output = pagefuzz("fuzz", "--device=cpu")
    assert status == 2
    assert "nothing was checked, since every backend was skipped" in output


def test_a_backend_that_does_not_load_leaves_the_others_checked(pagefuzz, monkeypatch):
    monkeypatch.setattr(fuzz, "registered", lambda: ["no_such_module:attention", "tiled"])
    status, output = pagefuzz("fuzz", "--examples=1")
    assert status == 2
    assert "no_such_module:attention could not be imported" in output
    assert "checked 1 scenario" in output


def test_a_tool_error_is_in_the_results(pagefuzz, monkeypatch):
    def fail(*arguments, **more):
        raise ToolError("the oracle gave up")

    monkeypatch.setattr(jobs, "Worker", fail)
    assert pagefuzz("fuzz", "--backend=tiled", "--json=results.json")[0] == 2
    assert results()["backends"][0]["error"] == "the oracle gave up"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--regressions=file/found", "file/found: Not a directory"),
        ("--json=file/results.json", "file/results.json: Not a directory"),
        ("--report=.", ".: it is a folder, but a file is to be written"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_search(pagefuzz, flag, message):
    Path("file").touch()
    assert pagefuzz("fuzz", "--backend=tiled", flag) == (2, f"pagefuzz: {message}\n")


def test_a_full_disk_is_an_error_that_leaves_no_broken_file(pagefuzz, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path, {"my_kernel.py": BUGGY, "results.json": "{}"})
    monkeypatch.setattr(os, "fsync", fail)
    status, output = pagefuzz(*FUZZ, "--examples=15", "--json=results.json")
    assert status == 2
    assert re.search(r"regressions/\S+\.json: No space left on device", output)
    assert "results.json: No space left on device" in output
    assert "Traceback" not in output
    assert (saved(tmp_path), results(), list(tmp_path.glob(".*.part"))) == ([], {}, [])


def test_a_disk_that_is_full_from_the_start_is_named_as_the_cause(tmp_path):
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    status, output = run([*no_room, *PAGEFUZZ, "fuzz", "--backend=tiled"], tmp_path)
    assert status == 2
    assert re.fullmatch(
        "pagefuzz: No usable temporary directory.*make room or set TMPDIR\n", output
    )
    assert not list(tmp_path.iterdir())


def test_two_runs_share_a_folder_and_children_run_none_of_its_other_code(pagefuzz, tmp_path):
    # Neither run searches until both have started.
    meeting = """
    pathlib.Path(f"here-{os.getppid()}").touch()
    while len(list(pathlib.Path().glob("here-*"))) < 2:
        time.sleep(0.05)
    """
    files = {
        "my_kernel.py": with_hook(BUGGY, meeting),
        "random.py": "open('ran', 'w')",
        "tools/unguarded.py": "from pagefuzz._cli.main import main\nraise SystemExit(main())",
    }
    write(tmp_path, files)
    words = [*FUZZ, "--examples=15", "--timeout=120"]
    with started([sys.executable, "tools/unguarded.py", *words], tmp_path) as other:
        endings = [pagefuzz(*words), ending(other)]
    (path,) = saved(tmp_path)
    assert load_fixture(path).shrunk
    for status, output in endings:
        assert status == 1, output
        assert f"Saved as regressions/{path.name}" in output
    assert not Path("ran").exists()
