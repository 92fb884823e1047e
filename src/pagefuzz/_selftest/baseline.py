"""Runs the fixed grid as a library's tests would: normal data, the output alone, one tolerance.

It shares nothing with the harness but the oracle and masks. It runs in a child, which has torch.
"""

from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Limits, Model
from pagefuzz._data.masks import step_mask
from pagefuzz._selftest.grid import grid
from pagefuzz.backends._loading import Loaded, load
from pagefuzz.oracle import paged_attention
from pagefuzz.oracle._quantization import quantized
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._supports import refusal

TOLERANCE = 0.01
_NOISE_ELEMENTS = 2**23


def run_grid(parent: Connection, name: str, device: str, answers: Path) -> None:
    """Sends True as a case starts, then what is wrong with it or None; after the last, False.

    The oracle's answers are kept in the folder `answers`, for the next backend.
    """
    torch.set_num_threads(1)
    backend, oracle = load(name), load("the oracle", paged_attention)
    for number, scenario in enumerate(grid()):
        if refusal(backend.supports, scenario):
            continue
        path = answers / f"{number}.pt"
        if not path.exists():
            torch.save(_Case(scenario, number, torch.device("cpu")).run(oracle), path)
        case = _Case(scenario, number, torch.device(device))
        parent.send(True)
        try:
            out = case.run(backend)
        except Exception as error:
            parent.send(f"{type(error).__name__}: {error}")
        else:
            close = torch.allclose(out, torch.load(path), rtol=TOLERANCE, atol=TOLERANCE)
            parent.send(None if close else "wrong output")
    parent.send(False)


@cache
def _noise(dtype: torch.dtype) -> Tensor:
    return torch.randn(_NOISE_ELEMENTS, generator=torch.Generator().manual_seed(0)).to(dtype)


class _Case:
    def __init__(self, scenario: Scenario, number: int, device: torch.device) -> None:
        (self.layer,), (self.pool,), rows = scenario.layers, scenario.pools, scenario.steps[0].rows
        self.dtype, self.device = getattr(torch, scenario.dtype), device
        self._offsets = torch.Generator().manual_seed(number)
        q_len, kv_len, size = rows[0].q_len, rows[0].kv_len, self.pool.page_size

        table = torch.tensor([row.pages[0] for row in rows], dtype=torch.int32, device=device)
        new = torch.arange(kv_len - q_len, kv_len, device=device)
        self.pages, self.slots = table[:, new // size].flatten(), (new % size).repeat(len(rows))
        masks = {}
        if rows[0].mask:
            mask = step_mask(scenario.steps[0], self.layer, kv_len)
            masks[self.layer.id] = torch.from_numpy(mask).to(device)
        self.batch = Batch(
            rows=rows,
            bucket=None,
            max_q_len=q_len,
            max_kv_len=kv_len,
            q_indptr=torch.arange(len(rows) + 1, dtype=torch.int32, device=device) * q_len,
            kv_lens=table.new_full((len(rows),), kv_len),
            page_tables=(table,),
            block_tables=(table,),
            slots=((self.pages * size + self.slots).int(),),
            masks=masks,
        )
        layer, dims = self.layer, (self.layer.head_dim, self.layer.value_dim)
        self.q = self._normal(len(self.pages), layer.q_heads, layer.head_dim)
        self.new = [self._normal(len(self.pages), layer.kv_heads, dim) for dim in dims]
        stored_as = getattr(torch, layer.cache_dtype or scenario.dtype)
        self.cache = KVCache(*(self._pages(dim).to(stored_as) for dim in dims))
        if layer.latent:
            self.new[1] = self.new[0][..., : layer.value_dim]
            self.cache = KVCache(self.cache.k, self.cache.k[..., : layer.value_dim])

    def _normal(self, *shape: int) -> Tensor:
        """A slice of one long sample, since drawing would take longer than the backend does."""
        count = torch.Size(shape).numel()
        start = int(torch.randint(_NOISE_ELEMENTS - count, (), generator=self._offsets))
        return _noise(self.dtype)[start : start + count].view(shape).to(self.device, copy=True)

    def _pages(self, dim: int) -> Tensor:
        pool, heads = self.pool, self.layer.kv_heads
        if pool.layout == "HND":
            return self._normal(pool.pages, heads, pool.page_size, dim).transpose(1, 2)
        return self._normal(pool.pages, pool.page_size, heads, dim)

    def run(self, backend: Loaded) -> Tensor:
        batch, layer, tokens = self.batch, self.layer, len(self.q)
        knobs = {knob: values[0] for knob, values in backend.supports.knobs.items()}
        model = Model(
            dtype=self.dtype, device=self.device, layers=(layer,), pools=(self.pool,), knobs=knobs
        )
        limits = Limits(
            max_rows=len(batch.rows), max_tokens=tokens, max_kv_len=batch.max_kv_len, buckets=()
        )
        adapter = backend.factory(model, {layer.id: self.cache}, limits)
        adapter.plan(batch)
        if hasattr(adapter, "write"):
            adapter.write(layer, *self.new)
        else:
            for k_or_v, new, scale in zip(self.cache, self.new, cache_scales(layer), strict=True):
                k_or_v[self.pages, self.slots] = quantized(new, k_or_v.dtype, scale)
        out = self.q.new_zeros((tokens, layer.q_heads, layer.value_dim))
        result = adapter.attend(layer, self.q, out)
        answer = result[0] if isinstance(result, tuple) else result
        return (out if answer is None else answer).cpu().float()
