"""An adapter may own its cache, in a form that no strided view expresses."""

from dataclasses import replace

import pytest
import torch
from building import eager, replay, row, scenario
from offenders import HISTORY, assert_clean, only_failure, run
from sampling import is_small, sample

from pagefuzz import KVCache
from pagefuzz._verdict import PROTOCOL
from pagefuzz.backends._common import to_fp8
from pagefuzz.backends.tiled import Tiled


class Swizzled:
    """Each slot is K then V as one record, and a page's records are rotated by the page's id."""

    def __init__(self, model, layer):
        self.pool, self.layer = model.pools[layer.pool], layer
        dtype = getattr(torch, layer.cache_dtype) if layer.cache_dtype else model.dtype
        shape = (self.pool.pages, self.pool.page_size, layer.kv_heads)
        self.records = torch.zeros(*shape, layer.head_dim + layer.value_dim, dtype=dtype)

    def place(self, pages, slots):
        return pages, (slots + pages) % self.pool.page_size

    def load(self, pages, slots, k, v):
        self.records[self.place(pages, slots)] = torch.cat([k, v], -1)

    def read(self):
        pages, slots = torch.arange(self.pool.pages)[:, None], torch.arange(self.pool.page_size)
        logical = self.records[Swizzled.place(self, pages, slots)]
        return logical.split([self.layer.head_dim, self.layer.value_dim], -1)


class Owner(Tiled):
    storage = Swizzled

    @classmethod
    def allocate_caches(cls, model):
        owners = [each for each in model.layers if each.kv_heads and each.shares_cache is None]
        return {layer.id: cls.storage(model, layer) for layer in owners}

    def __init__(self, model, cache, limits):
        super().__init__(model, {}, limits)
        self.own = cache

    def write(self, layer, k, v):
        own, slots = self.own[layer.id], self.batch.slots[layer.pool].long()
        size, dtype = own.pool.page_size, own.records.dtype
        slots = torch.where(slots < 0, own.pool.scratch_page * size, slots)
        if layer.cache_dtype:
            k, v = to_fp8(k, layer.k_scale, dtype), to_fp8(v, layer.v_scale, dtype)
        self.append(own, slots // size, slots % size, k.to(dtype), v.to(dtype))

    def append(self, own, *write):
        own.load(*write)

    def attend(self, layer, q, out):
        self.cache[layer.id] = KVCache(*self.own[layer.id].read())
        return super().attend(layer, q, out)


def test_a_right_one_is_clean_on_drawn_scenarios():
    drawn = sample(replace(Tiled.supports, token_scales=[]), 30, keep=is_small)
    assert any(step.bucket for each in drawn for step in each.steps)
    for each in drawn:
        assert_clean(run(Owner, each, Tiled.supports))


def test_without_a_write_method_the_harness_appends_through_load():
    class Reader:
        allocate_caches = Owner.allocate_caches

        def __init__(self, *given):
            inner = Owner(*given)
            self.plan, self.attend = inner.plan, inner.attend

    assert_clean(run(Reader))


@pytest.mark.parametrize(("page", "place", "slot"), [(0, 1, 1), (11, 0, 1), (5, 1, 0)])
def test_a_stray_write_is_found_in_any_slot_and_named_as_the_kernel_knows_it(page, place, slot):
    class Astray(Owner):
        def attend(self, layer, q, out):
            result = super().attend(layer, q, out)
            self.own[layer.id].records[page, place, 0, -1] += 1
            return result

    failure = only_failure(run(Astray))
    found = failure.diagnosis
    assert (failure.check, found.kind, found.page, found.slot) == (
        "cache",
        "stray_write",
        page,
        slot,
    )


def test_an_append_that_forgets_the_rotation_is_found():
    class Unrotated(Owner):
        def append(self, own, pages, slots, k, v):
            own.records[pages, slots] = torch.cat([k, v], -1)

    assert only_failure(run(Unrotated)).check == "cache"


def test_a_load_that_disagrees_with_read_is_found():
    class Lopsided(Swizzled):
        def place(self, pages, slots):
            return pages, slots

    assert only_failure(run(type("Bad", (Owner,), {"storage": Lopsided}))).check == "cache"


@pytest.mark.parametrize(
    ("read", "origin", "message"),
    [
        (lambda self: 1 / 0, "ZeroDivisionError", "ZeroDivisionError"),
        (lambda self: (self.records, self.records), PROTOCOL, "the K that read() gave has shape"),
    ],
)
def test_a_mistake_in_the_storage_is_the_backends_error(read, origin, message):
    class Broken(Owner):
        storage = type("Unreadable", (Swizzled,), {"read": read})

        def attend(self, layer, q, out):
            return None

    failure = only_failure(run(Broken))
    assert failure.origin.startswith(origin)
    assert failure.message.startswith(message)


def test_a_layer_that_is_left_without_a_cache_is_named():
    failure = only_failure(
        run(type("Bad", (Owner,), {"allocate_caches": lambda model: {}}), HISTORY)
    )
    assert failure.message.startswith("allocate_caches gave no cache for layer 0")


def test_a_batch_says_whether_it_is_a_capture_and_who_came_and_left():
    told = []

    class Listening(Tiled):
        def plan(self, batch):
            told.append((batch.is_capture, batch.arrived, batch.left))
            super().plan(batch)

    first, second, third = (row(request, 1, 3, [1 + request]) for request in range(3))
    history = scenario(eager(first, second), replay(third, second), eager(first))
    assert_clean(run(Listening, history, Tiled.supports))
    assert told == [(True, (), ()), (False, (0, 1), ()), (False, (2,), (0,)), (False, (0,), (2, 1))]
