"""Which searches and replays a `suite()` stands for."""

import importlib.metadata
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from pagefuzz._config import spec_from_root, with_checked_tables
from pagefuzz._errors import UsageError
from pagefuzz._pytest.link import LINK, Link
from pagefuzz._pytest.runs import Broken, Fuzz, Replay, failed
from pagefuzz._pytest.settings import flags_of, from_root, settings_of
from pagefuzz._settings import Settings
from pagefuzz._store.fixture import load_fixture
from pagefuzz._worker.messages import Target
from pagefuzz.backends._registry import is_registered, registered


def parametrize(metafunc: pytest.Metafunc, kind: str, given: Sequence[str]) -> None:
    config, settings = metafunc.config, settings_of(metafunc.config)
    if "backends" in flags_of(config):
        specs, folder = settings.backends, config.invocation_params.dir
    elif given:
        specs, folder = tuple(given), metafunc.definition.path.parent
    else:
        specs, folder = settings.backends, config.rootpath
    try:
        named = list(dict.fromkeys(spec_from_root(spec, folder, config.rootpath) for spec in specs))
        settings = with_checked_tables(settings, config.rootpath)
    except UsageError as error:
        raise failed(str(error)) from None
    link = config.stash[LINK]
    stored = link.stored()  # now, before any search has added to them

    targets = {
        spec: Target(spec, settings.device, folder=str(config.rootpath))
        for spec in named or registered()
    }
    cases: Iterator[tuple[str, object]]
    if kind == "fuzz":
        cases = _searches(targets, settings, bool(named), link)
    else:
        cases = _replays(targets, settings, bool(named), stored)
    empty = f"no fixtures yet in {from_root(Path(settings.regressions), config)}"
    nothing = pytest.param(None, id="none", marks=pytest.mark.skip(reason=empty))
    params = [pytest.param(case, id=name) for name, case in cases]
    metafunc.parametrize("pagefuzz_case", params or [nothing])


def _searches(
    targets: dict[str, Target], settings: Settings, required: bool, link: Link
) -> Iterator[tuple[str, Fuzz]]:
    """Enough streams of scenarios to keep every worker busy."""
    likely = [spec for spec in targets if required or _looks_present(spec, settings.device)]
    likely = likely if required else link.agreed("present", likely)
    streams = {spec: len(range(i, link.searchers, len(likely))) for i, spec in enumerate(likely)}
    for spec in sorted(targets, key=lambda spec: spec not in likely):
        for stream in range(1, max(1, streams.get(spec, 0)) + 1):
            search = Fuzz(targets[spec], settings, f"{stream}{link.stream_suffix}", required)
            yield f"{spec}-{stream}", search


def _looks_present(spec: str, device: str | None) -> bool:
    """A guess that imports nothing. It only shares out workers: every backend is tried."""
    entry = registered()[spec]
    has_gpu = device != "cpu" and any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    if entry.gpu_only and not has_gpu:
        return False
    return any(importlib.metadata.distributions(name=entry.distribution or "pagefuzz"))


def _replays(
    targets: dict[str, Target], settings: Settings, required: bool, stored: Sequence[str]
) -> Iterator[tuple[str, Replay | Broken]]:
    for name in stored:
        path = Path(settings.regressions, name)
        if not path.exists():
            yield name, Broken(f"{path} is missing here; every host needs the same regressions")
            continue
        try:
            fixture = load_fixture(path)
        except UsageError as error:
            yield name, Broken(str(error))
            continue
        own = fixture.backend
        if own in targets or (own and not required and is_registered(own)):
            target = targets.get(own or "") or Target(own or "", settings.device)
            yield name, Replay(target, settings, path, fixture, required)
        elif required or not own:
            for spec, target in targets.items():
                yield f"{name}-{spec}", Replay(target, settings, path, fixture, required)
        else:
            advice = "name it in suite(), in [tool.pagefuzz] or with --fuzz-backend"
            yield name, Broken(f"{path} names {own}, which is not a registered backend; {advice}")
