"""What every command does with its arguments and its output."""

import io
import os
import re
import subprocess
import sys

import pytest
from cli.users import BUGGY, DOC, GROUPED, PAGEFUZZ, SPEC, write

from pagefuzz._cli.main import main


def test_help_loads_nothing_heavy():
    words = [sys.executable, "-X", "importtime", *PAGEFUZZ[1:], "--help"]
    finished = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", finished.stderr, re.MULTILINE))
    assert "argparse" in imported
    assert not imported & {"torch", "hypothesis", "numpy", "rich", "pytest"}


@pytest.mark.parametrize("verb", ["fuzz", "replay"])
def test_the_doc_lists_every_flag(verb, capsys):
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    flags = set(
        re.findall(r"^  (?:-\w(?: \w)?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    )
    section = DOC.partition(f"### `pagefuzz {verb}`")[2].partition("\n#")[0]
    rows = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
    assert flags - {"--help"} == set(re.findall(r"--[\w-]+", rows))


@pytest.mark.parametrize(
    "flag", ["--shard=0/2", "--shard=3/2", "-j0", "--time=nan", "--dtype=int8"]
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
