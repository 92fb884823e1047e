"""Guessing which name a user meant."""

import difflib
from collections.abc import Iterable


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is likely a misspelling of, if any. Case is ignored."""
    by_lower_case = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error message: "; did you mean X?", or nothing."""
    return f"; did you mean {meant}?" if (meant := closest(name, known)) else ""
