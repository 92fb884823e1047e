"""Chunked local attention, from the strategy to the repro script."""

import sys

import pytest
import torch
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write
from sampling import sample

from pagefuzz import Supports
from pagefuzz._store.fixture import load_fixture
from pagefuzz.oracle import paged_attention, reference

ADAPTER = """
import torch
import pagefuzz


@pagefuzz.supports(head_dims=[64], groups=[1], max_kv_len=200, max_rows=4, padding=[])
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, chunk):
    out = torch.zeros_like(q)
    for pages, n, a, b in zip(page_table, kv_lens, q_indptr, q_indptr[1:]):
        k, v = (cache[pages].flatten(0, 1)[:n].float() for cache in (k_cache, v_cache))
        keys, queries = torch.arange(n), torch.arange(n - (b - a), n)[:, None]
        first = queries // chunk * chunk if chunk else 0
        {defect}
        logits = scale * torch.einsum("qhd,khd->hqk", q[a:b].float(), k)
        weights = logits.masked_fill((keys > queries) | (keys < first), -torch.inf).softmax(-1)
        out[a:b] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
"""
BACKEND = "--backend=kernel.py:attention"


@pytest.mark.parametrize("oracle", [paged_attention, reference])
@pytest.mark.parametrize(
    ("causal", "seen"), [(True, [[3, 4], [3, 4, 5], [6]]), (False, [[3, 4, 5], [3, 4, 5], [6]])]
)
def test_a_query_sees_only_its_own_chunk(oracle, causal, seen):
    # Equal weights on one-hot values show which keys each query saw.
    q, v_cache = torch.zeros(3, 1, 8).half(), torch.eye(8).half().view(1, 8, 1, 8)
    metadata = torch.tensor([[0]]), torch.tensor([7]), torch.tensor([0, 3])
    out = oracle(q, v_cache, v_cache, *metadata, 1.0, chunk=3, causal=causal)[0]
    assert [each.nonzero().flatten().tolist() for each in out[:, 0]] == seen


def test_drawn_chunks_cut_through_contexts():
    cut = [
        any(layer.chunk and row.kv_len > layer.chunk for row in step.rows)
        for scenario in sample(Supports(chunk=True), 200)
        for layer in scenario.layers
        for step in scenario.steps[:1]
    ]
    assert sum(cut) >= 20


def test_a_right_adapter_is_clean(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": ADAPTER.format(defect="")})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40")
    assert status == 0, output
    assert "chunks: " in output


def test_a_chunk_that_starts_a_key_early_is_found_and_scripted(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": ADAPTER.format(defect="first = first - 1")})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    assert load_fixture(path).needs == ("a chunk",)
    assert "which the chunk hides" in output
    assert pagefuzz("repro", str(path), BACKEND, "--output=script.py")[0] == 0
    assert run([sys.executable, "script.py"], tmp_path)[0] != 0
    script = (tmp_path / "script.py").read_text()
    write(tmp_path, {"script.py": script.replace("first = first - 1", "pass")})
    assert run([sys.executable, "script.py"], tmp_path) == (0, "passed\n")


def test_an_incident_shows_that_the_chunk_is_ignored(pagefuzz, tmp_path):  # noqa: F811
    incident = "q_heads = 4\nhead_dim = 64\npage_size = 16\nkv_lens = [150]\nchunk = 64\n"
    write(tmp_path, {"kernel.py": ADAPTER.format(defect="first = 0"), "outage.toml": incident})
    status, output = pagefuzz("replay", "outage.toml", BACKEND)
    assert status == 1
    assert "this is the answer for no chunk" in output
