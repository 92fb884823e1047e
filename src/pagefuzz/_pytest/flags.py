"""The plug-in's flags. Each is stored under the name of its key in `[tool.pagefuzz]`."""

from typing import Any

import pytest

from pagefuzz import _values

PREFIX = "pagefuzz_"


def add_flags(parser: pytest.Parser) -> None:
    group = parser.getgroup("pagefuzz", "fuzzing paged attention")

    def flag(name: str, key: str, metavar: str, summary: str, **more: Any) -> None:
        group.addoption(f"--fuzz-{name}", dest=PREFIX + key, metavar=metavar, help=summary, **more)

    flag("backend", "backends", "SPEC", "only this backend; repeat it for more", action="append")
    flag("seed", "seed", "N", "default: a new one, which is printed", type=int)
    flag(
        "time",
        "time",
        "S",
        f"seconds of search in each fuzz test (default: {_values.DEFAULT_SECONDS:g})",
        type=_values.seconds,
    )
    flag("examples", "examples", "N", "scenarios in each fuzz test", type=_values.positive)
    flag("dtype", "dtypes", "T", "only this dtype", action="append", type=_values.dtype)
    flag(
        "head-dim", "head_dims", "D", "only this head size", action="append", type=_values.head_dim
    )
    flag(
        "compile",
        "compile",
        "FEATURE",
        "try this even where it costs another compile: %(choices)s",
        action="append",
        choices=_values.OPT_IN_COMPILES,
    )
    checks = _values.OPT_IN_CHECKS
    flag("check", "checks", "NAME", "also check %(choices)s", action="append", choices=checks)
    flag("device", "device", "DEVICE", "cpu or cuda", choices=["cpu", "cuda"])
    flag("timeout", "timeout", "S", "when a scenario counts as hung", type=_values.seconds)
    flag("regressions", "regressions", "DIR", "where fixtures and the ledger are")
    flag("report", "report", "FILE", "write the results as HTML")


def given(config: pytest.Config) -> dict[str, Any]:
    return {
        name.removeprefix(PREFIX): value
        for name, value in vars(config.option).items()
        if name.startswith(PREFIX) and value is not None
    }
