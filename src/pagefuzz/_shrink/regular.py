"""Guesses at a regular history that fails as a long one does.

A run of thousands of steps takes seconds, so there is no time to drop steps by trial. But what
builds up in a backend is mostly a count, and a step or two, repeated, reach the same count.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pagefuzz._shrink.numbers import capped
from pagefuzz.scenario import Row, Scenario, Step, Supports
from pagefuzz.scenario._edits import all_rows
from pagefuzz.scenario._geometry import ceil_div, live_rows, query_tokens
from pagefuzz.scenario._repair import repair

# Of the history's steps, and of its tokens.
_MOST_GROWTH = 2


def regular_histories(scenario: Scenario, supports: Supports) -> Iterator[Scenario]:
    """From the plainest to the busiest. Each ends in the last step, which may be what fails."""
    *earlier, last = scenario.steps
    like = _busy_step(scenario)
    by_age = sorted(live_rows(like), key=lambda row: row.request or 0)
    unused = 1 + max(row.request or 0 for row in all_rows(scenario))
    rows = [capped(row, kv_len=row.q_len) for row in by_age]
    rows += [replace(rows[0], request=unused)] * (len(rows) == 1)
    # Each gets pages of its own once, which those that take its place then reuse.
    paged = repair(replace(scenario, steps=(Step(rows=tuple(rows)),)), supports)
    oldest, *others = paged.steps[0].rows
    crowd = paged.steps[0].rows[: len(by_age)]
    longest = max(row.kv_len for row in all_rows(scenario))
    tokens = sum(query_tokens(live_rows(step)) for step in earlier)
    for_as_many_tokens = ceil_div(tokens, query_tokens(crowd))

    def history(nth: Callable[[int], Step], count: int = len(earlier)) -> Scenario:
        count = min(count, _MOST_GROWTH * len(earlier), _MOST_GROWTH * for_as_many_tokens)
        return replace(paged, steps=(*map(nth, range(count)), last))

    def staying(number: int) -> Row:
        return replace(oldest, kv_len=min(oldest.q_len + number, longest))

    def with_arrivals(number: int) -> Step:
        first = unused + number * len(others)
        arrivals = (replace(row, request=first + n) for n, row in enumerate(others))
        return replace(like, rows=(staying(number), *arrivals))

    yield history(lambda n: replace(like, rows=(staying(n),)))
    yield history(lambda _: replace(like, rows=crowd), max(len(earlier), for_as_many_tokens))
    yield history(with_arrivals)
    yield history(lambda n: with_arrivals(n) if n % 2 else Step(rows=(staying(n),)))


def _busy_step(scenario: Scenario) -> Step:
    """A replay if there is one. The very largest may be a prefill, which is too dear to repeat."""
    steps = [step for step in scenario.steps if step.bucket] or scenario.steps
    return sorted(steps, key=lambda step: query_tokens(live_rows(step)))[3 * len(steps) // 4]
