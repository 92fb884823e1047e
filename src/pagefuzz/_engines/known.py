"""Defects of engines' releases, which would otherwise be every run's findings."""

from collections.abc import Callable
from typing import NamedTuple

from pagefuzz._engines.protocol import Facts, Setup
from pagefuzz._verdict import Failure
from pagefuzz.scenario._workload import Workload


class Defect(NamedTuple):
    engine: str
    versions: tuple[str, ...]
    summary: str
    # A failure is excused only if it has this origin, and the case has what the defect takes.
    origin: str
    when: Callable[[Setup, Workload, Failure], bool]


def _window(setup: Setup, failure: Failure) -> int | None:
    return next((each.window for each in setup.layers if each.id == failure.layer), None)


DEFECTS = (
    Defect(
        "transformers",
        ("5.19.0",),
        "a window of 1 is taken for none",
        "attention",
        lambda setup, _, failure: _window(setup, failure) == 1,
    ),
    Defect(
        "transformers",
        ("5.19.0",),
        "a fork with one prompt token left makes a row with no queries",
        "IndexError in model_runner.py, _forward_process_and_sample",
        lambda _, workload, __: any(each.forks > 1 for each in workload.requests),
    ),
    Defect(
        "sglang",
        ("1.0.1",),
        "a window of 1 is taken for none",
        "attention",
        lambda setup, _, failure: _window(setup, failure) == 1,
    ),
    Defect(
        "sglang",
        ("1.0.1",),
        "torch_native reads the pool of sliding layers at the other pool's slots",
        "attention",
        lambda setup, _, failure: (
            "torch_native" in " ".join(setup.flags)
            and "--disable-hybrid-swa-memory" not in setup.flags
            and bool(_window(setup, failure))
            and not all(each.window for each in setup.layers)
        ),
    ),
    Defect(
        "sglang",
        ("1.0.1",),
        "drafts that are accepted as a request is aborted take its answer past max_new_tokens",
        "answer past its limit, after an abort",
        lambda setup, _, __: "--speculative-algorithm" in " ".join(setup.flags),
    ),
)


def known_defect(facts: Facts, setup: Setup, workload: Workload, failure: Failure) -> str | None:
    for each in DEFECTS:
        is_alike = facts.name == each.engine and failure.origin == each.origin
        if is_alike and facts.version in each.versions and each.when(setup, workload, failure):
            return each.summary
    return None
