"""Fuzzing and replay as pytest tests.

from pagefuzz.testing import suite

test_fuzz, test_replay = suite("my_kernel.py:attention")
"""

from collections.abc import Callable
from typing import Any

import pytest

__all__ = ["suite"]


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
