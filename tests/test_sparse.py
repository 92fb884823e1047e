"""Sparse attention and right edges, from the strategy to the repro script."""

import sys

import numpy as np
import pytest
import torch
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write
from sampling import is_small, sample

from pagefuzz import Supports
from pagefuzz._store.fixture import load_fixture
from pagefuzz.oracle import paged_attention, reference
from pagefuzz.testing import step_tensors

ADAPTER = """
import torch
import pagefuzz


@pagefuzz.supports(head_dims=[64], groups=[1], max_kv_len=200, max_rows=4, padding=[])
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, selected):
    out = torch.zeros_like(q)
    for pages, n, a, b in zip(page_table, kv_lens, q_indptr, q_indptr[1:]):
        k, v = (cache[pages].flatten(0, 1)[:n].float() for cache in (k_cache, v_cache))
        seen = torch.arange(n) <= torch.arange(n - (b - a), n)[:, None]
        if selected is not None:
            lists = selected[a:b]
            {defect}
            seen = (lists[..., None] == torch.arange(n)).any(1)
        logits = scale * torch.einsum("qhd,khd->hqk", q[a:b].float(), k)
        weights = logits.masked_fill(~seen, -torch.inf).softmax(-1)
        out[a:b] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
"""
BACKEND = "--backend=kernel.py:attention"
each_oracle = pytest.mark.parametrize("oracle", [paged_attention, reference])


def keys_seen(oracle, **options):
    """Equal weights on one-hot values show them, for the queries at 4, 5 and 6."""
    q, v_cache = torch.zeros(3, 1, 8).half(), torch.eye(8).half().view(1, 8, 1, 8)
    metadata = torch.tensor([[0]]), torch.tensor([7]), torch.tensor([0, 3])
    out = oracle(q, v_cache, v_cache, *metadata, 1.0, **options)[0]
    return [each.nonzero().flatten().tolist() for each in out[:, 0]]


@each_oracle
def test_a_selection_is_the_whole_rule(oracle):
    selected = torch.tensor([[-1, 6, 0], [2, -1, -1], [3, 1, 6]], dtype=torch.int32)
    assert keys_seen(oracle, selected=selected) == [[0, 6], [2], [1, 3, 6]]


@each_oracle
@pytest.mark.parametrize(
    ("edge", "seen"), [(0, [[3, 4], [4, 5], [5, 6]]), (1, [[3, 4, 5], [4, 5, 6], [5, 6]])]
)
def test_a_right_edge_counts_later_keys(oracle, edge, seen):
    assert keys_seen(oracle, causal=False, window=2, window_right=edge) == seen


@each_oracle
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_right": 1}, "needs causal=False"),
        ({"window_right": -1, "causal": False}, "the least is 0"),
        ({"selected": torch.tensor([[0, 1], [2, 2], [0, 1]])}, r"selected\[1\] must list distinct"),
        ({"selected": torch.tensor([[0], [7], [0]])}, r"selected\[1\] must list"),
        ({"selected": torch.tensor([[0], [1], [0]]), "window": 2}, "the whole rule"),
    ],
)
def test_what_has_no_one_meaning_is_refused(oracle, options, message):
    with pytest.raises(ValueError, match=message):
        keys_seen(oracle, **options)


def test_drawn_selections_keep_to_the_contract_and_take_its_liberties():
    def is_sparse(case):
        return is_small(case) and case.layers[0].topk and case.layers[0].kv_heads

    met = set()
    for case in sample(Supports(sparse=True, non_causal=True, graphs=True), 40, keep=is_sparse):
        given, rows = step_tensors(case), case.steps[-1].rows
        lists = given["selected"]
        assert (lists.dtype, lists.shape) == (torch.int32, (len(given["q"]), case.layers[0].topk))
        queries = [(row, row.kv_len - row.q_len + i) for row in rows for i in range(row.q_len)]
        assert (lists[len(queries) :] == -1).all()
        for (row, position), own in zip(queries, lists.numpy(), strict=False):
            keys = own[own != -1]
            assert bool(len(keys)) != row.is_padding
            end = position + 1 if case.layers[0].causal else row.kv_len
            assert len({*keys} & {*range(end)}) == len(keys)
            facts = {
                "a hole before a key": (np.diff((own >= 0).astype(int)) > 0).any(),
                "out of order": (np.diff(keys) < 0).any(),
                "a later key": (keys > position).any(),
                "not its own key": len(keys) and position not in keys,
                "a full list": len(keys) == len(own) < end,
                "fewer than it could": 0 < len(keys) < min(len(own), end),
            }
            met |= {name for name, holds in facts.items() if holds}
    assert met == facts.keys()


def test_a_right_adapter_is_clean(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": ADAPTER.format(defect="")})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40")
    assert status == 0, output
    assert "sparse layers: " in output


def test_a_hole_that_is_read_is_found_and_scripted(pagefuzz, tmp_path):  # noqa: F811
    defect = "lists = lists.clamp(min=0)"
    write(tmp_path, {"kernel.py": ADAPTER.format(defect=defect)})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    assert "a selection" in load_fixture(path).needs
    assert "saw position 0, which its selection hides" in output
    fixture = load_fixture(path)
    failure, (step,) = fixture.failure, fixture.scenario.steps
    row = step.rows[failure.row]
    token = sum(each.q_len for each in step.rows[: failure.row + 1]) + failure.position - row.kv_len
    assert list(failure.selected) == step_tensors(fixture.scenario)["selected"][token].tolist()
    assert f"selection of row {failure.row}, position {failure.position}: " in output
    assert pagefuzz("repro", str(path), BACKEND, "--output=script.py")[0] == 0
    assert run([sys.executable, "script.py"], tmp_path)[0] != 0
    script = (tmp_path / "script.py").read_text()
    write(tmp_path, {"script.py": script.replace(defect, "pass")})
    assert run([sys.executable, "script.py"], tmp_path) == (0, "passed\n")


def test_an_incident_shows_that_the_selection_is_ignored(pagefuzz, tmp_path):  # noqa: F811
    incident = "q_heads = 4\nhead_dim = 64\npage_size = 16\nkv_lens = [150]\ntopk = 64\n"
    dense = "lists = torch.arange(n)[None]"
    write(tmp_path, {"kernel.py": ADAPTER.format(defect=dense), "outage.toml": incident})
    status, output = pagefuzz("replay", "outage.toml", BACKEND)
    assert status == 1
    assert "in place of its selection" in output


def test_a_right_edge_without_the_causal_flag_is_an_error(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": "def attention(q, window_right): ..."})
    status, output = pagefuzz("fuzz", BACKEND)
    assert status == 2
    assert "window_right=True needs non_causal=True" in output
