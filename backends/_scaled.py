"""The cache of a layer with token scales: small numbers, and float32 scales beside each token."""

import torch
from torch import Tensor

from pagefuzz.scenario import Layer, Pool
from pagefuzz.scenario._formats import FORMATS

_SCALE_BYTES = 4
_CANARY = 0x55
_ELEMENTS_AT_ONCE = 2**26
# A scale of 4-bit numbers has their zero point in these bits.
_ZERO_POINT = 0xF


class ScaledKVCache:
    """A `CacheStorage`, whose `load` and `read` have keys and values in the model's dtype."""

    def __init__(self, layer: Layer, pool: Pool, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.format = dtype, FORMATS[layer.token_scales or ""]
        form, inner = self.format, [pool.page_size, layer.kv_heads]
        self._guards, self._halves = list[Tensor](), list[tuple[Tensor, Tensor]]()
        self._shapes = [(pool.pages, *inner, dim) for dim in (layer.head_dim, layer.value_dim)]

        def guarded(size: int) -> Tensor:
            """So many bytes for each token and head, with a page of canaries at each end."""
            shape = (pool.pages + 2, *inner[:: 1 if pool.layout == "NHD" else -1], size)
            memory = torch.zeros(shape, dtype=torch.uint8, device=device)
            self._guards.append(memory[:: pool.pages + 1].fill_(_CANARY))
            return memory[1:-1] if pool.layout == "NHD" else memory[1:-1].transpose(1, 2)

        rope = (layer.head_dim - layer.value_dim) * dtype.itemsize if form.latent else 0
        for dim in [form.latent] if form.latent else [layer.head_dim, layer.value_dim]:
            size = dim // 2 if form.numbers == "uint8" else dim
            of_scales = dim // (form.block or dim) * _SCALE_BYTES
            if not form.latent and (pool.storage == "separate" or size % _SCALE_BYTES):
                numbers, scales = guarded(size), guarded(of_scales)
            else:
                # As vLLM has it: each head's scales follow its channels.
                packed = guarded(size + of_scales + rope)
                numbers, scales, tail = packed.split([size, of_scales, rope], -1)
            numbers = numbers.view(getattr(torch, form.numbers))
            self._halves.append((numbers, scales.view(torch.float32)))
        (self.k, k_scales), (self.v, v_scales) = self._halves[0], self._halves[-1]
        self.k_scale_cache, self.v_scale_cache = (
            each if form.block else each[..., 0] for each in (k_scales, v_scales)
        )
        if form.latent:
            self.k, self.rope = packed, tail.view(dtype)

    def __getitem__(self, half: int) -> Tensor:
        """It unpacks as a `KVCache` does."""
        return (self.k, self.v)[half]

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if self.format.latent:
            k, self.rope[pages, slots] = k.tensor_split([self.format.latent], -1)
        for tokens, (numbers, scales) in zip((k, v), self._halves, strict=False):
            blocks = tokens.float().unflatten(-1, (scales.shape[-1], -1))
            numbers[pages, slots], scales[pages, slots] = self._quantized(blocks)

    def _quantized(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        dtype, largest = self.v.dtype, self.format.largest
        divisor = blocks.new_full((), largest)  # On a GPU, dividing by a number is not exact.
        if dtype != torch.uint8:
            scale = blocks.abs().amax(-1) / divisor
            numbers = (blocks / scale[..., None]).nan_to_num().clamp(-largest, largest).flatten(-2)
            return (numbers if dtype.is_floating_point else numbers.round()).to(dtype), scale
        low = blocks.amin(-1).clamp(max=0)
        scale = (blocks.amax(-1).clamp(min=0) - low) / divisor
        zero = (-low / scale).nan_to_num().round()
        numbers = (blocks[..., 0, :] / scale).nan_to_num().round() + zero
        numbers = numbers.clamp(0, largest).to(dtype)
        scale = (scale.view(torch.int32) & ~_ZERO_POINT | zero.int()).view(torch.float32)
        return numbers[..., ::2] | numbers[..., 1::2] << 4, scale

    def gather(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """K and V of these slots, in float32."""
        halves = [self.dequantized(x[pages, slots], s[pages, slots]) for x, s in self._halves]
        if self.format.latent:
            return torch.cat([halves[0], self.rope[pages, slots]], -1), halves[0]
        return halves[0], halves[1]

    def read(self) -> tuple[Tensor, Tensor]:
        k, v = (self.v.new_empty(shape, dtype=self.dtype) for shape in self._shapes)
        # In float32, all of a huge pool would take most of a GPU that other searches share.
        stride = max(1, _ELEMENTS_AT_ONCE // k[0].numel())
        for start in range(0, len(k), stride):
            pages = slice(start, start + stride)
            halves = [self.dequantized(x[pages], s[pages], forgiving=True) for x, s in self._halves]
            if self.format.latent:
                halves.insert(0, torch.cat([halves[0], self.rope[pages]], -1))
            for whole, part in zip((k, v), halves, strict=True):
                whole[pages].copy_(part).masked_fill_(part.isnan(), torch.nan)
        return k, v

    def dequantized(self, numbers: Tensor, scales: Tensor, forgiving: bool = False) -> Tensor:
        """`scales` is `[..., blocks]`. Right ones have few bits, so a write's last are forgiven."""
        if numbers.dtype == torch.uint8:
            zero = scales.view(torch.int32) & _ZERO_POINT
            numbers = torch.stack([numbers & 15, numbers >> 4], -1).flatten(-2) - zero
            scales = (scales.view(torch.int32) - zero).view(torch.float32)
        if forgiving and self.dtype == torch.float32 and self.format.scale_bits > 8:
            large = scales * (2**12 + 1)
            scales = large - (large - scales)  # rounded to 12 bits
        elif forgiving:
            scales = scales.bfloat16()
        blocks = torch.unflatten(numbers.float(), -1, (scales.shape[-1], -1))
        return (blocks * scales[..., None]).flatten(-2)

    def was_overrun(self) -> Tensor:
        return torch.stack([(each != _CANARY).any() for each in self._guards]).any()
