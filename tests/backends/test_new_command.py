import inspect
from pathlib import Path

import pytest
import torch
from sampling import is_small, sample

from pagefuzz._cli.main import main
from pagefuzz._harness.run import run_scenario
from pagefuzz.backends._loading import load


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Loading an adapter extends the path, which this restores.
    monkeypatch.syspath_prepend(tmp_path)


def files():
    return sorted(path.name for path in Path().iterdir())


def test_it_writes_an_adapter_and_a_test_and_says_what_to_run(capsys):
    assert main(["new", "my_kernel"]) == 0
    assert files() == ["my_kernel.py", "test_my_kernel.py"]
    assert 'suite("my_kernel.py:attention")' in Path("test_my_kernel.py").read_text()
    printed = capsys.readouterr().out
    assert "pagefuzz fuzz --backend my_kernel.py:attention" in printed
    assert "pytest test_my_kernel.py" in printed


def test_the_adapter_is_short_and_fuzzes_clean():
    main(["new", "fresh_adapter"])
    backend = load("fresh_adapter.py:attention")
    assert len(inspect.getsourcelines(backend.source)[0]) <= 15
    for scenario in sample(backend.supports, 15, keep=is_small):
        verdict = run_scenario(backend.factory, backend.supports, scenario, torch.device("cpu"))
        assert verdict.calls
        assert not verdict.failures


@pytest.mark.parametrize("existing", ["mine.py", "test_mine.py"])
def test_it_overwrites_nothing(existing, capsys):
    Path(existing).write_text("precious")
    assert main(["new", "mine"]) == 2
    assert f"{existing} exists already" in capsys.readouterr().err
    assert files() == [existing]
    assert Path(existing).read_text() == "precious"


def test_a_failed_second_write_leaves_no_first_file():
    Path("test_mine.py").symlink_to("nowhere.py")
    assert main(["new", "mine"]) == 2
    assert files() == ["test_mine.py"]


@pytest.mark.parametrize("name", ["my-kernel", "mine.py", "../up", "2d", "class", "", "__init__"])
def test_it_rejects_what_is_no_module_name(name, capsys):
    assert main(["new", name]) == 2
    assert "cannot name a module" in capsys.readouterr().err
    assert not files()


@pytest.mark.parametrize("name", ["json", "torch", "pagefuzz", "kernels_folder"])
def test_it_rejects_the_name_of_another_module(name, capsys):
    Path("kernels_folder").mkdir()
    assert main(["new", name]) == 2
    assert f"would clash with the module {name}" in capsys.readouterr().err
    assert files() == ["kernels_folder"]
