"""What an adapter is handed: shapes, strides and metadata."""

import pytest
import torch
from building import eager, layer, pool, replay, row, scenario
from offenders import HISTORY, STEPS, assert_clean, hooked, run, run_function

from pagefuzz.backends.tiled import Tiled
from pagefuzz.oracle import paged_attention
from pagefuzz.scenario import Bucket


def calls_of(history):
    calls = []
    assert_clean(run(hooked(calls.append), history, Tiled.supports))
    return calls


def addresses(view):
    every = torch.arange(view.untyped_storage().nbytes() // view.element_size())
    return every.as_strided(view.shape, view.stride(), view.storage_offset()).flatten()


# Pages of 4 slots, 2 KV heads, K of 24 and V of 16.
@pytest.mark.parametrize(
    ("layout", "storage", "k_strides", "v_strides", "v_after_k"),
    [
        ("NHD", "separate", (192, 48, 24, 1), (128, 32, 16, 1), None),
        ("HND", "separate", (192, 24, 96, 1), (128, 16, 64, 1), None),
        ("NHD", "padded", (256, 48, 24, 1), (192, 32, 16, 1), None),
        ("HND", "padded", (256, 24, 96, 1), (192, 16, 64, 1), None),
        ("NHD", "interleaved", (320, 48, 24, 1), (320, 32, 16, 1), 192),
        ("HND", "interleaved", (320, 24, 96, 1), (320, 16, 64, 1), 192),
        ("NHD", "fused", (320, 80, 40, 1), (320, 80, 40, 1), 24),
        ("HND", "fused", (320, 40, 160, 1), (320, 40, 160, 1), 24),
    ],
)
def test_cache_views(layout, storage, k_strides, v_strides, v_after_k):
    layers = [layer(kv_heads=2, head_dim=24, v_head_dim=16)]
    history = scenario(*STEPS, layers=layers, pools=[pool(layout=layout, storage=storage)])
    k, v = calls_of(history)[0].cache
    assert (k.shape, v.shape) == ((12, 4, 2, 24), (12, 4, 2, 16))
    assert (k.stride(), v.stride()) == (k_strides, v_strides)
    assert v_after_k in (None, v.storage_offset() - k.storage_offset())
    assert k.data_ptr() % 16 == v.data_ptr() % 16 == 0
    assert len(torch.cat([addresses(k), addresses(v)]).unique()) == k.numel() + v.numel()


@pytest.mark.parametrize(("fused", "strides"), [(False, [32, 16, 16]), (True, [64, 64, 64])])
def test_q_k_and_v_are_contiguous_unless_fused(fused, strides):
    call = calls_of(scenario(*STEPS, fused_qkv=fused))[1]
    assert [each.stride() for each in (call.q, call.k, call.v)] == [(s, 16, 1) for s in strides]
    assert call.out.is_contiguous()


def test_each_pool_has_its_own_tables_and_slots():
    history = scenario(
        eager(row(0, 2, 5, [3, 1], [6, 7, 2]), row(1, 1, 1, [2], [4])),
        layers=[layer(id=0, kv_heads=0), layer(id=2, pool=1), layer(id=5)],
        pools=[pool(), pool(page_size=2, pages=8, pages_per_block=2)],
        filler="negative",
    )
    calls = calls_of(history)
    assert [call.layer.id for call in calls] == list(calls[0].caches) == [2, 5]
    assert calls[0].model.layers == history.layers

    batch = calls[0].batch
    assert [table.tolist() for table in batch.page_tables] == [
        [[3, 1], [2, -1]],
        [[6, 7, 2, -1], [4, -1, -1, -1]],
    ]
    assert batch.block_tables[1].tolist() == [[3, 1], [2, -1]]
    assert [slots.tolist() for slots in batch.slots] == [[15, 4, 8], [15, 4, 8]]
    assert (batch.kv_lens.tolist(), batch.q_indptr.tolist()) == ([5, 1], [0, 2, 3])
    assert (batch.max_q_len, batch.max_kv_len, batch.bucket) == (2, 5, None)
    tensors = (batch.kv_lens, batch.q_indptr, *batch.page_tables, *batch.slots)
    assert {each.dtype for each in tensors} == {torch.int32}


@pytest.mark.parametrize("filler", ["free", "scratch", "negative"])
def test_the_host_rows_name_the_same_pages_as_the_device_table(filler):
    history = scenario(eager(row(0, 1, 10, [-1, -1, 4])), layers=[layer(window=2)], filler=filler)
    batch = calls_of(history)[0].batch
    assert list(batch.rows[0].pages[0]) == batch.page_tables[0][0].tolist()
    assert (min(batch.rows[0].pages[0]) < 0) == (filler == "negative")


def test_limits_cover_every_step():
    steps = (*STEPS, replay(row(4, 1, 8, [5, 2]), tokens=6, max_q_len=6))
    limits = calls_of(scenario(*steps, spare_context=3))[0].limits
    assert (limits.max_rows, limits.max_tokens, limits.max_kv_len) == (2, 6, 11)
    assert limits.buckets == (Bucket(rows=1, tokens=6, max_q_len=6),)


def test_a_knob_has_the_scenarios_value_or_else_its_first():
    seen = []
    for knobs in ({"splits": 8}, {}):
        run(hooked(lambda call: seen.append(call.model.knobs)), scenario(STEPS[0], knobs=knobs))
    assert seen == [{"splits": 8}, {"splits": 1}]


@pytest.mark.parametrize(
    "history",
    [
        HISTORY,
        scenario(*STEPS, layers=[layer(window=3, causal=False, softcap=2.0, sinks=(3.0, 1.0))]),
    ],
    ids=["plain", "every option"],
)
def test_a_function_finds_the_new_tokens_in_the_cache_and_gets_the_options_it_names(history):
    def attention(q, window, causal, softcap, sinks, **core):
        options = {"window": window, "causal": causal, "softcap": softcap, "sinks": sinks}
        return paged_attention(q, **core, **options)[0].to(q.dtype)

    assert_clean(run_function(attention, history))
