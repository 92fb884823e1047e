"""Token scales and context parallelism, from the strategy to the repro script."""

import sys

import pytest
import torch
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write

from pagefuzz._store.fixture import load_fixture
from pagefuzz.backends._scaled import ScaledKVCache
from pagefuzz.oracle._quantization import with_token_scales
from pagefuzz.scenario import Layer, Pool

ADAPTER = """
import torch
import pagefuzz


@pagefuzz.supports(head_dims=[64], groups=[1], max_kv_len=200, max_rows=4, padding=[])
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, {arguments}):
    out, lse = torch.zeros_like(q), torch.zeros(q.shape[:2])
    k_cache, v_cache = k_cache.float(), v_cache.float()
    {before}
    for pages, n, a, b in zip(page_table, kv_lens, q_indptr, q_indptr[1:]):
        keys, queries = torch.arange(n)[cp_rank::cp_size], torch.arange(n - (b - a), n)[:, None]
        k, v = (cache[pages].flatten(0, 1)[: len(keys)] for cache in (k_cache, v_cache))
        logits = scale * torch.einsum("qhd,khd->hqk", q[a:b].float(), k)
        logits = logits.masked_fill(keys > queries, -torch.inf)
        out[a:b] = torch.einsum("hqk,khd->qhd", logits.softmax(-1), v)
        lse[a:b] = logits.logsumexp(-1).T
    return out, lse
"""
SCALED = ADAPTER.format(
    arguments="k_scale_cache, v_scale_cache",
    before="""cp_size, cp_rank = 1, 0
    if k_scale_cache is not None:
        k_cache = k_cache * k_scale_cache[..., None]
        v_cache = v_cache * v_scale_cache[..., None]""",
)
RANKS = ADAPTER.format(arguments="cp_size, cp_rank", before="")
BACKEND = "--backend=kernel.py:attention"
INT8 = "q_heads = 4\nhead_dim = 64\npage_size = 16\nkv_lens = [30, 50]\n"
TWO_RANKS = INT8 + "decode_context_parallel_size = 2\n"
INT8 += 'cache_dtype = "int8_per_token_head"\n'


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("size", "storage"), [(2**-14, "separate"), (1, "padded"), (2**13, "fused")]
)
def test_a_scaled_cache_holds_its_tokens_exactly(dtype, kind, size, storage):
    drawn = torch.randn(32, 2, 24, generator=torch.Generator().manual_seed(0)) * size
    tokens = with_token_scales(drawn.to(dtype), kind, spread=True)
    tokens[5] = torch.nan
    layer = Layer(id=0, q_heads=2, kv_heads=2, head_dim=24, scale=1, token_scales=kind)
    pool = Pool(page_size=8, pages=4, storage=storage, layout="HND")
    cache, slots = ScaledKVCache(layer, pool, dtype, tokens.device), torch.arange(32)
    cache.load(slots // 8, slots % 8, tokens, tokens)
    for half in cache.read():
        assert torch.equal(
            half.flatten(0, 1).contiguous().view(torch.uint8), tokens.view(torch.uint8)
        )
    assert size != 1 or len(cache.k_scale_cache.nan_to_num().unique()) > 3
    fractions = cache.k_scale_cache[1:].frexp().mantissa.unique().tolist()
    is_full = (kind, dtype) == ("int8", torch.bfloat16)
    assert fractions == ([0.5] if is_full else [0.5, 0.625, 0.75, 0.875])


@pytest.mark.parametrize(
    ("adapter", "incident", "plural"),
    [(SCALED, INT8, "caches with token scales: "), (RANKS, TWO_RANKS, "context parallelism: ")],
    ids=["scales", "ranks"],
)
def test_a_right_adapter_is_clean(pagefuzz, tmp_path, adapter, incident, plural):  # noqa: F811
    write(tmp_path, {"kernel.py": adapter, "outage.toml": incident})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40")
    assert status == 0, output
    assert plural in output
    for backend in (BACKEND, "--backend=tiled"):
        status, output = pagefuzz("replay", "outage.toml", backend, "--device=cpu")
        assert (status, "1 passed" in output) == (0, True), output


@pytest.mark.parametrize(
    ("adapter", "right", "wrong", "need", "diagnosis"),
    [
        (
            *(SCALED, "* v_scale_cache[..., None]", "* v_scale_cache[..., :1, None]"),
            *("a cache with token scales", "used the scales of KV head 0 for V"),
        ),
        (
            *(RANKS, "return out, lse", "return out, lse - 1e4 * cp_rank"),
            *("context parallelism", "did not see position 1"),
        ),
    ],
    ids=["scales", "ranks"],
)
def test_a_fault_is_found_and_scripted(pagefuzz, tmp_path, adapter, right, wrong, need, diagnosis):  # noqa: F811
    write(tmp_path, {"kernel.py": adapter.replace(right, wrong)})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    assert need in load_fixture(path).needs
    assert diagnosis in output
    status, output = pagefuzz("repro", str(path), BACKEND, "--output=script.py")
    assert status == 0, output
    script = (tmp_path / "script.py").read_text()
    write(tmp_path, {"script.py": script.replace(wrong, right)})
    assert run([sys.executable, "script.py"], tmp_path) == (0, "passed\n")


@pytest.mark.parametrize(
    ("lse", "diagnosis"),
    [
        ("lse - 1e4 * cp_rank", "the answer for the keys of rank 0 alone"),
        ("lse + cp_rank", "merged its 2 ranks with the wrong weights"),
    ],
)
def test_a_wrong_merge_of_ranks_is_diagnosed(pagefuzz, tmp_path, lse, diagnosis):  # noqa: F811
    adapter = RANKS.replace("return out, lse", f"return out, {lse}")
    write(tmp_path, {"kernel.py": adapter, "outage.toml": TWO_RANKS + 'data.queries = "plain"'})
    status, output = pagefuzz("replay", "outage.toml", BACKEND)
    assert status == 1
    assert diagnosis in output


def test_ranks_need_an_lse(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": RANKS.replace("return out, lse", "return out")})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=5")
    assert status == 2
    assert "so that the ranks can be merged" in output


def test_an_incident_gives_each_ranks_page_size(tmp_path):
    write(tmp_path, {"outage.toml": TWO_RANKS})
    scenario = load_fixture(tmp_path / "outage.toml").scenario
    assert (scenario.pools[0].page_size, scenario.layers[0].cp_size) == (32, 2)
