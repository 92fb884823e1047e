"""What every command does with its arguments and its output."""

import io
import json
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from cli.users import BUGGY, GROUPED, PAGEFUZZ, SPEC, run, saved, write

from pagefuzz._cli import progress
from pagefuzz._cli.main import main


def test_help_loads_nothing_heavy():
    words = [sys.executable, "-X", "importtime", *PAGEFUZZ[1:], "--help"]
    finished = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", finished.stderr, re.MULTILINE))
    assert "argparse" in imported
    assert not imported & {"torch", "hypothesis", "numpy", "rich", "pytest"}


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"pagefuzz {version('pagefuzz')}\n"


@pytest.mark.parametrize("spec", ["my_kernel", "my_kernel.py"])
def test_a_file_without_its_function_is_shown_how_to_name_one(pagefuzz, spec):
    Path("my_kernel.py").touch()
    message = f"pagefuzz: {spec}: add the function or class, as in {SPEC}\n"
    assert pagefuzz("fuzz", "--backend", spec) == (2, message)


@pytest.mark.parametrize(
    "flag",
    ["-j0", "--time=nan", "--examples=1.5", "--dtype=int8", "--head-dim=999", "--compile=window"],
)
def test_a_bad_value_exits_2(flag):
    with pytest.raises(SystemExit) as stop:
        main(["fuzz", flag])
    assert stop.value.code == 2


@pytest.mark.parametrize("words", [["fuzz"], ["new", "my_kernel"]])
def test_a_closed_pipe_ends_it_quietly_and_is_neither_clean_nor_a_finding(tmp_path, words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        finished = subprocess.run(
            [*PAGEFUZZ, *words], cwd=tmp_path, stdout=closed, stderr=subprocess.PIPE, check=False
        )
    assert (finished.returncode, finished.stderr) == (2, b"")


def test_an_ascii_terminal_gets_escapes(pagefuzz, tmp_path, monkeypatch):
    write(tmp_path, {"my_kernel.py": BUGGY, "case.toml": GROUPED})
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert pagefuzz("replay", "case.toml", "--backend", SPEC) == (1, "")
    assert b"\\xb1" in terminal.buffer.getvalue()


def test_a_reader_that_leaves_in_mid_search_costs_no_file(pagefuzz, tmp_path, monkeypatch):
    class ReadsOneLine(io.StringIO):
        def write(self, text):
            if "\n" in self.getvalue():
                raise BrokenPipeError
            return super().write(text)

    write(tmp_path, {"my_kernel.py": BUGGY})
    words = ["--backend", SPEC, "--seed=1", "--examples=15", "--json=results.json"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", ReadsOneLine())
        assert pagefuzz("fuzz", *words)[0] == 2
    results = json.loads(Path("results.json").read_text(encoding="utf-8"))
    (finding,) = results["backends"][0]["findings"]
    assert (results["exit"], saved(tmp_path)) == (2, [tmp_path / finding["path"]])


@pytest.mark.parametrize(
    ("redirection", "ending"),
    [
        (">&- 2>&-", (0, "")),
        (">/dev/full", (2, "pagefuzz: [Errno 28] No space left on device\n")),
    ],
)
def test_output_that_goes_nowhere_is_not_taken_for_a_finding(tmp_path, redirection, ending):
    words = ["sh", "-c", f'exec "$@" {redirection}', "sh", *PAGEFUZZ, "new", "my_kernel"]
    assert run(words, tmp_path) == ending


def show_progress_and_a_finding(monkeypatch, term):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress.Progress() as shown:
        shown.show("[red]searching")
        shown.print("a finding")


def test_a_log_gets_whole_plain_lines_even_where_colour_is_forced(monkeypatch, capsys):
    show_progress_and_a_finding(monkeypatch, "xterm")
    assert capsys.readouterr() == ("a finding\n", "[red]searching\n")


@pytest.mark.parametrize(("term", "redraws"), [("xterm", True), ("dumb", False)])
def test_a_terminal_gets_a_live_line_if_it_can_redraw_one(monkeypatch, capsys, term, redraws):
    screen, device = pty.openpty()
    with os.fdopen(screen, "rb", 0) as reader, os.fdopen(device, "w") as terminal:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            show_progress_and_a_finding(patch, term)
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += reader.read(4096)
    assert b"[red]searching" in shown
    assert (b"\x1b[2K" in shown) == redraws
    assert capsys.readouterr().out == "a finding\n"
