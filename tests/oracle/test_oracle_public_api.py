"""The oracle and the strategies as a user's own property test would use them."""

import pytest
import torch
from hypothesis import Phase, given, settings
from sampling import seeded

from pagefuzz import Supports
from pagefuzz.oracle import Reference, paged_attention, reference
from pagefuzz.strategies import scenarios

DECODE = Supports(
    head_dims=[16],
    groups=[1],
    page_sizes=[4],
    max_q_len=1,
    max_kv_len=40,
    max_rows=3,
    max_pool_tokens=512,
    padding=[],
)


def arguments_for(scenario):
    layer, rows = next(each for each in scenario.layers if each.kv_heads), scenario.steps[0].rows
    pool, generator = scenario.pools[layer.pool], torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(getattr(torch, scenario.dtype))

    tables = [torch.tensor(row.pages[layer.pool], dtype=torch.int32) for row in rows]
    return {
        "q": normal(len(rows), layer.q_heads, layer.head_dim),
        "k_cache": normal(pool.pages, pool.page_size, layer.kv_heads, layer.head_dim),
        "v_cache": normal(pool.pages, pool.page_size, layer.kv_heads, layer.head_dim),
        "page_table": torch.nn.utils.rnn.pad_sequence(tables, batch_first=True),
        "kv_lens": torch.tensor([row.kv_len for row in rows], dtype=torch.int32),
        "q_indptr": torch.arange(len(rows) + 1, dtype=torch.int32),
        "scale": layer.scale,
    }


def decode(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, overrun=0):
    k, v = (cache[page_table].flatten(1, 2).float() for cache in (k_cache, v_cache))
    logits = scale * torch.einsum("rhd,rkhd->rhk", q.float(), k)
    hidden = torch.arange(k.shape[1]) >= kv_lens[:, None, None] + overrun
    return torch.einsum("rhk,rkhd->rhd", logits.masked_fill(hidden, -torch.inf).softmax(-1), v)


def property_of(**fault):
    @settings(seeded(25), phases=[Phase.generate])
    @given(scenarios(DECODE, device="cpu"))
    def agrees(scenario):
        arguments = arguments_for(scenario)
        answer = reference(**arguments)
        assert isinstance(answer, Reference)
        out = decode(**arguments, **fault).to(arguments["q"].dtype)
        assert ((out - answer.out).abs() <= answer.out_bound).all(), "wrong output"

    return agrees


def test_a_correct_kernel_passes():
    property_of()()


def test_a_kernel_that_reads_one_key_too_many_fails():
    with pytest.raises(AssertionError, match="wrong output"):
        property_of(overrun=1)()


def tiny_call(**changes):
    return {
        "q": torch.ones(2, 2, 4),
        "k_cache": torch.ones(3, 2, 1, 4),
        "v_cache": torch.arange(6.0).view(3, 2, 1, 1),
        "page_table": torch.tensor([[1, 0]]),
        "kv_lens": torch.tensor([3]),
        "q_indptr": torch.tensor([0, 2]),
        "scale": 1.0,
    } | changes


def test_answers_are_float64_in_the_documented_shapes():
    answer = reference(**tiny_call(), sinks=torch.zeros(2))
    assert [tuple(each.shape) for each in answer] == [(2, 2, 1), (2, 2), (2, 2, 1), (2, 2)]
    assert {each.dtype for each in answer} == {torch.float64}


@pytest.mark.parametrize("oracle", [paged_attention, reference])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        # FlashAttention's "off" and its "only the query's own key".
        ({"window": -1}, "window"),
        ({"window": 0}, "window"),
        # Indexing would wrap round to the pool's last page, just as a faulty kernel does.
        ({"page_table": torch.tensor([[-1, 0]])}, "page_table"),
        # Lengths that leave the queries out. The answer would be NaN, which means "not judged".
        ({"kv_lens": torch.tensor([1])}, "kv_lens"),
    ],
    ids=["window -1", "window 0", "visible page -1", "more queries than keys"],
)
def test_arguments_outside_the_contract_are_rejected(oracle, changes, named):
    with pytest.raises(ValueError, match=named):
        oracle(**tiny_call(**changes))
