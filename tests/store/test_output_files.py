"""Results reach whatever the path names, and fixtures are found wherever links lead."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pagefuzz._errors import UsageError
from pagefuzz._store.files import require_writable_file, write_atomically
from pagefuzz._store.fixture_paths import fixture_paths


def write(path, text):
    require_writable_file(path)
    write_atomically(path, text)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_replaced_whole(tmp_path, exists):
    link, target, reader = tmp_path / "link", tmp_path / "far" / "target", tmp_path / "reader"
    link.symlink_to("far/target")
    if exists:
        write(target, "old")
        reader.hardlink_to(target)
    write(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert not exists or reader.read_text() == "old"


def test_a_fifo_gets_the_text(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(fifo.read_text)
        write(fifo, "text" * 100_000)
    assert (received.result(), fifo.is_fifo()) == ("text" * 100_000, True)


def test_a_device_gets_the_text():
    terminal, device = os.openpty()
    path = Path(os.ttyname(device))
    write(path, "text")
    assert (os.read(terminal, 10), stat.S_ISCHR(path.stat().st_mode)) == (b"text", True)
    os.close(terminal)
    os.close(device)


def test_a_redirected_stdout_keeps_what_comes_before_and_after(tmp_path):
    (tmp_path / "link").symlink_to("/proc/self/fd/1")
    program = (
        "from pagefuzz._store.files import *\n"
        "print('before', flush=True); write_atomically(Path('link'), 'text\\n'); print('after')"
    )
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "before\ntext\nafter\n"


@pytest.mark.parametrize(
    ("target", "cause"), [("link", "Too many levels"), ("file/x", "Not a dir"), (".", "a folder")]
)
def test_a_link_that_cannot_be_written_is_noticed_early(tmp_path, target, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(UsageError, match=cause):
        require_writable_file(tmp_path / "link")


def test_linked_fixtures_are_found_once_and_by_their_own_path(tmp_path):
    for name in ("own/z/b.json", "team/a.json"):
        write(tmp_path / name, "")
    links = {"team": "../team", "again": "z", "a.json": "z/b.json", "z/loop": "..", "x": "team"}
    for name, target in links.items():
        (tmp_path / "own" / name).symlink_to(target)
    found = fixture_paths([tmp_path / "own", tmp_path / "team"])
    assert found == [tmp_path / "own/team/a.json", tmp_path / "own/z/b.json"]


@pytest.mark.parametrize("target", ["unmounted", "team"])
def test_a_broken_link_among_fixtures_is_an_error(tmp_path, target):
    (tmp_path / "team").symlink_to(target)
    with pytest.raises(UsageError, match="team: it is a broken link"):
        fixture_paths([tmp_path])
