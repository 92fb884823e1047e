from typing import get_args

import pytest
import torch
from building import eager, replay, row, scenario
from msgspec.structs import replace
from offenders import HISTORY, TWO_LAYERS, hooked, only_failure, run, run_function

from pagefuzz import Unsupported
from pagefuzz._errors import BadField
from pagefuzz._verdict import FLAWS
from pagefuzz.oracle import paged_attention
from pagefuzz.scenario._types import Flaw

PADDING = row(None, 1, 0, [])
IN_A_GRAPH = scenario(replay(row(1, 2, 6, [5, 2]), PADDING, tokens=4), layers=TWO_LAYERS)


def one_step_up(out):
    """The least change there is, which the bound allows."""
    out.view(torch.int16)[:1, 1, 0] += 1


def exact(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
    return paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale)[0].to(q.dtype)


def flawed(flaw):
    return replace(HISTORY, opt_in="invalid", flaw=flaw)


def test_the_lists_of_flaws_agree():
    assert tuple(FLAWS) == get_args(Flaw)


@pytest.mark.parametrize("check", ["repeat", "batch-invariance"])
def test_a_steady_backend_passes_and_the_verdict_says_so(check):
    verdict = run_function(exact, replace(HISTORY, opt_in=check))
    assert (verdict.failures, verdict.opt_in) == ((), f"{check}, the same bits")


def test_one_bit_that_changes_between_two_answers_fails_repeat_alone():
    calls = []

    def every_other_time(call):
        calls.append(call)
        if len(calls) % 2:
            one_step_up(call.out)

    backend = hooked(every_other_time, layer_id=3)
    assert not run(backend).failures
    failure = only_failure(run(backend, replace(HISTORY, opt_in="repeat")))
    assert (failure.check, failure.step, failure.layer, failure.head) == ("repeat", 0, 3, 1)
    assert "the output of row 0, position 4, head 1" in failure.message


def test_an_lse_that_depends_on_the_batch_fails_batch_invariance():
    backend = hooked(lambda call: call.lse[-1:].add_(1e-5 * len(call.batch.rows)), layer_id=3)
    assert not run(backend, replace(HISTORY, opt_in="repeat")).failures
    failure = only_failure(run(backend, replace(HISTORY, opt_in="batch-invariance")))
    assert (failure.check, failure.step) == ("batch-invariance", 1)
    assert failure.message.startswith("the LSE of row 0, position 6")


def test_a_graph_is_compared_with_the_row_run_eagerly():
    backend = hooked(lambda call: call.batch.bucket and one_step_up(call.out))
    cases = [replace(IN_A_GRAPH, opt_in=check) for check in ("repeat", "batch-invariance")]
    assert not run(backend, cases[0], backend.supports).failures
    failure = only_failure(run(backend, cases[1], backend.supports))
    assert failure.check == "batch-invariance"


def test_padding_may_differ_between_two_answers():
    backend = hooked(lambda call: call.out[2:].normal_())
    case = scenario(eager(row(1, 2, 6, [5, 2]), PADDING), opt_in="repeat")
    assert run(backend, case).opt_in == "repeat, the same bits"


@pytest.mark.parametrize(
    "opt_in", [{"opt_in": "repeat"}, {"opt_in": "invalid", "flaw": "int64_table"}]
)
def test_a_wrong_answer_to_valid_input_is_never_put_down_to_an_opt_in_check(opt_in):
    verdict = run(hooked(lambda call: call.out.normal_()), replace(HISTORY, **opt_in))
    assert ({each.check for each in verdict.failures}, verdict.opt_in) == ({"output"}, None)


def trusting(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, max_q_len, max_kv_len):
    """Reads as a kernel does, from addresses."""

    def read(tensor, shape):
        strides = (shape[-1], 1)[-len(shape) :]
        raw = torch.empty(0, dtype=torch.int32).set_(tensor.untyped_storage())
        return raw.as_strided(shape, strides, tensor.storage_offset())

    lengths, offsets = read(kv_lens, kv_lens.shape), read(q_indptr, q_indptr.shape)
    flat, out = read(page_table, (page_table.numel() + 1,)), torch.zeros_like(q)
    for index, length in enumerate(lengths.clamp(max=max_kv_len).tolist()):
        start, end = offsets[index : index + 2].tolist()
        pages = flat[index * page_table.shape[1] :][: -(-length // 4)]
        for token in range(start, min(end, start + max_q_len)):
            seen = max(1, length - (end - 1 - token))
            k, v = (half[pages].flatten(0, 1)[:seen].double() for half in (k_cache, v_cache))
            k, v = (half.repeat_interleave(q.shape[1] // k.shape[1], 1) for half in (k, v))
            weights = (torch.einsum("hd,khd->hk", q[token].double(), k) * scale).softmax(-1)
            out[token] = torch.einsum("hk,khd->hd", weights, v)
    return out


@pytest.mark.parametrize("flaw", FLAWS)
def test_each_flaw_fools_a_kernel_that_trusts_its_metadata(flaw):
    failure = only_failure(run_function(trusting, flawed(flaw)))
    assert (failure.check, failure.origin) == ("invalid", flaw)
    assert failure.message.startswith(f"it took {FLAWS[flaw]} without complaint, and row ")


@pytest.mark.parametrize("refusal", [TypeError, Unsupported])
def test_a_refusal_or_the_right_answer_passes(refusal):
    def careful(call):
        if call.batch.kv_lens.dtype != torch.int32:
            raise refusal("lengths must be int32")

    endings = [run(hooked(careful), flawed(flaw)) for flaw in ("int64_lengths", "int64_table")]
    assert [(each.failures, each.opt_in) for each in endings] == [
        ((), "int64 lengths, refused"),
        ((), "an int64 page table, answered rightly"),
    ]


def test_a_flaw_that_a_history_is_too_small_for_is_not_counted():
    case = scenario(eager(row(0, 1, 3, [1])), opt_in="invalid", flaw="narrow_table")
    assert run_function(exact, case).opt_in is None


def test_a_flaw_needs_its_check_and_eager_steps():
    with pytest.raises(BadField, match="go together"):
        scenario(eager(row(0, 1, 3, [1])), flaw="int64_table")
    with pytest.raises(BadField, match="needs eager steps"):
        scenario(replay(row(0, 1, 3, [1])), opt_in="invalid", flaw="int64_table")
