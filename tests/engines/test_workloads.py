"""Workloads are valid, reach what engines get wrong, shrink, and keep their meaning."""

import hashlib
from random import Random

import pytest
from hypothesis import find, given, settings

from pagefuzz._engines.scripts import Scripts
from pagefuzz._engines.shrink import smaller
from pagefuzz.scenario._workload import Request, Workload, validate_workload
from pagefuzz.strategies import workloads
from pagefuzz.strategies._choices import Choices
from pagefuzz.strategies._workloads import workload

SEEDED = settings(max_examples=100, derandomize=True, database=None, deadline=None)
DRAWN = [workload(Choices(Random(seed)), 512, 4096, 16) for seed in range(100)]


@SEEDED
@given(workloads(max_context=100, max_tokens=300, page_size=8))
def test_workloads_are_valid_and_within_their_limits(drawn):
    validate_workload(drawn)
    assert drawn.longest <= 100
    assert drawn.tokens <= 300


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="max_tokens"):
        workloads(max_context=100, max_tokens=99)


@pytest.mark.parametrize(
    "has",
    [
        lambda each: each.forks > 1,
        lambda each: each.abort_after is not None,
        lambda each: each.changed is not None and each.changed % 16 == 15,
        lambda each: each.shared > each.prompt,
        lambda each: each.shared >= 16 and each.prompt % 16 == 0,
        lambda each: each.prompt == 1,
        lambda each: each.prompt > 256,
    ],
)
def test_each_kind_of_request_is_common(has):
    assert sum(any(map(has, each.requests)) for each in DRAWN) >= 8


def test_hypothesis_shrinks_a_workload():
    def forks(drawn):
        return any(each.forks > 1 for each in drawn.requests)

    smallest = find(workloads(), forks, settings=SEEDED)
    assert smallest == Workload(requests=(Request(id=0, prompt=1, forks=2),))


def test_the_shrinker_keeps_workloads_valid_and_finds_the_smallest():
    def fails(candidate):
        validate_workload(candidate)
        return sum(each.prompt > 20 and each.shared >= 16 for each in candidate.requests) >= 2

    for start in [each for each in DRAWN if fails(each)][:5]:
        *_, last = smaller(start, fails, 16)
        assert [(x.prompt, x.answer, x.shared, x.forks) for x in last.requests] == [
            (21, 1, 16, 1)
        ] * 2


def test_keys_are_equal_only_after_equal_prefixes():
    first = Request(id=0, prompt=30, answer=5, shared=35, forks=2)
    near = Request(id=1, prompt=30, shared=31, changed=7)
    scripts = Scripts(Workload(requests=(first, near), seed=5))
    assert scripts.of(0)[8:31] == scripts.of(2)[8:]
    assert scripts.of(0)[30:] != scripts.of(1)[30:]
    ids = [scripts.identities[start:][:31] for start in scripts.starts[:3]]
    assert (ids[0] == ids[1]).tolist() == [True] * 30 + [False]
    assert (ids[0] == ids[2]).tolist() == [True] * 7 + [False] * 24
    # Stored workloads rest on these.
    assert hashlib.sha256(scripts.tokens.astype("u1").tobytes()).hexdigest()[:12] == "088d8427c805"
