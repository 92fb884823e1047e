"""The hooks. Each returns at once, having imported nothing, unless pagefuzz is in use."""

import random
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pagefuzz._pytest import flags

if TYPE_CHECKING:
    from pagefuzz._pytest.outcome import Outcomes

SEED = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.add_flags(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "pagefuzz: a test that fuzzes a backend or replays a fixture"
    )
    from_controller = getattr(config, "workerinput", None)
    if from_controller:
        config.stash[SEED] = from_controller["pagefuzz_seed"]
    else:
        config.stash[SEED] = random.SystemRandom().randrange(10**6)
        config.pluginmanager.register(_Controller(config))
    if flags.given(config) or _has_table(config):
        from pagefuzz._pytest.settings import settings_of

        settings_of(config)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["pagefuzz_seed"] = node.config.stash[SEED]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("pagefuzz")
    if marker and marker.args:
        from pagefuzz._pytest.cases import parametrize

        parametrize(metafunc, *marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, object, object]:
    if _names_backends(config) and not any(map(_kind, items)):
        path = Path(__file__).with_name("configured.py")
        module = pytest.Module.from_parent(session, path=path, nodeid="pagefuzz")
        items.extend(session.genitems(module))
    result = yield
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        _spread_searches(items, workers)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # xdist sends a report's attributes to the controller, which may be on another host.
    if call.when == "call" and hasattr(item, "pagefuzz_result"):
        vars(report)["pagefuzz_result"] = item.pagefuzz_result
    return report


def _kind(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("pagefuzz")
    return marker.args[0] if marker and marker.args else None


def _has_table(config: pytest.Config) -> bool:
    path = config.rootpath / "pyproject.toml"
    return path.is_file() and b"tool.pagefuzz" in path.read_bytes()


def _names_backends(config: pytest.Config) -> bool:
    """The table counts only in a run of the whole project, not of the files that were listed."""
    if "backends" in flags.given(config):
        return True
    listed = config.args_source is config.ArgsSource.ARGS
    if not _has_table(config) or (listed and not all(Path(each).is_dir() for each in config.args)):
        return False
    from pagefuzz._pytest.settings import settings_of

    return bool(settings_of(config).backends)


def _spread_searches(items: list[pytest.Item], workers: int) -> None:
    """xdist deals out runs of neighbours, which would queue every search on one worker."""
    searches = [item for item in items if _kind(item) == "fuzz"]
    if searches and len(items) >= 2 * workers:
        first_deal = max(2, len(items) // workers // 4)
        items[:] = [item for item in items if _kind(item) != "fuzz"]
        for number, item in enumerate(searches):
            items.insert(number * first_deal, item)


class _Controller:
    """Gathers the results, in the process that prints them."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.outcomes: Outcomes | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "pagefuzz_result", None):
            from pagefuzz._pytest.outcome import Outcomes

            self.outcomes = self.outcomes or Outcomes(self.config)
            self.outcomes.add(report, result)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.outcomes:
            self.outcomes.finish(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.outcomes:
            terminalreporter.section("pagefuzz")
            terminalreporter.write_line(self.outcomes.summary())
