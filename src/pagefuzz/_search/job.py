"""One search to run: a backend, its settings, and a stream of scenarios of its own."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._settings import CACHE_DTYPE_NAMES, Settings
from pagefuzz._store.fixture import load_fixture, model_notes
from pagefuzz._store.model_config import ModelLayout, read_model
from pagefuzz._store.model_fit import by_tensor_parallel_size
from pagefuzz._store.model_hub import config_of
from pagefuzz._worker.messages import Target
from pagefuzz.scenario import Layer, Scenario

_MOST_FINDINGS = 10


@dataclass(frozen=True, kw_only=True)
class Job:
    target: Target
    settings: Settings
    # Tells apart the shards and workers of one run.
    stream: str = "1"
    # Whether a backend that cannot run here is an error, and not a skip.
    required: bool = True
    # Benchmarks leave these out.
    huge_pools: bool = True
    # What the files `settings.model` and `settings.around` hold. Engines run a model in
    # several forms.
    model: tuple[tuple[Layer, ...], ...] | None = None
    around: Scenario | None = None
    notes: tuple[str, ...] = ()
    # What the run does not test, and why.
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[Target, str]:
        return self.target, self.stream

    @property
    def max_findings(self) -> int:
        return 1 if self.settings.exitfirst else _MOST_FINDINGS

    @property
    def min_scenarios(self) -> int:
        """How many it must check to be clean."""
        floor, examples = self.settings.min_scenarios, self.settings.examples
        return min(floor, examples or floor) if self.settings.time else examples or floor


def load_jobs(settings: Settings, targets: list[Target], required: bool) -> list[Job]:
    """One for each target. Reads the files that the settings name."""
    model = _model(settings.model, settings) if settings.model else None
    if model and model.dtype and not settings.dtypes:
        settings = replace(settings, dtypes=(model.dtype,))
    around, notes = None, model.notes if model else ()
    if settings.around:
        around = load_fixture(Path(settings.around)).scenario
        notes = tuple(model_notes(Path(settings.around)))
    return [
        Job(
            target=target,
            settings=settings.for_backend(target.spec),
            stream=str(int(settings.shard.partition("/")[0])),
            required=required,
            model=model.forms if model else None,
            around=around,
            notes=notes,
        )
        for target in targets
    ]


def _model(name: str, settings: Settings) -> ModelLayout:
    path, notes = config_of(name)
    dtype = CACHE_DTYPE_NAMES.get(settings.cache_dtype or "auto", settings.cache_dtype)
    model = read_model(path).with_cache_dtype(dtype)
    # Heads that do not split are the user's mistake, and no backend's limit.
    by_tensor_parallel_size(model.layers, settings.tensor_parallel_size)
    return dataclasses.replace(model, notes=(*notes, *model.notes))
