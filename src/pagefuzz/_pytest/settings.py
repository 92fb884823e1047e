"""The settings of a pytest run. Every run imports this, so the table's reader loads late."""

import os
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from pagefuzz._pytest.link import LINK
from pagefuzz._settings import Settings, declared, flag_options, given_flags

_PREFIX = "pagefuzz_"
_SETTINGS = pytest.StashKey[Settings]()


def add_flags(parser: pytest.Parser) -> None:
    group = parser.getgroup("pagefuzz", "fuzzing paged attention")
    for each in declared():
        if each.about.in_pytest:
            group.addoption(f"--fuzz-{each.flag}", dest=_PREFIX + each.name, **flag_options(each))


def flags_of(config: pytest.Config) -> dict[str, Any]:
    return given_flags(config.option, _PREFIX)


def settings_of(config: pytest.Config) -> Settings:
    """Paths in the result are absolute, and it has a seed."""
    from pagefuzz._config import load_settings
    from pagefuzz._errors import UsageError
    from pagefuzz._store.files import require_writable_file

    if _SETTINGS not in config.stash:
        try:
            given = load_settings(config.rootpath, flags_of(config), config.invocation_params.dir)
            # Only the controller writes these.
            if not hasattr(config, "workerinput"):
                for name in flags_of(config).keys() & {"json", "report"}:
                    require_writable_file(Path(getattr(given, name)))
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        config.stash[_SETTINGS] = replace(
            given,
            seed=config.stash[LINK].seed if given.seed is None else given.seed,
            exitfirst=given.exitfirst or config.getoption("maxfail") == 1,
            regressions=os.path.normpath(given.regressions),
        )
    return config.stash[_SETTINGS]


def from_root(path: Path, config: pytest.Config) -> Path:
    """As it is shown. Backends' files are named from the root folder too."""
    return path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path
