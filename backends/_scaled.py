"""The cache of a layer with token scales: 8-bit numbers, and a scale for each token and head."""

import torch
from torch import Tensor

from pagefuzz.scenario import Layer, Pool

_SCALE_BYTES = 4
_CANARY = 0x55


class ScaledKVCache:
    """A `CacheStorage`, whose `load` and `read` have keys and values in the model's dtype."""

    def __init__(self, layer: Layer, pool: Pool, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, stored = dtype, getattr(torch, layer.token_scales or "")
        self.largest = 127 if stored == torch.int8 else 448
        inner = [pool.page_size, layer.kv_heads][:: 1 if pool.layout == "NHD" else -1]
        self._guards, views = list[Tensor](), []

        def guarded(size: int) -> Tensor:
            """So many bytes for each token and head, with a page of canaries at each end."""
            shape = (pool.pages + 2, *inner, size)
            memory = torch.zeros(shape, dtype=torch.uint8, device=device)
            self._guards.append(memory[:: pool.pages + 1].fill_(_CANARY))
            return memory[1:-1]

        for dim in (layer.head_dim, layer.value_dim):
            if pool.storage == "separate" or dim % _SCALE_BYTES:
                numbers, scales = guarded(dim), guarded(_SCALE_BYTES)
            else:
                # As vLLM has it: each head's scale follows its channels.
                scales = guarded(dim + _SCALE_BYTES)
                numbers = scales[..., :dim]
            views += [numbers.view(stored), scales.view(torch.float32)[..., -1]]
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
        # Right scales are exact in bfloat16, so this forgives a division its last bits.
        k, v = (x.float() * scales[..., None].bfloat16() for x, scales in self._halves())
        k, v = (x.to(self.dtype).masked_fill_(x.isnan(), torch.nan) for x in (k, v))
        return k, v

    def was_overrun(self) -> Tensor:
        return torch.stack([(each != _CANARY).any() for each in self._guards]).any()

    def _halves(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.k, self.k_scale_cache), (self.v, self.v_scale_cache)]
