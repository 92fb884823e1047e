"""The hooks. Each returns at once, having imported little, unless pagefuzz is in use."""

from collections.abc import Generator
from pathlib import Path

import pytest

from pagefuzz._pytest.controller import Controller
from pagefuzz._pytest.link import LINK, WORKER_INPUT, RemoteLink
from pagefuzz._pytest.settings import add_flags, flags_of, settings_of


def pytest_addoption(parser: pytest.Parser) -> None:
    add_flags(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "pagefuzz: a test that fuzzes a backend or replays a fixture"
    )
    # Taken out, since other plug-ins may expect plain data there.
    if given := getattr(config, "workerinput", {}).pop(WORKER_INPUT, None):
        config.stash[LINK] = RemoteLink(given)
    else:
        config.stash[LINK] = Controller(config)
        config.pluginmanager.register(config.stash[LINK])
    if flags_of(config) or _has_table(config):
        settings_of(config)


@pytest.fixture
def pagefuzz_engine(request: pytest.FixtureRequest) -> object:
    """What the tests of `engine_suite` run."""
    from pagefuzz._pytest.engines import EngineTests

    return EngineTests(request.node)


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
        from pagefuzz._pytest import configured

        # With this path, the hooks of the root folder's conftest.py apply to them.
        module = pytest.Module.from_parent(session, path=config.rootpath, nodeid="pagefuzz")
        module.obj = configured
        items.extend(session.genitems(module))
    result = yield
    if (workers := config.stash[LINK].searchers) > 1:
        _spread_searches(items, workers)
    return result


def _kind(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("pagefuzz")
    return marker.args[0] if marker and marker.args else None


def _has_table(config: pytest.Config) -> bool:
    path = config.rootpath / "pyproject.toml"
    return path.is_file() and b"tool.pagefuzz" in path.read_bytes()


def _names_backends(config: pytest.Config) -> bool:
    """The table counts only in a run of the whole project, not of the files that were listed."""
    if "backends" in flags_of(config):
        return True
    listed = config.args_source is config.ArgsSource.ARGS
    if not _has_table(config) or (listed and not all(Path(each).is_dir() for each in config.args)):
        return False
    return bool(settings_of(config).backends)


def _spread_searches(items: list[pytest.Item], workers: int) -> None:
    """xdist gives a worker consecutive tests, which would queue every search on one worker."""
    searches = [item for item in items if _kind(item) == "fuzz"]
    if searches and len(items) >= 2 * workers:
        total, place = len(items), 0
        items[:] = [item for item in items if _kind(item) != "fuzz"]
        for number, item in enumerate(searches):
            items.insert(place, item)
            # xdist's first chunks, and then the most tests that it lets a worker hold.
            place += max(2, (total // 4 if number < workers else (total - place) // 2) // workers)
