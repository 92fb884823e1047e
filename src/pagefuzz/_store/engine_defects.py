"""A ledger's entry for a defect that only a whole engine shows."""

import re
from collections.abc import Sequence

from pagefuzz._errors import require
from pagefuzz._store import conditions
from pagefuzz._store.versions import version_of, versions_in
from pagefuzz.scenario._types import Record

_FAR_FUTURE = "99999"
_OF_AN_EXCEPTION = re.compile(r"\w+ in \S+, ")


class EngineDefect(Record, frozen=True, kw_only=True):
    id: str
    summary: str
    engine: str
    versions: str
    origin: str
    message: str = ""
    when: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    without_flags: tuple[str, ...] = ()
    upstream: str = ""

    def __post_init__(self) -> None:
        # No fixture tells a search that it is fixed, since each would cost a start of the engine.
        cause = "it needs a last release, as in '==1.0.1' or '<1.1', so that the entry expires"
        require(_FAR_FUTURE not in versions_in(self.versions), "versions", cause)
        cause = "an exception's entry needs words that it says, since a function can raise several"
        require(self.message or not _OF_AN_EXCEPTION.match(self.origin), "message", cause)
        conditions.validate(self.when, of_engine=True)
        cause = "it is empty, and so are `flags`, so the entry would excuse every such failure"
        require(self.when or self.flags, "when", cause)

    def applies_to(self, engine: str, version: str, flags: Sequence[str]) -> bool:
        given = _spelled(" ".join(flags))
        return (
            engine == self.engine
            and version_of(engine, version, self.id) in versions_in(self.versions)
            and all(_spelled(each) in given for each in self.flags)
            and not any(_spelled(each) in given for each in self.without_flags)
        )


def _spelled(flags: str) -> str:
    """So that `--page-size 1` is in `--page-size=1`, and not in `--page-size 16`. Quotes go."""
    return " ".join(["", *re.findall(r"""[^\s='"]+""", flags), ""])
