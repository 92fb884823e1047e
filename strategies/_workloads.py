"""Requests for a whole engine, which makes the page tables and the batches itself."""

from functools import partial
from random import Random

from hypothesis import strategies as st

from pagefuzz._errors import in_range
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._workload import MAX_ARRIVAL, Request, Workload
from pagefuzz.strategies._choices import Choices, drawn
from pagefuzz.strategies._numbers import spread

_MOST_REQUESTS, _MOST_FORKS, _TEXTS = 256, 4, 3
# A small cache makes requests take turns, and steps are what a workload costs.
_LIKELY_STEPS = 150


def workloads(
    *, max_context: int = 512, max_tokens: int = 4096, page_size: int = 16
) -> st.SearchStrategy[Workload]:
    """Requests that arrive, share prefixes, fork and abort, in a cache that is often too small.

    `max_context` bounds a prompt with its answer, and `max_tokens` all of them together. Lengths
    and shared prefixes often end at or beside a multiple of `page_size`.
    """
    in_range("max_context", max_context, 2, MAX_CONTEXT)
    in_range("max_tokens", max_tokens, max_context, 2**24)
    in_range("page_size", page_size, 1, MAX_CONTEXT)
    return drawn(partial(workload, longest=max_context, tokens=max_tokens, page_size=page_size))


def workload(choices: Choices, longest: int, tokens: int, page_size: int) -> Workload:
    rng = choices.rng
    usual = spread(rng, min(longest, 2 * page_size), longest)
    count = spread(rng, 2, max(2, min(_MOST_REQUESTS, 2 * tokens // usual)))
    usual_answer, arrivals = rng.choice((2, 8, 24, 24, 64)), rng.choice((0, 4, 16, 64))
    # As system prompts are, each text is mostly shared up to one place.
    prefixes = [_near_edge(rng, rng.randint(1, usual), page_size) for _ in range(_TEXTS)]
    texts = rng.randint(1, _TEXTS)

    def request(choices: Choices, earlier: list[Request]) -> Request:
        rng = choices.rng
        answer = choices.integer(1, longest - 1, spread(rng, 1, 2 * usual_answer))
        own, text, place = spread(rng, 1, usual), rng.randrange(texts), None
        arrival = rng.randint(0, arrivals)
        if earlier and rng.random() < 0.35:
            # A retry, a repeat, or a conversation's next turn, whose prompt holds the last answer.
            aborted = [each for each in earlier if each.abort_after is not None]
            model = rng.choice(rng.choice((aborted or earlier, earlier)))
            arrival = rng.choice((arrival, model.arrival + (model.abort_after or model.answer)))
            likely = rng.choice((model.prompt, model.length + own // 4))
            text, likely_shared, place = model.text, model.shared, model.changed
        else:
            likely = rng.choice((own, rng.randint(1, usual), prefixes[text] + own // 4))
            likely_shared = rng.choice((0, prefixes[text], longest))
            likely = _near_edge(rng, likely, page_size)
            if rng.random() < 0.4:
                # An answer that needs a new page changes a graph's table, and may preempt another.
                likely = ceil_div(likely, page_size) * page_size - rng.randrange(answer)
        text = choices.integer(0, _TEXTS - 1, text)
        prompt = choices.length(1, longest - answer, likely, page_size)
        shared = choices.length(0, prompt + answer, likely_shared, page_size)
        if place is None and shared and rng.random() < 0.25:
            place = _near_edge(rng, rng.randrange(min(prompt, shared)), page_size)
        changed = abort_after = None
        if choices.flag(place is not None):
            changed = choices.length(0, prompt - 1, place or 0, page_size)
        if choices.flag(rng.random() < 0.1):
            abort_after = choices.integer(0, MAX_ARRIVAL, spread(rng, 1, 2 * answer + 2) - 1)
        return Request(
            id=len(earlier),
            prompt=prompt,
            answer=answer,
            arrival=choices.integer(0, MAX_ARRIVAL, arrival),
            text=text,
            shared=shared,
            changed=changed,
            forks=choices.integer(1, _MOST_FORKS, rng.randint(2, 4) if rng.random() < 0.1 else 1),
            abort_after=abort_after,
        )

    kept, total = list[Request](), 0
    for each in choices.several(request, 1, _MOST_REQUESTS, count):
        if total + each.length * each.forks <= tokens:
            kept.append(each)
            total += each.length * each.forks
    whole = Workload(requests=tuple(kept) or (Request(id=0, prompt=1),))
    least = sum(each.length * each.forks * each.answer for each in kept) // _LIKELY_STEPS
    spare = max(least - whole.longest, int(total * rng.choice((0, 0, 0.05, 0.1, 0.25, 1))))
    return Workload(
        requests=whole.requests,
        spare_cache=choices.integer(0, tokens, spare),
        seed=choices.integer(0, 2**32 - 1, rng.getrandbits(32)),
    )


def _near_edge(rng: Random, length: int, page_size: int) -> int:
    if length < page_size or rng.random() < 0.5:
        return length
    return length // page_size * page_size + rng.choice((-1, 0, 0, 1))
