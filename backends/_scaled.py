"""The cache of a layer with token scales: 8-bit numbers, and a scale for each token and head."""

import torch
from torch import Tensor

from pagefuzz.scenario import Layer, Pool

_SCALE_BYTES = 4


class ScaledKVCache:
    """A `CacheStorage`, whose `load` and `read` have keys and values in the model's dtype."""

    def __init__(self, layer: Layer, pool: Pool, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, stored = dtype, getattr(torch, layer.token_scales or "")
        self.largest = 127 if stored == torch.int8 else 448
        inner = [pool.page_size, layer.kv_heads][:: 1 if pool.layout == "NHD" else -1]
        views = []
        for dim in (layer.head_dim, layer.value_dim):
            if pool.storage == "separate" or dim % _SCALE_BYTES:
                numbers = torch.zeros(pool.pages, *inner, dim, dtype=torch.uint8, device=device)
                scales = torch.zeros(pool.pages, *inner, device=device)
            else:
                # As vLLM has it: each head's scale follows its channels.
                shape = (pool.pages, *inner, dim + _SCALE_BYTES)
                both = torch.zeros(shape, dtype=torch.uint8, device=device)
                numbers, scales = both[..., :dim], both.view(torch.float32)[..., -1]
            views += [numbers.view(stored), scales]
        if pool.layout == "HND":
            views = [each.transpose(1, 2) for each in views]
        self.k, self.k_scale_cache, self.v, self.v_scale_cache = views

    def __getitem__(self, half: int) -> Tensor:
        """It unpacks as a `KVCache` does."""
        return (self.k, self.v)[half]

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        for tokens, (numbers, scales) in zip((k, v), self._halves(), strict=True):
            scale = tokens.float().abs().amax(-1) / self.largest
            scaled = (tokens / scale[..., None]).nan_to_num().clamp(-self.largest, self.largest)
            scaled = scaled if numbers.is_floating_point() else scaled.round()
            numbers[pages, slots], scales[pages, slots] = scaled.to(numbers.dtype), scale

    def read(self) -> tuple[Tensor, Tensor]:
        # Right tokens are exact in bfloat16, so this forgives a scale its last bits.
        k, v = ((x.float() * scales[..., None]).bfloat16() for x, scales in self._halves())
        k, v = (x.to(self.dtype).masked_fill_(x.isnan(), torch.nan) for x in (k, v))
        return k, v

    def _halves(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.k, self.k_scale_cache), (self.v, self.v_scale_cache)]
