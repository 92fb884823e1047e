"""Each fault is narrow, real, and has the threshold that it records."""

import pytest
import torch
from msgspec.structs import replace
from witnesses import WITNESSES

from pagefuzz._harness.run import run_scenario
from pagefuzz._selftest.planted._catalog import catalog
from pagefuzz._selftest.results import Size
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.backends._loading import load
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._simple import one_step
from pagefuzz.scenario._supports import refusal

FAULTS = {
    name.removeprefix("planted/"): entry
    for name, entry in catalog().items()
    if entry.family and not entry.cuda_only
}
CORRECT = {
    load(name).factory: name.removeprefix("planted/")
    for name, entry in catalog().items()
    if not entry.family and not entry.cuda_only
}
FATAL = {"prefetch-past-table": "crash", "keyless-tile-hangs": "hang"}


def failures(name, scenario):
    backend = load(f"planted/{name}")
    assert refusal(backend.supports, scenario) is None
    verdict = run_scenario(backend.factory, backend.supports, scenario, torch.device("cpu"))
    assert verdict.checked
    return verdict.failures


def in_order(name):
    witness = WITNESSES[name]
    return witness if isinstance(witness, tuple) else (witness,)


def with_other_data(scenario):
    """One wrong key among thousands shows only under some data, whatever the recipe aims at."""
    for seed in range(8):
        yield replace(
            scenario, data=replace(scenario.data, seed=seed, queries="flat", values="spiky")
        )
        yield replace(scenario, data=replace(scenario.data, seed=seed))


def test_every_fault_has_a_witness():
    assert sorted(WITNESSES) == sorted(FAULTS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_passes_the_plainest_case(name):
    assert not failures(name, one_step(load(f"planted/{name}").supports))


@pytest.mark.parametrize("name", FAULTS)
def test_a_witness_is_at_the_threshold(name):
    size, threshold = Size.of(in_order(name)), vars(FAULTS[name].threshold)
    recorded = {field: limit for field, limit in threshold.items() if limit}
    assert {field: getattr(size, field) for field in recorded} == recorded


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in FATAL])
def test_a_fault_fails_its_witness(name):
    *earlier, last = in_order(name)
    for scenario in earlier:
        assert not failures(name, scenario)
    found = next(filter(None, (failures(name, each) for each in with_other_data(last))), None)
    assert found
    # An exception by accident would make a fault easier to find than it claims to be.
    assert (found[0].check == "error") == (name in ("trtllm-17643-raises", "negative-context"))


@pytest.mark.parametrize(("name", "check"), FATAL.items())
def test_a_fatal_fault_ends_its_worker(name, check):
    with Worker(Target(f"planted/{name}", "cpu")) as worker:
        verdict = worker.run(WITNESSES[name], timeout=1 if check == "hang" else None)
    assert [failure.check for failure in verdict.failures] == [check]


@pytest.mark.parametrize("name", FAULTS)
def test_the_backend_without_the_fault_passes_each_witness(name):
    ancestors = load(f"planted/{name}").factory.__mro__
    nearest = next(CORRECT[each] for each in ancestors if each in CORRECT)
    assert not failures(nearest, in_order(name)[-1])


def capped(scenario, field, most):
    def shorter(row):
        kv_len = min(row.kv_len, most) if field == "kv_len" else row.kv_len
        held = zip(row.pages, scenario.pools, strict=True)
        pages = tuple(own[: ceil_div(kv_len, pool.page_size)] for own, pool in held)
        q_len = min(row.q_len, most)
        mask = row.mask and tuple(line[:q_len] for line in row.mask[:q_len])
        return replace(row, q_len=q_len, kv_len=kv_len, pages=pages, mask=mask)

    steps = (replace(step, rows=tuple(map(shorter, step.rows))) for step in scenario.steps)
    return replace(scenario, steps=tuple(steps))


# Shorter rows would see these witnesses' evicted pages, or write their shared ones.
NOT_SHORTENED = (
    "trtllm-16714-holes",
    "values-behind-window",
    "prefix-of-first-two-rows",
    "shared-page-counted-twice",
    "cascade-prefix-has-no-window",
    "cascade-sink-at-both-levels",
)
LENGTHS = [
    (name, field, limit)
    for name, entry in FAULTS.items()
    for field in ("q_len", "kv_len")
    if (limit := getattr(entry.threshold, field)) and name not in (*NOT_SHORTENED, *FATAL)
]


@pytest.mark.parametrize(("name", "field", "limit"), LENGTHS)
def test_a_fault_passes_one_token_under_its_threshold(name, field, limit):
    for scenario in list(with_other_data(capped(WITNESSES[name], field, limit - 1)))[:2]:
        assert not failures(name, scenario)
