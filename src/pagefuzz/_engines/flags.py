"""Sorts an operator's flags for a server, of which only some may reach the probe's engine."""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from pagefuzz._errors import UsageError

NGRAM_NOTE = "drafts come from n-gram lookup, whatever the method; no drafter is tested"


class FlagNames(NamedTuple):
    """Without their dashes."""

    engine: str
    # Only these: others need weights, more GPUs or the network, or hold secrets, and fixtures
    # store the flags.
    applied: Collection[str]
    drafts: Collection[str]
    # All that the engine knows, and its other spellings.
    known: Collection[str]
    aliases: Mapping[str, str]

    def split(self, flags: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
        """The flags to apply, those for drafts, and a note that names the rest."""
        applied, drafts, left_out, group = list[str](), list[str](), list[str](), list[str]()
        for word in flags:
            if match := re.match(r"--?(?:no[-_])?([A-Za-z][\w-]*)", word):
                name = match[1].replace("_", "-")
                name = self.aliases.get(name, name)
                group = applied if name in self.applied else drafts if name in self.drafts else []
                if group is not applied and group is not drafts:
                    self._require_harmless(name)
                    left_out.append(match[0])
            group.append(word)
        notes = [f"these flags were left out: {', '.join(left_out)}"] * bool(left_out)
        return applied, drafts, notes

    def _require_harmless(self, name: str) -> None:
        """Leaving these out would test other settings than the operator meant."""
        if name == "config":
            raise UsageError(f"{self.engine}: --config is not read; give the file's keys as flags")
        # Flags of a server alone may be unknown here too, so only a near miss is taken for a typo.
        close = get_close_matches(name, [*self.applied, *self.drafts], 1, 0.88)
        if close and name not in self.known:
            cause = f"there is no flag --{name}; did you mean --{close[0]}?"
            raise UsageError(f"{self.engine}: {cause}")
