"""The `cache`, `inputs` and `guards` checks."""

import pytest
import torch
from building import pool, scenario
from msgspec.structs import replace
from offenders import (
    HISTORY,
    STEPS,
    TWO_LAYERS,
    assert_clean,
    element_at,
    hooked,
    offence,
    only_failure,
    run,
)

from pagefuzz.backends.tiled import Tiled


def flip_last_bit(element):
    element.view(torch.int16).bitwise_xor_(torch.tensor(1, dtype=torch.int16))


@pytest.mark.parametrize("half", ["k", "v"])
@pytest.mark.parametrize(
    ("page", "slot", "owner"),
    [
        (5, 1, "which request 4 owns (position 1)"),
        (1, 2, "past the end of request 7"),
        (11, 3, "which no row of this step owns"),
        (0, 0, "the scratch page"),
    ],
)
def test_one_stray_bit_in_the_cache_is_placed(half, page, slot, owner):
    failure = offence(lambda call: flip_last_bit(getattr(call.cache, half)[page, slot, 1, 7]))
    assert (failure.check, failure.layer) == ("cache", 3)
    assert f"{half.upper()} in slot {slot} of page {page}" in failure.message
    diagnosis = failure.diagnosis
    assert (diagnosis.kind, diagnosis.page, diagnosis.slot) == ("stray_write", page, slot)
    assert diagnosis.text.endswith(owner)


def test_a_write_to_another_layers_cache_names_that_layer():
    failure = offence(lambda call: call.caches[0].v[3, 0].zero_())
    assert (failure.check, failure.layer) == ("cache", 0)


def test_a_misplaced_token_is_traced_to_its_row():
    failure = offence(lambda call: call.cache.k[6, 1].copy_(call.k[2]))
    assert failure.diagnosis.text.startswith("wrote token 2, of row 1, to slot 1 of page 6")


def test_a_write_that_does_nothing_fails_the_cache_check():
    class Forgetful(Tiled):
        def write(self, layer, k, v):
            pass

    failure = only_failure(run(Forgetful))
    assert (failure.check, failure.step, failure.diagnosis.kind) == ("cache", 0, "wrong_write")
    assert (failure.diagnosis.page, failure.diagnosis.slot) == (2, 0)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stray_write_is_found_even_if_the_next_step_overwrites_it(overlap):
    factory = hooked(lambda call: call.cache.k[2, 2].zero_(), step=0, layer_id=0)
    failure = only_failure(run(factory, replace(HISTORY, overlap=overlap)))
    assert (failure.check, failure.step, failure.layer) == ("cache", 0, 0)


def test_nan_in_free_pages_is_compared_by_its_bits():
    history = replace(HISTORY, nan_free_pages=True, nan_tails=True)
    assert_clean(run(hooked(lambda call: None), history))
    assert offence(lambda call: call.cache.v[11].nan_to_num_(), history).check == "cache"


@pytest.mark.parametrize("storage", ["separate", "interleaved", "padded", "fused"])
@pytest.mark.parametrize("half", ["k", "v"])
@pytest.mark.parametrize("page", [-1, 12])
def test_a_write_one_page_outside_the_pool_hits_a_guard(storage, half, page):
    def write_outside(call):
        cache = getattr(call.cache, half)
        element_at(cache, page * cache.stride(0)).zero_()

    history = scenario(*STEPS, layers=TWO_LAYERS, pools=[pool(storage=storage)])
    failure = offence(write_outside, history)
    assert (failure.check, failure.layer) == ("guards", 3)


INPUTS = {
    "q": lambda call: call.q[1, 0],
    "k": lambda call: call.k[1, 0],
    "v": lambda call: call.v[1, 0],
    "kv_lens": lambda call: call.batch.kv_lens[1],
    "q_indptr": lambda call: call.batch.q_indptr[1],
    "page_tables[0]": lambda call: call.batch.page_tables[0][1],
    "block_tables[0]": lambda call: call.batch.block_tables[0][1],
    "slots[0]": lambda call: call.batch.slots[0][1],
}


@pytest.mark.parametrize("crowded", [False, True], ids=["own buffers", "fused and shared"])
@pytest.mark.parametrize("name", INPUTS)
def test_a_changed_input_is_named(name, crowded):
    history = replace(HISTORY, fused_qkv=crowded, shared_buffers=crowded)
    failure = offence(lambda call: INPUTS[name](call).add_(1), history)
    assert failure.check == "inputs"
    assert failure.message.startswith(f"the backend changed {name}: element [1")
    assert failure.layer == (3 if name in "qkv" else None)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda call: element_at(call.out, call.out.numel()), "1 element past the end of out"),
        (lambda call: element_at(call.out, -3), "3 elements before the start of out"),
        (lambda call: element_at(call.batch.kv_lens, 2), "1 element past the end of kv_lens"),
    ],
    ids=["after out", "before out", "after kv_lens"],
)
def test_a_write_beside_a_buffer_is_placed(place, message):
    failure = offence(lambda call: place(call).zero_())
    assert (failure.check, failure.message) == ("guards", f"the backend wrote {message}")


def test_an_overrun_of_a_small_step_shows_in_buffers_sized_for_a_larger_one():
    factory = hooked(lambda call: element_at(call.out, call.out.numel()).zero_(), step=0)
    failure = only_failure(run(factory, replace(HISTORY, shared_buffers=True)))
    assert (failure.check, failure.step) == ("guards", 0)


def test_wrong_answers_before_the_damage_are_still_reported():
    def hook(call):
        (call.out if len(call.out) == 2 else call.q).zero_()

    found = [(each.check, each.step) for each in run(hooked(hook, layer_id=3)).failures]
    assert found == [("inputs", 1), ("output", 0)]


def test_the_output_and_the_backends_own_scratch_start_dirty():
    dirty = []

    class Looking(Tiled):
        def attend(self, layer, q, out):
            dirty.extend(bool(each.isnan().all()) for each in (out, torch.empty(3)))
            return super().attend(layer, q, out)

    assert_clean(run(Looking, replace(HISTORY, shared_buffers=True), Tiled.supports))
    assert dirty == [True] * 8
    assert torch.get_deterministic_debug_mode() == 0
