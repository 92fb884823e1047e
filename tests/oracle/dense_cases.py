"""Dense sequences, their attention, and the same sequences scattered over a pool of NaN."""

import math
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from unittest.mock import patch

import torch
from hypothesis import strategies as st

from pagefuzz.oracle import _batched


@dataclass
class Case:
    sequences: list  # (q, k, v) of each row, as [tokens, heads, dim]
    page_size: int
    scale: float
    options: dict
    seed: int = 0

    def dense(self):
        answers = [dense_attention(*each, self.scale, **self.options) for each in self.sequences]
        return tuple(torch.cat(parts) for parts in zip(*answers, strict=True))

    def paged(self):
        """The oracle's arguments. Every slot that no query may see holds NaN."""
        size, window = self.page_size, self.options.get("window")
        counts = [math.ceil(len(k) / size) for _, k, _ in self.sequences]
        free = Random(self.seed).sample(range(sum(counts) + 1), sum(counts))
        k_cache, v_cache = (
            half.new_full((sum(counts) + 2, size, *half.shape[1:]), torch.nan)
            for half in self.sequences[0][1:]
        )
        table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32)
        for row, (q, k, v) in enumerate(self.sequences):
            first_seen = max(0, len(k) - len(q) + 1 - window) if window else 0
            for place in range(first_seen // size, counts[row]):
                table[row, place] = page = free.pop()
                start, end = max(place * size, first_seen), min(len(k), (place + 1) * size)
                slots = slice(start - place * size, end - place * size)
                k_cache[page, slots], v_cache[page, slots] = k[start:end], v[start:end]
        queries = [q for q, _, _ in self.sequences]
        kv_lens = torch.tensor([len(k) for _, k, _ in self.sequences], dtype=torch.int32)
        q_indptr = torch.tensor([0, *accumulate(map(len, queries))], dtype=torch.int32)
        return torch.cat(queries), k_cache, v_cache, table, kv_lens, q_indptr, self.scale


def dense_attention(q, k, v, scale, window=None, causal=True, softcap=None, sinks=None, alibi=None):
    """One query at a time, on the slice of keys that it sees: no masks and no pages."""
    out = torch.full((*q.shape[:2], v.shape[-1]), torch.nan, dtype=torch.float64)
    lse = out[..., 0].clone()
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    for token in range(len(q) if len(k) else 0):
        position = len(k) - len(q) + token
        seen = slice(
            max(0, position - window + 1) if window else 0, position + 1 if causal else None
        )
        logits = scale * (k[seen] * q[token].double()).sum(-1)
        if softcap:
            logits = softcap * (logits / softcap).tanh()
        if alibi:
            distances = (torch.arange(len(k))[seen] - position).abs()
            logits = logits - distances[:, None] * torch.tensor(alibi, dtype=torch.float64)
        total = logits.exp().sum(0)
        if sinks:
            total += torch.tensor(sinks, dtype=torch.float64).exp()
        out[token] = (logits.exp()[..., None] * v[seen]).sum(0) / total[:, None]
        lse[token] = total.log()
    return out, lse


def random_sequences(lengths, q_heads, kv_heads, head_dim, value_dim, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        tuple(
            torch.randn(shape, generator=generator).to(dtype)
            for shape in (
                (q_len, q_heads, head_dim),
                (kv_len, kv_heads, head_dim),
                (kv_len, kv_heads, value_dim),
            )
        )
        for q_len, kv_len in lengths
    ]


@st.composite
def cases(draw):
    live = st.builds(lambda q, context: (q, q + context), st.integers(1, 7), st.integers(0, 30))
    padding = st.sampled_from([(0, 0), (2, 0), (0, 3)])
    lengths = draw(st.lists(live, min_size=1, max_size=4)) + draw(st.lists(padding, max_size=2))
    kv_heads, group, seed = draw(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
    )
    q_heads = kv_heads * group
    dims = draw(st.sampled_from([(8, 8), (12, 5), (1, 3)]))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16]))
    options = {
        "window": draw(st.none() | st.integers(1, 20)),
        "causal": draw(st.booleans()),
        "softcap": draw(st.sampled_from([None, 0.5, 30.0])),
        "sinks": draw(st.sampled_from([None, [head - 2.0 for head in range(q_heads)]])),
    }
    lengths = draw(st.permutations(lengths))
    sequences = random_sequences(lengths, q_heads, kv_heads, *dims, dtype, seed)
    return Case(sequences, draw(st.integers(1, 9)), draw(st.floats(0.05, 2)), options, seed)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11, equal_nan=True)


def cut_at(elements):
    return patch.dict(_batched._GROUP_ELEMENTS, cpu=elements)
