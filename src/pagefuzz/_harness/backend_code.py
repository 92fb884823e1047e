"""Marks where the backend's code runs, so that its exceptions are told from ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class BackendRaised(Exception):
    """Its `__cause__` came from the backend's code."""


@contextmanager
def backend_code() -> Iterator[None]:
    # In this mode `torch.empty` returns NaN, so the backend's own scratch starts dirty too.
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BackendRaised from error
    finally:
        torch.set_deterministic_debug_mode(previous)
