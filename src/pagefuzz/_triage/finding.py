"""One defect of a backend, as a search found it. `--json` writes it as it is."""

import msgspec

from pagefuzz._store.fixture import Fixture


class Finding(msgspec.Struct, kw_only=True):
    path: str
    fixture: Fixture
    # Holds of the shrunk case, and of any larger one with the same features.
    condition: tuple[str, ...] = ()
    duplicates: int = 0
    found_after_seconds: float = 0.0
    found_after_scenarios: int = 0
    shrink_seconds: float = 0.0
    advice: str | None = None
