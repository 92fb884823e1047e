"""pagefuzz in your own tests. Importing this module does not load torch.

`suite` makes pytest tests that fuzz and replay. `check` and `step_tensors` are for a `@given` test.
"""

import shlex
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import hypothesis
import pytest
from hypothesis.control import current_build_context

from pagefuzz._report.text import failure_text, title
from pagefuzz._store.fixture import Fixture
from pagefuzz.backends._protocol import Unsupported
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

__all__ = ["check", "engine_suite", "step_tensors", "suite", "supports_of"]

Backend = str | Callable[..., Any]


def check(backend: Backend, scenario: Scenario, *, device: str | None = None) -> None:
    """Runs one scenario in this process, and raises AssertionError if any check fails.

    `backend` is an adapter function or class, or a name as `suite` takes them. With no `device`, a
    GPU is used if it can be. A scenario that cannot be judged never passes: Hypothesis discards
    it, and outside a `@given` test it raises `Unsupported`, or MemoryError.
    """
    __tracebackhide__ = True
    from pagefuzz._worker.in_process import host_of

    host = host_of(backend, device)
    validate(scenario)
    if refused := refusal(host.info.supports, scenario):
        _discard(Unsupported(f"{host.info.name} does not declare {refused}"))
    verdict = host.run(scenario)
    if not verdict.failures:
        if verdict.refusal:
            _discard(Unsupported(f"{host.info.name} refused: {verdict.refusal}"))
        if verdict.out_of_memory:
            _discard(MemoryError("memory was short, so the scenario was not judged"))
        return
    failure = verdict.failures[0]
    # A diagnosis takes far longer than a run, so only the example that is shown gets one.
    is_shown = not hypothesis.currently_in_test_context() or current_build_context().is_final
    if is_shown and not verdict.poisoned:
        explained = host.run(scenario, explain=True).failures
        failure = next((each for each in explained if each.check == failure.check), failure)
    text = failure_text(Fixture(format=1, scenario=scenario), failure)
    raise AssertionError(f"{title(host.info.name, failure)}\n{text}")


def _discard(reason: Exception) -> NoReturn:
    if hypothesis.currently_in_test_context():
        hypothesis.event(str(reason))
        hypothesis.reject()
    raise reason


def supports_of(backend: Backend, *, device: str | None = None) -> Supports:
    """What the backend declares, or turns on by naming arguments. Give it to `scenarios()`."""
    from pagefuzz._worker.in_process import host_of

    return host_of(backend, device).info.supports


def step_tensors(
    scenario: Scenario,
    step: int = -1,
    layer: int | None = None,
    *,
    device: str = "cpu",
    also: Collection[str] = (),
) -> dict[str, Any]:
    """The keyword arguments of one call, for a function adapter and `pagefuzz.oracle.reference`.

    They are the seven that every adapter takes, those of each feature that the call uses, and any
    that `also` names. `layer` is an id; by default, that of the first layer with a cache.
    """
    from pagefuzz._worker.in_process import arguments_of

    validate(scenario)
    count, layers = len(scenario.steps), {each.id: each for each in cached_layers(scenario)}
    if not -count <= step < count:
        raise ValueError(f"there is no step {step}: the scenario has {count}")
    if layer is not None and layer not in layers:
        raise ValueError(f"there is no layer {layer} with a cache: their ids are {[*layers]}")
    chosen = layers[min(layers) if layer is None else layer]
    return arguments_of(scenario, step % count, chosen, device, also)


def suite(*backends: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """A test that fuzzes each backend, and one that replays each fixture.

    A backend is a registered name, `module:object` or `path/file.py:object`. With none, they are
    those of `[tool.pagefuzz]`, or else all that run here.
    """
    for backend in backends:
        if not isinstance(backend, str):
            raise TypeError(
                f"suite() takes names such as 'my_kernel.py:attention', not {backend!r}: "
                "backends are loaded in a process of their own"
            )

    @pytest.mark.pagefuzz("fuzz", backends)
    def test_fuzz(pagefuzz_case: Any, request: pytest.FixtureRequest) -> None:
        pagefuzz_case.run(request.node)

    @pytest.mark.pagefuzz("replay", backends)
    def test_replay(pagefuzz_case: Any, request: pytest.FixtureRequest) -> None:
        pagefuzz_case.run(request.node)

    return test_fuzz, test_replay


def engine_suite(
    engine: str, flags: str = "", *, model: str | None = None
) -> tuple[Callable[..., None], Callable[..., None]]:
    """A test that fuzzes a whole engine, and one that replays the workloads saved for it.

    `flags` are the engine's own, as on its command line. With none, settings are drawn. Paths start
    from the test's folder.
    """
    words = tuple(shlex.split(flags))

    @pytest.mark.pagefuzz
    def test_engine(pagefuzz_engine: Any) -> None:
        pagefuzz_engine.search(engine, words, model)

    @pytest.mark.pagefuzz
    def test_workloads(pagefuzz_engine: Any) -> None:
        pagefuzz_engine.replay(engine)

    return test_engine, test_workloads
