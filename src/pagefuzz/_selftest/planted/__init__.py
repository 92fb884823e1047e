"""Backends with one planted fault each, and correct ones that round differently.

They measure the search, which must know nothing of them. docs/selftest.md describes the method.
"""

import difflib

from pagefuzz._selftest.planted._catalog import catalog, load
from pagefuzz.backends._protocol import AdapterMistake


def by_name(name: str) -> type:
    """Raises ImportError if the backend is built round a library that is not installed."""
    if name not in catalog():
        close = difflib.get_close_matches(name, catalog(), n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise AdapterMistake(f"no such planted backend; {hint}`pagefuzz selftest` shows them all")
    return load(name)
