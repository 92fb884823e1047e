"""What a worker says about one scenario."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Literal, Self, get_args

from msgspec.structs import replace

from pagefuzz.scenario._types import Flaw, OptInCheck, Record, StageCheck

Check = Literal[
    "output", "lse", StageCheck, "cache", "inputs", "guards", "error", "crash", "hang", OptInCheck
]
OPT_IN_CHECKS = get_args(OptInCheck)
FATAL_CHECKS = ("crash", "hang")
NO_ANSWER_CHECKS = ("error", *FATAL_CHECKS)
# The `origin` of an error that is a breach of the adapter protocol.
PROTOCOL = "protocol"
# Whether to map the errors of a wrong answer, and to diagnose it.
Explain = bool | Literal["without diagnosis"]
# The timeout starts anew after this many steps, so that a long history is no hang.
STEPS_A_TIMEOUT = 16
# A NaN is infinitely wrong, which JSON cannot say.
LARGEST_REPORTED_RATIO = 1e9
_LARGE_RATIO = 8.0
FLAWS: dict[Flaw, str] = {
    "int64_table": "an int64 page table",
    "int64_lengths": "int64 lengths",
    "int64_offsets": "int64 query offsets",
    "strided_table": "a page table with a gap after each entry",
    "strided_lengths": "lengths with a gap after each",
    "narrow_table": "a length past the page table",
    "short_max_q_len": "a max_q_len below the longest row's",
    "short_max_kv_len": "a max_kv_len below the longest row's",
}


class Phase(Enum):
    """Only the backend's share of a scenario counts towards the timeout."""

    BACKEND = auto()
    COMPILER = auto()
    ORACLE = auto()
    # The run for an opt-in check is being set up.
    SECOND_RUN = auto()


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
    position: int | None = None
    head: int | None = None
    diagnosis: Diagnosis | None = None
    # Tells one failure from another: an exception's type and place, or the tensor that was hit.
    origin: str | None = None
    log: str | None = None
    # How many elements past the end of a tensor of its own the backend wrote.
    overrun: int | None = None
    # The error in `message`, as a multiple of the bound.
    ratio: float | None = None
    # Over the call's live tokens: the largest error, and the largest right output.
    largest: tuple[float, float] | None = None
    # The worst error of each row and head, as a share of the bound.
    errors: tuple[tuple[float, ...], ...] | None = None
    # The failing query's selection, which only the worker can derive.
    selected: tuple[int, ...] | None = None

    @property
    def is_slight(self) -> bool:
        return bool(self.ratio and self.ratio < _LARGE_RATIO)

    def is_as_large_as(self, other: "Failure") -> bool:
        """Whether it is far enough past the bound to stand for `other`.

        Otherwise a large error could be traded for a slight one, which may have another cause.
        """
        return not (self.ratio and other.ratio) or self.ratio >= min(_LARGE_RATIO, other.ratio / 4)


class Verdict(Record, frozen=True, kw_only=True):
    failures: tuple[Failure, ...] = ()
    refusal: str | None = None
    out_of_memory: bool = False
    # What the allocator said then.
    shortage: str | None = None
    # What it is a failure of if memory was not short. `Worker` and `Host` settle that.
    suspect: Failure | None = None
    calls: int = 0
    lse_calls: int = 0
    worst_ratio: float = 0.0
    # Of the bits of every live output, if the `Target` asks for it.
    digest: int = 0
    backend_seconds: float = 0.0
    compile_seconds: float = 0.0
    # How the scenario's opt-in check ended, if it was made and did not fail.
    opt_in: str | None = None
    # The process can no longer be trusted with another scenario.
    poisoned: bool = False

    @property
    def checked(self) -> bool:
        return self.refusal is None and not self.out_of_memory

    def without(self, excused: Collection[Failure]) -> Self:
        """A call whose failure is excused does not count as judged."""

        def less(count: int, *checks: str) -> int:
            return max(0, count - len({(e.step, e.layer) for e in excused if e.check in checks}))

        return replace(
            self,
            failures=tuple(each for each in self.failures if each not in excused),
            calls=less(self.calls, "output", *get_args(StageCheck)),
            lse_calls=less(self.lse_calls, "output", "lse"),
        )


def reported_ratio(ratio: float) -> float:
    return float(f"{min(ratio, LARGEST_REPORTED_RATIO):.3g}")
