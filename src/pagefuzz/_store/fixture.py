"""A fixture: a scenario, and the record of how a backend failed on it."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import asdict, replace

from pagefuzz._errors import BadField, UsageError, require, within
from pagefuzz._logs import encodable
from pagefuzz._spelling import closest
from pagefuzz._store.compact import CompactScenario, Table, compacted, expanded
from pagefuzz._store.decoding import convert, require_format
from pagefuzz._store.files import blaming, read_table, write_atomically
from pagefuzz._store.fixture_paths import WORKLOAD_SUFFIX
from pagefuzz._store.incident import Incident
from pagefuzz._store.incident_faults import MetadataFault
from pagefuzz._store.incident_scenario import read_incident
from pagefuzz._store.ledger import LEDGER_NAME
from pagefuzz._store.model_config import read_model
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import with_cache_form
from pagefuzz.scenario._types import Record
from pagefuzz.scenario._validate import validate

# A scenario of no more bytes than this reads best in full.
_SHORT_BYTES = 2000
# A larger grid of errors would dwarf the scenario, and a replay makes it again.
_MOST_ERRORS = 512


class Recurrence(Record, frozen=True, kw_only=True):
    failed: int
    runs: int

    def runs_for(self, failures: int) -> int:
        """How many runs would be expected to give so many."""
        return failures * self.runs // max(1, self.failed)


class Fixture(Record, frozen=True, kw_only=True):
    format: Literal[1]
    backend: str | None = None
    version: str | None = None
    device: str | None = None
    torch: str | None = None
    failure: Failure | None = None
    needs: tuple[str, ...] = ()
    shrunk: bool = False
    intermittent: Recurrence | None = None
    preceded_by: tuple[Scenario, ...] = ()
    scenario: Scenario

    @property
    def scenarios(self) -> tuple[Scenario, ...]:
        """In the order in which they run."""
        return (*self.preceded_by, self.scenario)

    def on(self, supports: Supports) -> Self:
        """As it is run on such a backend."""
        return self


class IncidentCase(Fixture, frozen=True, kw_only=True):
    """Its data is only a stand-in for the engine's, so a replay tries several sets."""

    # Of `layout` and `storage`, those that its file leaves to the backend.
    open_keys: tuple[str, ...] = ()

    def on(self, supports: Supports) -> Self:
        scenarios = list(self.scenarios)
        for key in self.open_keys:
            scenarios = [with_cache_form(x, key, getattr(supports, f"{key}s")) for x in scenarios]
        return replace(self, preceded_by=tuple(scenarios[:-1]), scenario=scenarios[-1])


class _CompactFixture(Fixture, frozen=True, kw_only=True):
    format: Literal[2]  # type: ignore[assignment]
    preceded_by: tuple[CompactScenario, ...] = ()
    scenario: CompactScenario


def load_fixture(path: Path) -> Fixture:
    """From a saved fixture, or from an incident."""
    if path.name.endswith(WORKLOAD_SUFFIX):
        raise UsageError(f"{path}: it is a whole engine's workload, which only `replay` takes")
    table = read_table(path)
    is_incident = _is_incident(table)
    with blaming(path):
        require_format(table, newest=1 if is_incident else 2)
        if path.name == LEDGER_NAME:
            raise BadField("it is the ledger, not a fixture or an incident")
        if "model_type" in table:
            raise BadField(
                "it is a model's config, not a fixture or an incident; "
                "in a folder of fixtures, name it config.json or NAME.config.json"
            )
        if is_incident:
            try:
                return _of_incident(table, path.parent)
            except MetadataFault as fault:
                raise MetadataFault(f"{path}: {fault}") from None
        is_compact = table.get("format") == 2
        fixture = convert(table, _CompactFixture if is_compact else Fixture)
        if is_compact:
            fixture = convert(_map_scenarios(table, expanded) | {"format": 1}, Fixture)
        _map_scenarios(asdict(fixture), validate)
    return _without_stale_place(fixture)


def _of_incident(table: Table, folder: Path) -> IncidentCase:
    incident, scenario = read_incident(table, folder)
    earlier, parts = [], [incident, *(incident.pools or ())]
    for index, each in enumerate(incident.preceded_by):
        with within(f"preceded_by[{index}]."):
            require("preceded_by" not in each, "preceded_by", "list them all at the top level")
            keys, its_scenario = read_incident(each, folder)
            earlier.append(its_scenario)
            parts += [keys, *(keys.pools or ())]
    with within("intermittent."):
        rate = None if incident.intermittent is None else convert(incident.intermittent, Recurrence)
    history: Table = {"preceded_by": tuple(earlier), "intermittent": rate}
    open_keys = tuple(k for k in ("layout", "storage") if not any(getattr(x, k) for x in parts))
    return IncidentCase(
        format=1, backend=incident.backend, scenario=scenario, open_keys=open_keys, **history
    )


