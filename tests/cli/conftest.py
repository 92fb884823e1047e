import sys

import pytest

from pagefuzz._cli.main import main


@pytest.fixture
def pagefuzz(tmp_path, monkeypatch, capsys):
    """Runs in this process, so that all the tests fork their backends from one server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def pagefuzz(*arguments):
        return main(arguments), "".join(capsys.readouterr())

    return pagefuzz
