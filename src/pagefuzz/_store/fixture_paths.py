"""Which files in a folder are fixtures or incidents."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._store.files import blaming
from pagefuzz._store.ledger import LEDGER_NAME

# A whole engine's fixture, and its steps as an incident, which is replayed only by name.
WORKLOAD_SUFFIX, STEPS_SUFFIX = ".workload.json", ".workload-steps.json"


def fixture_paths(paths: Iterable[Path], of_engines: bool = False) -> list[Path]:
    """Files stand for themselves, and folders for the fixtures and incidents under them."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        for file in sorted(_cases_under(path)) if path.is_dir() else [path]:
            if file.name.endswith(WORKLOAD_SUFFIX) == of_engines:
                found.setdefault(file.resolve(), file)
    return list(found.values())


def _cases_under(folder: Path) -> Iterator[Path]:
    """Follows symlinks, but last: what has several paths is given once, by the most direct."""
    waiting, seen = deque([folder]), set()
    while waiting:
        path = waiting.popleft()
        with blaming(path):
            if path.is_symlink() and not path.exists():
                raise UsageError(f"{path}: it is a broken link, which may hide fixtures; remove it")
            if (real := path.resolve()) in seen or not (path.is_dir() or _is_case(path)):
                continue
            seen.add(real)
            if not path.is_dir():
                yield path
                continue
            # Hidden files are editors' and operating systems' own, such as `._name.json`.
            for each in sorted(each for each in path.iterdir() if not each.name.startswith(".")):
                (waiting.append if each.is_symlink() else waiting.appendleft)(each)


def _is_case(path: Path) -> bool:
    # A model's config may lie beside the incident that names it.
    other = path.name == LEDGER_NAME or re.fullmatch(r"(.*\.)?config\.json", path.name)
    is_steps = path.name.endswith(STEPS_SUFFIX)
    return path.suffix.lower() in (".json", ".toml") and not (other or is_steps)