def _map_scenarios(fixture: Table, function: Callable[[Any], Any]) -> Table:
    def mapped(field: str, scenario: Any) -> Any:
        with within(f"{field}."):
            return function(scenario)

    earlier = [mapped(f"preceded_by[{i}]", s) for i, s in enumerate(fixture.get("preceded_by", ()))]
    last = {"scenario": mapped("scenario", fixture["scenario"])}
    return fixture | ({"preceded_by": earlier} if earlier else {}) | last


def _is_incident(table: dict[str, Any]) -> bool:
    """A file with a misspelt `scenario` is a fixture, and gets a fixture's message."""
    if table.keys() & {"scenario", "failure"}:
        return False
    unknown = table.keys() - set(Incident.__struct_fields__)
    return not closest("scenario", unknown)


def _without_stale_place(fixture: Fixture) -> Fixture:
    """Someone who edits the scenario may remove the step or row that the record points at."""
    failure, steps = fixture.failure, fixture.scenario.steps
    if failure is None:
        return fixture
    rows = {index: len(step.rows) for index, step in enumerate(steps)}
    heads = {layer.id: layer.q_heads for layer in fixture.scenario.layers if layer.kv_heads}

    def exists(outer: int | None, inner: int | None, counts: dict[int, int]) -> bool:
        return outer is None or 0 <= (inner or 0) < counts.get(outer, 0)

    if exists(failure.step, failure.row, rows) and exists(failure.layer, failure.head, heads):
        return fixture
    unplaced = dict.fromkeys(("step", "layer", "row", "head", "diagnosis", "errors"))
    return replace(fixture, failure=replace(failure, **unplaced))


def model_notes(path: Path) -> tuple[str, ...]:
    """For a file that loads: what an incident's model has that its scenario does not show."""
    model = read_table(path).get("model") if path.is_file() else None
    return read_model(path.parent / model, for_incident=True).notes if model is not None else ()


def file_name(fixture: Fixture) -> str:
    """The same case has the same name, so two runs that find it write one file."""
    backend = (fixture.backend or "any").replace(".py:", "-")
    if ":" in (fixture.backend or ""):
        backend = backend.rpartition("/")[2]
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", backend).strip("-")[:60]
    fixture = _canonical(fixture)
    case = msgspec.json.encode([encodable(fixture.backend), fixture.preceded_by, fixture.scenario])
    check = fixture.failure.check if fixture.failure else "case"
    return f"{slug}-{check}-{hashlib.sha256(case).hexdigest()[:8]}.json"


def save_fixture(fixture: Fixture, folder: Path) -> Path:
    path, failure = folder / file_name(fixture), fixture.failure
    if failure and sum(map(len, failure.errors or ())) > _MOST_ERRORS:
        fixture = replace(fixture, failure=replace(failure, errors=None))
    write_atomically(path, laid_out(_shortest(_canonical(fixture))) + "\n")
    return path


def _shortest(fixture: Fixture) -> Table:
    """Format 2 only if it halves a long scenario, since older releases cannot open it."""
    table: Table = msgspec.to_builtins(fixture)
    size, short = len(msgspec.json.encode(fixture.scenarios)), _map_scenarios(table, compacted)
    short_size = len(msgspec.json.encode([short.get("preceded_by", ()), short["scenario"]]))
    return short | {"format": 2} if size > max(_SHORT_BYTES, 2 * short_size) else table


def _canonical(fixture: Fixture) -> Fixture:
    """Equal fixtures encode alike. msgspec omits a default only if it is the very same object."""
    copy = msgspec.convert(msgspec.to_builtins(fixture), Fixture)

    def canonical(scenario: Scenario) -> Scenario:
        # A copy is never the default, so the recipe is always written.
        data, knobs = replace(scenario.data), dict(sorted(scenario.knobs.items()))
        return replace(scenario, data=data, knobs=knobs)

    earlier = tuple(map(canonical, copy.preceded_by))
    return replace(copy, scenario=canonical(copy.scenario), preceded_by=earlier)


def laid_out(value: Any, indent: str = "") -> str:
    """JSON with one line for each row, layer and pool, so that a diff shows what changed."""
    inner = indent + "  "
    if isinstance(value, dict) and ("message" in value or any(map(_lists_objects, value.values()))):
        items = [f"{json.dumps(key)}: {laid_out(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list | tuple) and _lists_objects(value):
        items = [laid_out(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value, ensure_ascii=False)
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"


def _lists_objects(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_lists_objects, value.values()))
    return isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value)
