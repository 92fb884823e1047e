"""What an engine's file provides, and what passes between it and the search."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, get_args

from pagefuzz._verdict import Failure
from pagefuzz.scenario import Layer
from pagefuzz.scenario._types import DType, Record

if TYPE_CHECKING:
    from torch import Tensor

    from pagefuzz._engines.probe import Probe

ENGINES = {
    "sglang": "pagefuzz._engines.sglang:Sglang",
    "transformers": "pagefuzz._engines.transformers:Transformers",
    "vllm": "pagefuzz._engines.vllm:Vllm",
}
Activity = Literal[
    "prefix hits",
    "preemptions",
    "prompt chunks",
    "reused pages",
    "graph replays",
    "accepted drafts",
    "rejected drafts",
    "forks",
    "aborts",
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)


class Setup(Record, frozen=True, kw_only=True):
    """What an engine is started with."""

    dtype: DType
    layers: tuple[Layer, ...]
    flags: tuple[str, ...] = ()


class Facts(NamedTuple):
    """Of an engine that has started."""

    name: str
    version: str
    # By layer, the index of its page table. By table, its page size.
    pools: tuple[int, ...]
    page_sizes: tuple[int, ...]
    # The largest workloads that are worth their time.
    max_context: int
    max_tokens: int
    # What these settings rule out. A clean verdict needs every other activity.
    off: frozenset[Activity] = frozenset()
    # Flags that turn an activity off, to see whether a failure needs it.
    without: Mapping[Activity, tuple[str, ...]] = {}
    # The registered backend that is this engine's next depth down.
    backend: str | None = None
    # As in `Supports`, and whether kernels compute in the dtype of an FP8 cache.
    logit_error: float = 0.0
    tanh_error: float = 0.0
    computes_in_fp8: bool = False
    # Whether a row's drafts may be a tree. Only its first branch is judged.
    drafts_branch: bool = False


class Batch(NamedTuple):
    """One forward pass, as the engine laid it out. Its tensors are copies, and may be in flight."""

    # By row, without padding. A row's last `drafts` tokens are guesses.
    names: Sequence[Any]
    q_lens: Sequence[int]
    drafts: Sequence[int]
    kv_lens: "Tensor"
    # By pool: `[rows, pages]`, and the slot of each token, padding too. None if it is not paged.
    tables: Sequence["Tensor | None"]
    slots: Sequence["Tensor | None"]
    replayed: bool = False
    # The rows and tokens of a graph that holds the attention calls.
    graph: tuple[int, int] | None = None


def to_host(tensor: "Tensor") -> "Tensor":
    """For a batch. It does not wait."""
    return tensor.to("cpu", non_blocking=True, copy=True)


# Reading is left to the receiver, so that the recorder can catch a fault in it. None for a dummy.
ReadBatch = Callable[[], Batch | None]
OnBatch = Callable[[ReadBatch], None]


class Engine(Protocol):
    # For each setting that is drawn, the flags of each of its values.
    choices: ClassVar[Sequence[Sequence[str]]]
    head_dims: ClassVar[Sequence[int]]
    # The fields of `Layer` that it takes, besides heads and scale.
    features: ClassVar[Collection[str]]
    workloads_per_start: ClassVar[int]

    probe: "Probe"
    facts: Facts

    @staticmethod
    def sort_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
        """Those to apply, and a note on each of the others. Raises UsageError."""

    def __init__(self, setup: Setup) -> None: ...

    def reset(self, longest: int, spare: int) -> None:
        """Empties the cache, and limits it to a request of `longest` tokens and `spare` more."""

    def add(self, sequences: range, prompt: list[int], answer: int) -> None:
        """A request with one answer of `answer` tokens for each of `sequences`."""

    def abort(self, sequences: range) -> None: ...

    def step(self) -> Iterable[tuple[int, Sequence[int]]]:
        """Takes one step, and gives the whole answer so far of each sequence that has grown."""

    def is_busy(self) -> bool: ...


class Description(NamedTuple):
    """Of an engine that has only been imported."""

    choices: Sequence[Sequence[str]]
    head_dims: Sequence[int]
    features: Collection[str]
    workloads_per_start: int
    flags: list[str]
    notes: list[str]
    # False if the import initialised CUDA, which a fork cannot then use.
    forks: bool = True


class Result(NamedTuple):
    failure: Failure | None = None
    # Tokens that were judged, in every layer.
    tokens: int = 0
    steps: int = 0
    activities: Mapping[Activity, int] = {}
    worst_ratio: float = 0.0
    # The engine finished every request, and so can take another workload.
    is_drained: bool = False
    # The known defect that the failure is, if there is no other failure.
    known: str | None = None
    # With a failure, the batches that led to it: as lines of text, and as an incident.
    history: tuple[str, ...] = ()
    incident: dict[str, Any] | None = None
