"""The ledger of known defects: which backends, which versions, and under what condition."""

from pathlib import Path
from typing import Literal

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pagefuzz._errors import UsageError
from pagefuzz._store import conditions
from pagefuzz._store.files import blaming, read_table, require_format
from pagefuzz._verdict import Check
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._types import Record

LEDGER_NAME = "ledger.toml"
FORMAT = 1


class Defect(Record, frozen=True, kw_only=True):
    id: str
    summary: str
    backends: tuple[str, ...]
    checks: tuple[Check, ...]
    when: tuple[str, ...]
    fixtures: tuple[str, ...] = ()
    versions: str = ""
    architectures: tuple[str, ...] = ()
    intermittent: bool = False
    never_run: bool = False
    # For readers only: why the input is valid, and where the defect is reported.
    contract: str = ""
    upstream: str = ""

    def __post_init__(self) -> None:
        SpecifierSet(self.versions)
        for comparison in self.when:
            conditions.parse(comparison)
        if not self.fixtures and not self.never_run:
            raise ValueError("a defect needs a fixture, unless it is marked never_run")

    def applies_to(self, backend: BackendInfo) -> bool:
        if backend.name not in self.backends:
            return False
        if self.architectures and backend.architecture not in self.architectures:
            return False
        if not self.versions:
            return True
        try:
            version = Version(backend.version or "")
        except InvalidVersion:
            raise UsageError(
                f"ledger entry {self.id!r} names versions, but the `version` of {backend.name} "
                f"is {backend.version!r}, which is not a version number"
            ) from None
        return SpecifierSet(self.versions).contains(version, prereleases=True)

    def steps_hit(self, scenario: Scenario) -> set[int]:
        calls = all_call_facts(scenario)
        return {step for step, _, facts in calls if conditions.all_hold(self.when, facts)}


class Ledger(Record, frozen=True, kw_only=True):
    format: Literal[1] = 1
    defects: tuple[Defect, ...] = msgspec.field(default=(), name="defect")

    def for_backend(self, backend: BackendInfo) -> list[Defect]:
        return [defect for defect in self.defects if defect.applies_to(backend)]


def load_ledger(folder: Path) -> Ledger:
    path = folder / LEDGER_NAME
    if not path.exists():
        return Ledger()
    table = read_table(path)
    require_format(path, table, FORMAT)
    with blaming(path):
        ledger = msgspec.convert(table, Ledger)
    ids = [defect.id for defect in ledger.defects]
    for defect in ledger.defects:
        if ids.count(defect.id) > 1:
            raise UsageError(f"{path}: two defects have the id {defect.id!r}")
        for name in defect.fixtures:
            if not (folder / name).is_file():
                raise UsageError(f"{path}: defect {defect.id!r} names {name}, which does not exist")
    return ledger


def ledger_folder_of(fixture: Path) -> Path:
    """The nearest folder above a fixture that has a ledger; else its own."""
    folders = fixture.resolve().parents
    return next((folder for folder in folders if (folder / LEDGER_NAME).is_file()), folders[0])
