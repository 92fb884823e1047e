"""A sweep: one search for each build of a backend's kernels, and a file to resume it from."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._search.events import Event, Finished, Note
from pagefuzz._search.job import Job
from pagefuzz._search.merging import Merger
from pagefuzz._settings import OPT_IN_COMPILES, Settings
from pagefuzz._store.decoding import convert
from pagefuzz._store.files import blaming, read_table, require_writable_file, write_atomically
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Supports
from pagefuzz.scenario._supports import admits
from pagefuzz.scenario._types import Record

# For a backend that declares a range of head sizes, or none.
_USUAL_HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)


class _Progress(Record, frozen=True):
    # By backend and the state of its code, the builds that were clean.
    swept: dict[str, list[str]]


class Sweep:
    def __init__(self, path: Path) -> None:
        require_writable_file(path)
        with blaming(path):
            self._swept = convert(read_table(path), _Progress).swept if path.exists() else {}
        self._path, self._keys = path, dict[str, str]()

    def run(
        self,
        jobs: list[Job],
        run_jobs: Callable[..., bool],
        merger: Merger,
        on_event: Callable[[Job, Event], None],
    ) -> bool:
        """Returns whether it stopped at a finding. After a whole sweep, the next starts anew."""

        def record(job: Job, event: Event) -> None:
            spec, build = job.target.spec, job.stream.partition("/")[2]
            report = merger.searches[job.key]
            if isinstance(event, Finished) and report.status == "clean":
                self._swept.setdefault(self._keys.get(spec, spec), []).append(build)
                self._save()
            elif isinstance(event, Finished) and report.status == "inconclusive":
                merger.record(job.key, spec, Note(f"[{build}]: {report.problem()}"))
            on_event(job, event)

        has_stopped = run_jobs([part for job in jobs for part in self._left(job)], on_event=record)
        if not has_stopped:
            self._swept.clear()
            self._save()
        return has_stopped

    def _left(self, job: Job) -> list[Job]:
        try:
            with Worker(job.target) as worker:
                builds, version = (
                    dict(_builds(worker.info.supports, job.settings)),
                    worker.info.version,
                )
        except (Unavailable, UsageError):
            # Its search says why.
            return [job]
        key = self._keys[job.target.spec] = _key(job.target, version)
        swept = self._swept.get(key, ())
        # A backend's verdict rests on this run, so at least one build is searched.
        left = [name for name in builds if name not in swept] or [*builds][-1:]
        left_out = {f"[{name}]": "swept before this run" for name in builds if name not in left}
        return [
            dataclasses.replace(
                job, settings=builds[name], stream=f"{job.stream}/{name}", left_out=left_out
            )
            for name in left
        ]

    def _save(self) -> None:
        write_atomically(self._path, json.dumps({"swept": self._swept}, indent=2) + "\n")


def _key(target: Target, version: str | None) -> str:
    """What was clean before an edit is swept again."""
    spec = target.spec
    location = Path(target.folder, spec.rpartition(":")[0])
    if location.suffix != ".py":
        return f"{spec} {version}"
    files = filter(Path.is_file, sorted(location.parent.glob("*.py")))
    code = b"".join(each.read_bytes() for each in files)
    return f"{spec} {version} {hashlib.sha256(code).hexdigest()[:8]}"


def _builds(supports: Supports, settings: Settings) -> Iterator[tuple[str, Settings]]:
    """An axis that costs no compile is covered within each search."""
    axes = supports.compiles_on
    dtypes = [each for each in supports.dtypes if each in (settings.dtypes or supports.dtypes)]
    listed = supports.head_dims if isinstance(supports.head_dims, tuple) else _USUAL_HEAD_DIMS
    dims = {dim for dim in listed if admits(supports.head_dims, dim)}
    dims |= {dim for dim, _ in (*supports.head_dim_pairs, *supports.latent_dims)}
    by_dim = {"head_dim", "shapes"} & {*axes} and not (settings.model or settings.around)
    for dtype, dim, feature in product(
        dtypes if "dtype" in axes and dtypes else [None],
        sorted(settings.head_dims or dims) if by_dim else [None],
        [
            None,
            *(axis for axis in OPT_IN_COMPILES if axis in axes and axis not in settings.compile),
        ],
    ):
        name = ", ".join(filter(None, (dtype, dim and f"head size {dim}", feature))) or "all"
        yield (
            name,
            replace(
                settings,
                dtypes=(dtype,) if dtype else settings.dtypes,
                head_dims=(dim,) if dim else settings.head_dims,
                compile=(*settings.compile, feature) if feature else settings.compile,
            ),
        )
