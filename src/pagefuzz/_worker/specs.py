"""Checks a backend's name before any process is started for it."""

from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._spelling import did_you_mean
from pagefuzz.backends._registry import is_registered, registered


def checked_spec(spec: str) -> str:
    if is_registered(spec):
        return spec
    location, _, name = spec.rpartition(":")
    file = spec.removesuffix(".py") + ".py"
    if spec == file or (not location and Path(file).is_file()):
        raise UsageError(f"{spec}: add the function or class, as in {file}:attention")
    if not location or not name:
        hint = did_you_mean(spec, registered()) or "."
        raise UsageError(
            f"no backend is called {spec!r}{hint} Give one of {', '.join(registered())}, "
            "or module:object, or path/file.py:object"
        )
    if not location.endswith(".py"):
        return spec
    path = Path(location)
    if not path.is_file():
        raise UsageError(f"{location}: no such file")
    # One spelling for one file, since fixtures and the ledger match backends by name.
    if path.absolute().is_relative_to(Path.cwd()):
        path = path.absolute().relative_to(Path.cwd())
    return f"{path.as_posix()}:{name}"
