"""Graph replays, through the CPU's stand-in for CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from building import eager, replay, row, scenario
from offenders import assert_clean, hooked, only_failure, run

from pagefuzz._harness import device
from pagefuzz.backends.tiled import Tiled

PADDING = row(None, 1, 0, [])
STEPS = (
    replay(row(0, 1, 4, [5]), row(1, 1, 6, [2, 7])),
    eager(row(0, 3, 7, [5, 3])),
    replay(row(1, 1, 7, [2, 7]), PADDING),
    replay(row(0, 2, 9, [5, 3, 1]), tokens=3, max_q_len=3),
)


def graph_verdict(factory, **fields):
    return run(factory, scenario(*STEPS, **fields), Tiled.supports)


def plans_of(**fields):
    plans = []

    class Looking(Tiled):
        def plan(self, batch):
            super().plan(batch)
            plans.append(
                {
                    "addresses": (batch.kv_lens.data_ptr(), batch.page_tables[0].data_ptr()),
                    "limits": (batch.max_q_len, batch.max_kv_len, batch.page_tables[0].shape[1]),
                    "kv_lens": batch.kv_lens.tolist(),
                    "pages": set(batch.page_tables[0].flatten().tolist()),
                    "slots": set(batch.slots[0].tolist()),
                }
            )

    assert_clean(graph_verdict(Looking, **fields))
    return plans[:2], plans[2:]


def test_a_replay_runs_no_python_but_the_plan():
    buckets = []
    verdict = graph_verdict(hooked(lambda call: buckets.append(call.batch.bucket)))
    assert_clean(verdict)
    assert verdict.calls == 4
    # Each bucket is warmed up and captured, and then the eager step runs.
    assert buckets == [STEPS[0].bucket] * 2 + [STEPS[3].bucket] * 2 + [None]


@pytest.mark.parametrize("shared", [False, True])
def test_a_bucket_keeps_its_addresses_and_host_limits(shared):
    captures, steps = plans_of(shared_buffers=shared, spare_context=4)
    for name in ("addresses", "limits"):
        assert captures[0][name] == steps[0][name] == steps[2][name]
        assert captures[1][name] == steps[3][name]
    assert captures[0]["limits"] == (1, 13, 4)
    assert (captures[0]["addresses"] == captures[1]["addresses"]) == shared


@pytest.mark.parametrize(("long", "kv_lens"), [(False, [[1, 1], [3]]), (True, [[9, 9], [9]])])
def test_a_capture_sees_only_the_scratch_page(long, kv_lens):
    captures, _ = plans_of(long_capture=long)
    assert [each["kv_lens"] for each in captures] == kv_lens
    assert all((each["pages"], each["slots"]) == ({0}, {-1}) for each in captures)


@pytest.mark.parametrize(
    "temporary",
    [
        lambda batch: {"kv_lens": batch.kv_lens.clone()},
        lambda batch: {"page_tables": (batch.page_tables[0].clone(),)},
        lambda batch: {"max_kv_len": max(each.kv_len for each in batch.rows)},
    ],
    ids=["lengths", "table", "host length"],
)
def test_what_the_plan_makes_anew_goes_stale_in_replays_only(temporary):
    class Stale(Tiled):
        def plan(self, batch):
            super().plan(replace(batch, **temporary(batch)))

    failures = graph_verdict(Stale).failures
    assert {each.step for each in failures if each.check == "output"} == {0, 2, 3}


def test_a_buffer_that_the_plan_refreshes_in_place_stays_current():
    class Buffered(Tiled):
        lengths = torch.zeros(2, dtype=torch.int32)

        def plan(self, batch):
            kv_lens = self.lengths[: len(batch.rows)].copy_(batch.kv_lens)
            super().plan(replace(batch, kv_lens=kv_lens))

    assert_clean(graph_verdict(Buffered))


def test_a_host_read_fails_the_capture_and_says_so():
    failure = only_failure(graph_verdict(hooked(lambda call: call.batch.kv_lens.tolist())))
    assert (failure.check, failure.step) == ("error", 0)
    assert failure.message.endswith("does not allow (while its graph was captured)")


@pytest.mark.parametrize("is_capturing", [False, True], ids=["warm-up", "capture"])
def test_only_an_error_inside_a_capture_costs_the_process(is_capturing, monkeypatch):
    monkeypatch.setattr(device, "is_capturing", lambda _: is_capturing)
    verdict = graph_verdict(hooked(lambda call: 1 / 0))
    assert only_failure(verdict).message.endswith("(while its graph was captured)")
    assert verdict.poisoned == is_capturing


def test_each_replay_has_its_own_lse_judged():
    def spoil_length_7(call):
        call.lse[0] += call.batch.kv_lens[0] == 7

    failures = graph_verdict(hooked(spoil_length_7)).failures
    assert [(each.check, each.step) for each in failures] == [("lse", 1), ("lse", 2)]


def test_a_correct_backend_under_inference_mode_passes():
    class Inferring(Tiled):
        attend = torch.inference_mode()(Tiled.attend)

    assert_clean(graph_verdict(Inferring))
