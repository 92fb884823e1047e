"""The ledger of known defects: which backends, which versions, and under what condition."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from pagefuzz._errors import UsageError
from pagefuzz._store import conditions
from pagefuzz._store.decoding import BadField, convert, require
from pagefuzz._store.files import blaming, read_table, require_format
from pagefuzz._verdict import Check, Failure
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import KNOB_PREFIX, Facts, all_call_facts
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
    max_overrun: Annotated[int, msgspec.Meta(ge=1)] | None = None
    # For readers only: why the input is valid, and where the defect is reported.
    contract: str = ""
    upstream: str = ""

    def __post_init__(self) -> None:
        require(self.backends, "backends", "it is empty, so the entry would never apply")
        require(self.checks, "checks", "it is empty, so the entry would match no failure")
        try:
            SpecifierSet(self.versions)
        except InvalidSpecifier:
            cause = f"{self.versions!r} is not a range such as '>=2.7,<2.9' or '==2.8.3'"
            raise BadField(f"versions: {cause}") from None
        for index, name in enumerate(self.architectures):
            cause = f"{name!r} would match no device; write cpu, or as in sm90"
            require(re.fullmatch(r"cpu|sm\d+", name), f"architectures[{index}]", cause)
        for index, comparison in enumerate(self.when):
            try:
                conditions.parse(comparison)
            except ValueError as error:
                raise BadField(f"when[{index}]: {error}") from None
        cause = "a defect needs a fixture, unless it is marked never_run"
        require(self.fixtures or self.never_run, "fixtures", cause)
        cause = 'it needs checks = ["guards"]'
        require(not self.max_overrun or self.checks == ("guards",), "max_overrun", cause)

    @property
    def harms_nothing_else(self) -> bool:
        """Such calls still run, and all else that they do is judged."""
        return not self.never_run and (self.checks == ("lse",) or bool(self.max_overrun))

    def covers(self, failure: Failure) -> bool:
        if self.max_overrun:
            return failure.overrun is not None and failure.overrun <= self.max_overrun
        return failure.check in self.checks or (failure.check == "lse" and "output" in self.checks)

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

    def of(self, backend: BackendInfo) -> "Defect":
        knobs = backend.supports.knobs.items()
        defaults: Facts = {KNOB_PREFIX + name: values[0] for name, values in knobs}
        return _DefectOfBackend(**msgspec.structs.asdict(self), default_knobs=defaults)

    def is_met_by(self, call: Facts) -> bool:
        return conditions.all_hold(self.when, call)

    def steps_hit(self, scenario: Scenario) -> set[int]:
        return {step for step, _, facts in all_call_facts(scenario) if self.is_met_by(facts)}


class _DefectOfBackend(Defect, frozen=True, kw_only=True):
    """Plain cases and incidents set no knobs, and run with the backend's first values."""

    default_knobs: Facts

    def is_met_by(self, call: Facts) -> bool:
        return super().is_met_by(self.default_knobs | call)


class Ledger(Record, frozen=True, kw_only=True):
    format: Literal[1] = 1
    defects: tuple[Defect, ...] = msgspec.field(default=(), name="defect")

    def for_backend(self, backend: BackendInfo) -> list[Defect]:
        return [defect.of(backend) for defect in self.defects if defect.applies_to(backend)]


def load_ledger(folder: Path) -> Ledger:
    path = folder / LEDGER_NAME
    if not path.exists():
        return Ledger()
    table = read_table(path)
    require_format(path, table, FORMAT)
    with blaming(path):
        ledger = convert(table, Ledger)
        first: dict[str, int] = {}
        for index, defect in enumerate(ledger.defects):
            is_new = first.setdefault(defect.id, index) == index
            require(is_new, f"defect[{index}].id", f"two defects have the id {defect.id!r}")
            for name in defect.fixtures:
                exists = (folder / name).is_file()
                require(exists, f"defect[{index}].fixtures", f"{name} does not exist in {folder}")
    return ledger


def ledger_folder_of(fixture: Path) -> Path:
    """The nearest folder above a fixture that has a ledger; else its own."""
    folders = fixture.resolve().parents
    return next((folder for folder in folders if (folder / LEDGER_NAME).is_file()), folders[0])
