"""What passes between a parent and its child."""

from dataclasses import dataclass
from typing import NamedTuple

from pagefuzz.scenario import Supports


@dataclass(frozen=True)
class Target:
    """Which backend to load, and where. With no device, a GPU is used if it can be."""

    spec: str
    device: str | None = None
    gpu: int | None = None  # torch's current one, if None
    folder: str = "."  # what a relative spec starts from
    digests: bool = False  # whether verdicts have a `digest`
    installed_first: bool = False  # whether installed packages hide those beside an adapter's file


class Gpu(NamedTuple):
    uuid: str
    total_bytes: int


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    name: str
    version: str | None
    supports: Supports
    device: str
    device_name: str
    architecture: str
    torch_version: str
    free_bytes: int
    # Arguments that keep their defaults, so that whatever they switch on goes untested.
    unpassed: tuple[str, ...] = ()
    # If not, pagefuzz appends the new tokens, and no cache write is tested.
    writes_cache: bool = False


class Unavailable(Exception):
    """The backend is sound, but does not run on this machine."""

    def of(self, spec: str) -> str:
        return f"{spec} cannot run here: {self}"


class NoRoom(Exception):
    """The child ran out of memory as it started. Others on its GPU may soon give some back."""
