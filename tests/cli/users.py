"""A user's project, made of the examples in docs/ci.md, and ways to run things in it."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from processes import PATIENCE, eventually

CHECKOUT = Path(__file__).parents[2]
DOC = (CHECKOUT / "docs" / "ci.md").read_text(encoding="utf-8")
REFERENCE = (CHECKOUT / "docs/reference/commands.md").read_text(encoding="utf-8")
SPEC = "my_kernel.py:attention"
PAGEFUZZ = [sys.executable, "-m", "pagefuzz"]
# One decode row that the doc's adapter gets wrong, and one that it gets right.
GROUPED = "q_heads = 4\nkv_heads = 2\nhead_dim = 64\npage_size = 4\nkv_lens = [6]\n"
UNGROUPED = GROUPED.replace("q_heads = 4", "q_heads = 2")


def example(name):
    """The code block whose first line is `# name`."""
    (block,) = re.findall(rf"^ *# {re.escape(name)}\n(.*?)^ *```", DOC, re.DOTALL | re.MULTILINE)
    return textwrap.dedent(block)


def command(start):
    """The words of the one command in the doc that starts so."""
    (line,) = (line for line in DOC.splitlines() if line.startswith(start))
    return line.split()


BUGGY = example("my_kernel.py")
FIXED = BUGGY.replace(*re.search(r"Change `(.*?)` to `(.*?)`", DOC).groups())


def with_hook(adapter, hook):
    """Runs `hook` after each call, with the call's arguments in `given` and its answer in `out`."""
    return f"""{adapter}
import functools, os, pathlib, signal, sys, time

def hooked(inner):
    @functools.wraps(inner)
    def outer(**given):
        out = inner(**given)
{textwrap.indent(textwrap.dedent(hook), " " * 8)}
        return out
    return outer

attention = hooked(attention)
"""


def stalling_once_saved(adapter, text):
    """Hangs once a fixture holds `text`, and leaves the ids of its process and its parent."""
    hook = f"""
    saved = ""
    for path in pathlib.Path("regressions").glob("*.json"):
        try:
            saved += path.read_text()
        except FileNotFoundError:
            pass
    if {text!r} in saved:
        time.sleep(1)  # for the report, which is sent while this scenario runs
        pathlib.Path(f"stalled-{{os.getpid()}}-{{os.getppid()}}").touch()
        time.sleep(1000)
    """
    return with_hook(adapter, hook)


def stalled(folder, count=1):
    """Waits for that many stalled backends, and gives (process, fork server) for each."""
    assert eventually(lambda: len(list(folder.glob("stalled-*"))) >= count)
    return [tuple(map(int, path.name.split("-")[1:])) for path in folder.glob("stalled-*")]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def saved(folder):
    """Hidden files too, so that a half-written one would show."""
    return sorted((folder / "regressions").glob("*"))


@contextmanager
def started(words, folder, **environ):
    """As from a terminal: in a process group of its own, which Ctrl-C reaches."""
    inherited = {name: each for name, each in os.environ.items() if not name.startswith("PYTEST_")}
    with subprocess.Popen(
        words,
        cwd=folder,
        env=inherited | environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def ending(process):
    output = process.communicate(timeout=PATIENCE)[0]
    return process.returncode, output


def run(words, folder, **environ):
    with started(words, folder, **environ) as process:
        return ending(process)
