"""What a worker says about one scenario."""

from typing import Literal

from pagefuzz.scenario._types import Record

Check = Literal["output", "lse", "cache", "inputs", "guards", "error", "crash", "hang"]
FATAL_CHECKS = ("crash", "hang")
# The `origin` of an error that is a breach of the adapter protocol.
PROTOCOL = "protocol"


class Diagnosis(Record, frozen=True, kw_only=True):
    """What the kernel did, where one explanation alone reproduces its answer."""

    kind: str
    text: str
    position: int | None = None
    page: int | None = None
    slot: int | None = None


class Failure(Record, frozen=True, kw_only=True):
    """One failed check. The place is as exact as the check allows: a crash has none."""

    check: Check
    message: str
    step: int | None = None
    layer: int | None = None
    row: int | None = None
    head: int | None = None
    diagnosis: Diagnosis | None = None
    # Tells one failure from another: an exception's type and place, or the tensor that was hit.
    origin: str | None = None
    log: str | None = None
    # How many elements past the end of a tensor of its own the backend wrote.
    overrun: int | None = None
    # The worst error of each row and head, as a share of the bound.
    errors: tuple[tuple[float, ...], ...] | None = None


class Verdict(Record, frozen=True, kw_only=True):
    failures: tuple[Failure, ...] = ()
    refusal: str | None = None
    out_of_memory: bool = False
    calls: int = 0
    lse_calls: int = 0
    worst_ratio: float = 0.0
    backend_seconds: float = 0.0
    compile_seconds: float = 0.0
    # The process can no longer be trusted with another scenario.
    poisoned: bool = False

    @property
    def checked(self) -> bool:
        return self.refusal is None and not self.out_of_memory
