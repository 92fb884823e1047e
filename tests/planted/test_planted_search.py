"""A quick, seeded part of the self-test, bounded by examples."""

import pytest
import torch
from sampling import sample

from pagefuzz._harness.run import run_scenario
from pagefuzz._selftest.bench import Bench
from pagefuzz._selftest.planted._catalog import catalog
from pagefuzz.backends._loading import load

CORRECT = [name for name, each in catalog().items() if not each.family and not each.cuda_only]
# Each is usually found within a hundred scenarios.
FAULTS = ("last-tile-overread", "atom-1412-lengths", "rtp-llm-980", "stops-at-empty-row")
EXAMPLES = 1000


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_backend_raises_no_alarm(name):
    backend = load(name)
    for scenario in sample(backend.supports, 16, key=name):
        verdict = run_scenario(backend.factory, backend.supports, scenario, torch.device("cpu"))
        assert verdict.checked
        assert not verdict.failures


@pytest.mark.parametrize("name", FAULTS)
def test_the_search_finds_shrinks_and_explains_a_fault(tmp_path, name):
    bench = Bench(folder=tmp_path, use_gpu=False, seconds=None, examples=EXAMPLES)
    search = bench.search(catalog()[f"planted/{name}"], seed=1)
    assert search.catch, search
    assert search.catch.at_threshold, search.catch.size
    assert search.catch.diagnosis != "wrong", search.catch.failure
