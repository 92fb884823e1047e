"""`[tool.pagefuzz]` in pyproject.toml, with the flags laid over it."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import pytest
from msgspec.structs import asdict, replace

from pagefuzz._errors import UsageError
from pagefuzz._pytest import flags
from pagefuzz._pytest.link import LINK
from pagefuzz._search.options import Options
from pagefuzz._store.decoding import BadField, convert, require
from pagefuzz._store.files import blaming, read_table
from pagefuzz._store.model_config import ModelLayout
from pagefuzz._values import DEFAULT_SECONDS, DEFAULT_TIMEOUT, OptInCompile
from pagefuzz.scenario._types import DType, OptInCheck, Record
from pagefuzz.scenario._validate import MAX_HEAD_DIM

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**7)]
_HeadDim = Annotated[int, msgspec.Meta(ge=1, le=MAX_HEAD_DIM)]


class BackendSettings(Record, frozen=True, kw_only=True, rename="kebab"):
    """What may be set for one backend alone."""

    dtypes: tuple[DType, ...] = ()
    head_dims: tuple[_HeadDim, ...] = ()
    compile: tuple[OptInCompile, ...] = ()
    checks: tuple[OptInCheck, ...] = ()
    time: _Seconds | None = None


class Settings(BackendSettings, frozen=True, kw_only=True):
    backends: tuple[str, ...] = ()
    seed: int | None = None
    examples: Annotated[int, msgspec.Meta(ge=1)] | None = None
    device: Literal["cpu", "cuda"] | None = None
    timeout: _Seconds = DEFAULT_TIMEOUT
    regressions: str = "regressions"
    report: str | None = None
    model: str | None = None
    backend: dict[str, BackendSettings] = msgspec.field(default_factory=dict)

    def options(self, backend: str, stream: str, model: ModelLayout | None) -> Options:
        own = self.backend.get(backend, BackendSettings())
        assert self.seed is not None
        return Options(
            seed=self.seed,
            seconds=own.time or self.time or (None if self.examples else DEFAULT_SECONDS),
            examples=self.examples,
            stream=stream,
            dtypes=own.dtypes or self.dtypes or ([model.dtype] if model and model.dtype else []),
            head_dims=own.head_dims or self.head_dims,
            compiles=own.compile or self.compile,
            checks=own.checks or self.checks,
            timeout=self.timeout,
            regressions=Path(self.regressions),
            huge_pools=True,
            model=model.forms if model else None,
        )


_SETTINGS = pytest.StashKey[Settings]()


def settings_of(config: pytest.Config) -> Settings:
    """Paths in the result are absolute, and it has a seed."""
    if _SETTINGS not in config.stash:
        try:
            config.stash[_SETTINGS] = _with_flags(_from_table(config.rootpath), config)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_SETTINGS]


def from_root(path: Path, config: pytest.Config) -> Path:
    """As it is shown. Backends' files are named from the root folder too."""
    return path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path


def _from_table(root: Path) -> Settings:
    path = root / "pyproject.toml"
    table = read_table(path).get("tool", {}).get("pagefuzz", {}) if path.is_file() else {}
    with blaming(path):
        try:
            _check_backend_tables(table.get("backend", {}) if isinstance(table, dict) else {})
            return _anchored(convert(table, Settings), root)
        except BadField as error:
            raise BadField(f"[tool.pagefuzz] {error}") from None


def _check_backend_tables(tables: Any) -> None:
    """Apart from the rest, since msgspec's errors do not name a dictionary's key."""
    require(isinstance(tables, dict), "backend", 'to name backends, write backends = ["..."]')
    for name, own in tables.items():
        cause = 'expected a table of one backend\'s settings, as in backend.fa3.dtypes = ["..."]'
        require(isinstance(own, dict), f"backend.{name}", cause)
        try:
            convert(own, BackendSettings)
        except BadField as error:
            raise BadField(f"backend.{name}.{error}") from None


def _with_flags(table: Settings, config: pytest.Config) -> Settings:
    given = flags.given(config)
    overruled = {name: unset for name, unset in asdict(BackendSettings()).items() if name in given}
    if given.keys() & {"time", "examples"}:
        table, overruled = replace(table, time=None, examples=None), overruled | {"time": None}
    by_backend = {name: replace(own, **overruled) for name, own in table.backend.items()}
    settings = replace(table, backend=by_backend, **given)
    seed = config.stash[LINK].seed if settings.seed is None else settings.seed
    return _anchored(replace(settings, seed=seed), config.invocation_params.dir)


def _anchored(settings: Settings, folder: Path) -> Settings:
    paths = {name: getattr(settings, name) for name in ("regressions", "report", "model")}
    return replace(settings, **{k: os.path.normpath(folder / v) for k, v in paths.items() if v})
