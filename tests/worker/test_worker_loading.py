import multiprocessing

import pytest
from unruly_runs import worker_for

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._worker import client
from pagefuzz._worker.specs import checked_spec


@pytest.mark.parametrize(
    ("source", "explanation"),
    [
        ("import no_such_library", "(?s)could not be imported.*line 1.*named 'no_such_library'"),
        ("def attention(q:", "(?s)could not be imported.*SyntaxError"),
        ("raise SystemExit('needs a GPU')", "(?s)could not be imported.*needs a GPU"),
        ("import os; os.write(2, b'bad ABI'); os.abort()", "(?s)died of SIGABRT.*bad ABI"),
        ("def attend(q): ...", "defines no 'attention'"),
        ("attention = 3", "not a function or a class"),
        ("def attention(q, kv_len): ...", "did you mean 'kv_lens'"),
        ("class attention: ...", r"no method plan\(batch\)"),
    ],
    ids=["import", "syntax", "exit", "abort", "name", "type", "argument", "method"],
)
def test_a_backend_that_cannot_be_loaded_is_explained(tmp_path, source, explanation):
    path = tmp_path / "my_kernel.py"
    path.write_text(source)
    children = multiprocessing.active_children()
    with pytest.raises(UsageError, match=explanation) as raised:
        worker_for(path=path)
    assert "my_kernel.py:attention" in str(raised.value)
    assert "importlib" not in str(raised.value)
    assert multiprocessing.active_children() == children


def test_a_backend_imports_its_neighbours_and_reports_what_it_declares(tmp_path):
    (tmp_path / "kernel_sizes.py").write_text("PAGES = [32]")
    (tmp_path / "my_kernel.py").write_text(
        "import kernel_sizes, pagefuzz\n"
        "@pagefuzz.supports(page_sizes=kernel_sizes.PAGES)\n"
        "def attention(q, window): ...\n"
        "attention.version = '1.2'\n"
    )
    with worker_for(path=tmp_path / "my_kernel.py") as worker:
        info = worker.info
    assert (info.supports.page_sizes, info.supports.window) == ((32,), True)
    assert (info.version, info.device) == ("1.2", "cpu")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tield", "did you mean tiled"),
        ("kernel.py", "as in kernel.py:attention"),
        ("missing.py:attention", "missing.py: no such file"),
    ],
)
def test_a_bad_name_is_explained_before_a_process_starts(spec, message):
    with pytest.raises(UsageError, match=message):
        checked_spec(spec)


def test_one_file_has_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.py").touch()
    spellings = ("kernel.py:f", "./kernel.py:f", f"{tmp_path}/kernel.py:f")
    assert set(map(checked_spec, spellings)) == {"kernel.py:f"}


def short_of_memory(folder, starts):
    """A backend whose first `starts` imports find no memory."""
    path = folder / "my_kernel.py"
    path.write_text(
        "import pathlib, torch\n"
        "tally = pathlib.Path(__file__).with_name('starts')\n"
        "with tally.open('a') as file: file.write('x')\n"
        f"if len(tally.read_text()) <= {starts}:\n"
        "    raise torch.OutOfMemoryError('CUDA out of memory.\\nSee the docs.')\n"
        "def attention(q): ...\n"
    )
    return path


def test_a_start_on_a_full_gpu_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_SECONDS_BETWEEN_STARTS", (0, 0))
    with worker_for(path=short_of_memory(tmp_path, starts=2)) as worker:
        assert worker.info.name.endswith("my_kernel.py:attention")
    assert (tmp_path / "starts").read_text() == "xxx"


def test_a_gpu_that_stays_full_is_not_blamed_on_the_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_SECONDS_BETWEEN_STARTS", (0, 0))
    children = multiprocessing.active_children()
    with pytest.raises(ToolError, match=r"^no memory is free to start .*: CUDA out of memory\.$"):
        worker_for(path=short_of_memory(tmp_path, starts=3))
    assert multiprocessing.active_children() == children
