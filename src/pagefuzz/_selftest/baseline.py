"""Runs the fixed grid as a library's tests would: normal data, the output alone, one tolerance.

It shares nothing with the harness but the oracle and masks. It runs in a child, which has torch.
"""

import signal
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Limits, Model
from pagefuzz._data.masks import step_mask
from pagefuzz._selftest.grid import grid
from pagefuzz.backends._protocol import AdapterFactory
from pagefuzz.backends._registry import load
from pagefuzz.oracle import paged_attention
from pagefuzz.oracle._quantization import quantized
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._features import options_of
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._supports import refusal

TOLERANCE = 0.01
_NOISE_ELEMENTS = 2**23


def run_grid(name: str, device: str, answers: Path, timeout: float) -> Iterator[str | None]:
    """Yields what is wrong with each case, or None. A hang ends the process with SIGALRM.

    The oracle's answers are kept in the folder `answers`, for the next backend.
    """
    torch.set_num_threads(1)
    backend = load(name)
    for number, scenario in enumerate(grid()):
        if refusal(backend.supports, scenario):
            continue
        case, path = _Case(scenario, number, torch.device(device)), answers / f"{number}.pt"
        if not path.exists():
            torch.save(case.exact(), path)
        knobs = {knob: values[0] for knob, values in backend.supports.knobs.items()}
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            out = case.run(backend.factory, knobs)
        except Exception as error:
            yield f"{type(error).__name__}: {error}"
        else:
            close = torch.allclose(out.float(), torch.load(path), rtol=TOLERANCE, atol=TOLERANCE)
            yield None if close else "wrong output"
        signal.setitimer(signal.ITIMER_REAL, 0)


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
        self.cache = KVCache(*(self._half(dim).to(stored_as) for dim in dims))
        if layer.latent:
            self.new[1] = self.new[0][..., : layer.value_dim]
            self.cache = KVCache(self.cache.k, self.cache.k[..., : layer.value_dim])

    def _normal(self, *shape: int) -> Tensor:
        """A stretch of one long sample, since drawing would take longer than the backend does."""
        count = torch.Size(shape).numel()
        start = int(torch.randint(_NOISE_ELEMENTS - count, (), generator=self._offsets))
        return _noise(self.dtype)[start : start + count].view(shape).to(self.device, copy=True)

    def _half(self, dim: int) -> Tensor:
        pool, heads = self.pool, self.layer.kv_heads
        if pool.layout == "HND":
            return self._normal(pool.pages, heads, pool.page_size, dim).transpose(1, 2)
        return self._normal(pool.pages, pool.page_size, heads, dim)

    def _append(self, cache: KVCache) -> KVCache:
        for half, new, scale in zip(cache, self.new, cache_scales(self.layer), strict=True):
            half[self.pages, self.slots] = quantized(new, half.dtype, scale)
        return cache

    def exact(self) -> Tensor:
        batch, layer = self.batch, self.layer
        k, v = self._append(KVCache(*map(torch.clone, self.cache)))
        tensors = (self.q, k, v, batch.page_tables[0], batch.kv_lens, batch.q_indptr)
        q, k, v, table, kv_lens, q_indptr = (tensor.cpu() for tensor in tensors)
        mask, (k_scale, v_scale) = batch.masks.get(layer.id), cache_scales(layer)
        out, _ = paged_attention(
            q,
            k,
            v,
            table,
            kv_lens,
            q_indptr,
            layer.scale,
            **options_of(layer),
            mask=None if mask is None else mask.cpu(),
            k_scale=k_scale,
            v_scale=v_scale,
        )
        return out.float()

    def run(self, factory: AdapterFactory, knobs: dict[str, int]) -> Tensor:
        batch, layer, tokens = self.batch, self.layer, len(self.q)
        model = Model(
            dtype=self.dtype, device=self.device, layers=(layer,), pools=(self.pool,), knobs=knobs
        )
        limits = Limits(
            max_rows=len(batch.rows), max_tokens=tokens, max_kv_len=batch.max_kv_len, buckets=()
        )
        adapter = factory(model, {layer.id: self.cache}, limits)
        adapter.plan(batch)
        if hasattr(adapter, "write"):
            adapter.write(layer, *self.new)
        else:
            self._append(self.cache)
        out = self.q.new_zeros((tokens, layer.q_heads, layer.value_dim))
        result = adapter.attend(layer, self.q, out)
        answer = result[0] if isinstance(result, tuple) else result
        return (out if answer is None else answer).cpu()
