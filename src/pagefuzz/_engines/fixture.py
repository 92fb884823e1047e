"""A workload on which an engine failed, as a file."""

import hashlib
import re
from pathlib import Path
from typing import Literal

import msgspec

from pagefuzz._engines.protocol import Setup
from pagefuzz._errors import in_range, within
from pagefuzz._logs import encodable
from pagefuzz._store.decoding import convert, require_format
from pagefuzz._store.files import blaming, read_table, write_atomically
from pagefuzz._store.fixture import Recurrence, laid_out
from pagefuzz._store.fixture_paths import STEPS_SUFFIX, WORKLOAD_SUFFIX
from pagefuzz._verdict import Failure
from pagefuzz.scenario._types import Record
from pagefuzz.scenario._validate import MAX_LAYERS, validate_layer
from pagefuzz.scenario._workload import Workload, validate_workload


class WorkloadFixture(Record, frozen=True, kw_only=True):
    format: Literal[1]
    engine: str
    version: str | None = None
    failure: Failure | None = None
    needs: tuple[str, ...] = ()
    shrunk: bool = False
    intermittent: Recurrence | None = None
    setup: Setup
    preceded_by: tuple[Workload, ...] = ()
    workload: Workload


def load_workload(path: Path) -> WorkloadFixture:
    table = read_table(path)
    with blaming(path):
        require_format(table, newest=1)
        fixture = convert(table, WorkloadFixture)
        in_range("setup.layers", len(fixture.setup.layers), 1, MAX_LAYERS, "layers")
        for index, layer in enumerate(fixture.setup.layers):
            with within(f"setup.layers[{index}]."):
                in_range("kv_heads", layer.kv_heads, 1, layer.q_heads)
                validate_layer(layer)
        earlier = {f"preceded_by[{i}]": each for i, each in enumerate(fixture.preceded_by)}
        for field, workload in (earlier | {"workload": fixture.workload}).items():
            with within(f"{field}."):
                validate_workload(workload)
    return fixture


def path_of(fixture: WorkloadFixture, folder: Path) -> Path:
    """The same case has the same name, so two runs that find it write one file."""
    assert fixture.failure is not None
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", fixture.engine.rpartition(":")[2])[:60]
    case = encodable([fixture.engine, fixture.setup, fixture.preceded_by, fixture.workload])
    digest = hashlib.sha256(msgspec.json.encode(case)).hexdigest()[:8]
    return folder / f"{slug}-{fixture.failure.check}-{digest}{WORKLOAD_SUFFIX}"


def steps_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(WORKLOAD_SUFFIX) + STEPS_SUFFIX)


def save(value: object, path: Path) -> None:
    write_atomically(path, laid_out(encodable(value)) + "\n")
