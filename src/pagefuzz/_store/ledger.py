"""The ledger of known defects: which backends, which versions, and under what condition."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from pagefuzz._errors import require, within
from pagefuzz._store import conditions
from pagefuzz._store.decoding import convert, require_format
from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._store.files import blaming, read_table
from pagefuzz._store.versions import version_of, versions_in
from pagefuzz._verdict import Check, Failure
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import KNOB_PREFIX, Facts, all_call_facts
from pagefuzz.scenario._types import Record

LEDGER_NAME = "ledger.toml"
SHIPPED = Path(__file__).parents[1] / "regressions"


class Defect(Record, frozen=True, kw_only=True):
    id: str
    summary: str
    backends: tuple[str, ...]
    checks: tuple[Check, ...]
    when: tuple[str, ...]
    # Relative to the ledger in its file, and resolved once it is loaded.
    fixtures: tuple[str, ...] = ()
    versions: str = ""
    torch_versions: str = ""
    architectures: tuple[str, ...] = ()
    intermittent: bool = False
    never_run: bool = False
    # Shows a `never_run` defect without harm, so that the entry can expire.
    canary: str | None = None
    max_overrun: Annotated[int, msgspec.Meta(ge=1)] | None = None
    # For readers only: why the input is valid, and where the defect is reported.
    contract: str = ""
    upstream: str = ""

    def __post_init__(self) -> None:
        require(self.backends, "backends", "it is empty, so the entry would never apply")
        require(self.checks, "checks", "it is empty, so the entry would match no failure")
        versions_in(self.versions)
        versions_in(self.torch_versions, "torch_versions")
        for index, name in enumerate(self.architectures):
            cause = f"{name!r} would match no device; write cpu, or as in sm90 or gfx942"
            require(re.fullmatch(r"cpu|sm\d+|gfx[\da-f]+", name), f"architectures[{index}]", cause)
        conditions.validate(self.when)
        cause = "a defect needs a fixture, unless it is marked never_run"
        require(self.fixtures or self.never_run, "fixtures", cause)
        cause = 'it needs checks = ["guards"]'
        require(not self.max_overrun or self.checks == ("guards",), "max_overrun", cause)
        require(not self.canary or self.never_run, "canary", "it needs never_run = true")

    @property
    def evidence(self) -> tuple[str, ...]:
        """The fixtures that tell whether the defect is still there."""
        return tuple(filter(None, [self.canary])) if self.never_run else self.fixtures

    def lists(self, fixture: Path) -> bool:
        return str(fixture.resolve()) in (*self.fixtures, self.canary)

    def is_unsafe_on(self, device: str) -> bool:
        """Only then are steps kept from running. After a crash on a CPU, a restart is cheap."""
        crashes_gpu = "crash" in self.checks and device != "cpu"
        return self.never_run or "hang" in self.checks or crashes_gpu

    def covers(self, failure: Failure) -> bool:
        if self.max_overrun:
            return failure.overrun is not None and failure.overrun <= self.max_overrun
        return failure.check in self.checks or (failure.check == "lse" and "output" in self.checks)

    def applies_to(self, backend: BackendInfo) -> bool:
        if backend.name not in self.backends:
            return False
        if self.architectures and backend.architecture not in self.architectures:
            return False
        if backend.torch_version not in versions_in(self.torch_versions):
            return False
        if not self.versions:
            return True
        return version_of(backend.name, backend.version, self.id) in versions_in(self.versions)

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


_Entry = TypeVar("_Entry", Defect, EngineDefect)


class Ledger(Record, frozen=True, kw_only=True):
    format: Literal[1] = 1
    # Whether the entries that are installed with pagefuzz apply too.
    shipped: bool = True
    defects: tuple[Defect, ...] = msgspec.field(default=(), name="defect")
    engine_defects: tuple[EngineDefect, ...] = msgspec.field(default=(), name="engine_defect")

    def for_backend(self, backend: BackendInfo) -> list[Defect]:
        return [defect.of(backend) for defect in self.defects if defect.applies_to(backend)]


def load_ledger(*folders: Path) -> Ledger:
    """The folders' entries, then the installed ones. The first with an id stands."""
    own = [_read(folder) for folder in folders if (folder / LEDGER_NAME).exists()]
    shipped = _read(SHIPPED)
    if not all(ledger.shipped for ledger in own):
        # What may take a GPU down stays off in any case.
        shipped = Ledger(defects=tuple(each for each in shipped.defects if each.never_run))
    ledgers = [*own, shipped]
    return Ledger(
        defects=_first_of_each(each for ledger in ledgers for each in ledger.defects),
        engine_defects=_first_of_each(x for ledger in ledgers for x in ledger.engine_defects),
    )


def _first_of_each(entries: Iterable[_Entry]) -> tuple[_Entry, ...]:
    by_id: dict[str, _Entry] = {}
    for entry in entries:
        by_id.setdefault(entry.id, entry)
    return tuple(by_id.values())


def _read(folder: Path) -> Ledger:
    path = folder / LEDGER_NAME
    table = read_table(path)

    def resolved(name: str, field: str) -> str:
        require((folder / name).is_file(), field, f"{name} does not exist in {folder}")
        return str((folder / name).resolve())

    with blaming(path):
        require_format(table, newest=1)
        ledger, defects = convert(table, Ledger), list[Defect]()
        for key, entries in (("defect", ledger.defects), ("engine_defect", ledger.engine_defects)):
            ids = [each.id for each in entries]
            for index, id in enumerate(ids):
                require(
                    id not in ids[:index], f"{key}[{index}].id", f"two defects have the id {id!r}"
                )
        for index, each in enumerate(ledger.defects):
            with within(f"defect[{index}]."):
                fixtures = tuple(resolved(name, "fixtures") for name in each.fixtures)
                canary = each.canary and resolved(each.canary, "canary")
            defects.append(replace(each, fixtures=fixtures, canary=canary))
    return replace(ledger, defects=tuple(defects))


def ledger_folder_of(fixture: Path) -> Path:
    """The nearest folder above a fixture that has a ledger; else its own."""
    folders = fixture.resolve().parents
    return next((folder for folder in folders if (folder / LEDGER_NAME).is_file()), folders[0])
