"""Requests for a whole engine, as plain data. Defaults are part of the format."""

from pagefuzz._errors import in_range, require, within
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._types import Record

MAX_FORKS = 8
MAX_REQUESTS = 1024
MAX_ARRIVAL = 2**14


class Request(Record, frozen=True, kw_only=True):
    """Its tokens, prompt and answer alike, follow a common text for `shared` and then its own."""

    id: int
    prompt: int
    answer: int = 1
    # In steps of the engine.
    arrival: int = 0
    text: int = 0
    shared: int = 0
    # The position of one token that differs from the text's.
    changed: int | None = None
    # Answers to the one prompt. Only the first follows the text.
    forks: int = 1
    abort_after: int | None = None

    @property
    def length(self) -> int:
        return self.prompt + self.answer


class Workload(Record, frozen=True, kw_only=True):
    """The cache holds the longest request and `spare_cache` more tokens."""

    requests: tuple[Request, ...]
    spare_cache: int = 0
    seed: int = 0

    @property
    def longest(self) -> int:
        return max(each.length for each in self.requests)

    @property
    def tokens(self) -> int:
        return sum(each.length * each.forks for each in self.requests)


def validate_workload(workload: Workload) -> None:
    """Raises BadField."""
    in_range("requests", len(workload.requests), 1, MAX_REQUESTS, "requests")
    in_range("spare_cache", workload.spare_cache, 0, 2**24)
    in_range("seed", workload.seed, 0, 2**32 - 1)
    ids = [each.id for each in workload.requests]
    require(len(set(ids)) == len(ids), "requests", "two have the same id")
    for index, each in enumerate(workload.requests):
        with within(f"requests[{index}]."):
            for field, low, high in (
                ("id", 0, 2**16),
                ("prompt", 1, MAX_CONTEXT),
                ("answer", 1, MAX_CONTEXT),
                ("arrival", 0, MAX_ARRIVAL),
                ("text", 0, 2**16),
                ("shared", 0, each.length),
                ("changed", 0, each.prompt - 1),
                ("forks", 1, MAX_FORKS),
                ("abort_after", 0, MAX_ARRIVAL),
            ):
                in_range(field, getattr(each, field) or 0, low, high)
