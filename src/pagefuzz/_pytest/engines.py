"""What the tests of a whole engine do."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from pagefuzz._config import spec_from_root
from pagefuzz._engines.fixture import load_workload
from pagefuzz._engines.replay import replay_workload
from pagefuzz._engines.search import EngineSearch
from pagefuzz._engines.session import Session, checked_engine
from pagefuzz._engines.text import finding_text, summary_text
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._pytest.runs import failed
from pagefuzz._pytest.settings import settings_of
from pagefuzz._store.fixture_paths import fixture_paths
from pagefuzz._store.ledger import load_ledger
from pagefuzz._store.model_hub import anchored_model
from pagefuzz._triage.replay import Outcome
from pagefuzz._worker.messages import Unavailable


class EngineTests:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._settings = item, settings_of(item.config)
        self._root = item.config.rootpath

    def search(self, engine: str, flags: tuple[str, ...], model: str | None) -> None:
        settings = self._settings
        if model:
            settings = replace(settings, model=anchored_model(model, self._item.path.parent))
        with (
            self._running(engine) as spec,
            Session(
                spec,
                flags,
                settings.timeout,
                str(self._root),
                load_ledger(Path(settings.regressions)),
            ) as session,
        ):
            search = EngineSearch(session, settings, draws_flags=not flags)
            texts = list(map(finding_text, search.run()))
        report = search.report
        self._item.user_properties += [("seed", settings.seed), ("status", report.status)]
        texts.append(f"seed {settings.seed}\n{summary_text(report)}")
        if report.status != "clean":
            raise failed("\n\n".join(texts))
        print(*texts)

    def replay(self, engine: str) -> None:
        folder, timeout = Path(self._settings.regressions), self._settings.timeout
        with self._running(engine) as spec:
            paths = fixture_paths([folder], of_engines=True) if folder.is_dir() else []
            results = {
                path: replay_workload(spec, fixture, path, timeout, str(self._root))
                for path in paths
                if (fixture := load_workload(path)).engine == spec
            }
        if not results:
            pytest.skip(f"no workloads of {spec} yet")
        texts = defaultdict[Outcome, list[str]](list)
        for path, result in results.items():
            texts[result.outcome].append(f"{path}: {result.detail}")
        if texts[Outcome.FAILED]:
            raise failed("\n\n".join(texts[Outcome.FAILED]))
        if texts[Outcome.KNOWN]:
            pytest.xfail("; ".join(texts[Outcome.KNOWN]))

    @contextmanager
    def _running(self, engine: str) -> Iterator[str]:
        try:
            if ":" in engine:
                yield spec_from_root(engine, self._item.path.parent, self._root)
            else:
                yield checked_engine(engine)
        except Unavailable as reason:
            raise failed(reason.of(engine)) from None
        except (UsageError, ToolError) as error:
            raise failed(str(error)) from None
