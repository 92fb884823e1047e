"""The formats of a cache that keeps scales beside each token, by `Layer.token_scales`."""

from typing import Any, NamedTuple

LARGEST = {"int8": 127, "float8_e4m3fn": 448, "uint8": 15}


class Format(NamedTuple):
    # The stored numbers' dtype. In uint8, a byte has two of 4 bits, and a scale has a zero point.
    numbers: str
    # The channels that share a scale. None is a whole head.
    block: int | None = None
    # Of a latent cache: the channels that are quantized. The rest keep the model's dtype.
    latent: int | None = None
    # Significant bits of a drawn scale, if the model's dtype has room for them.
    scale_bits: int = 10
    # Writes put a floor under a scale, so none that is drawn is below two to this power.
    least_exponent: int = -19

    @property
    def largest(self) -> int:
        """A write's scale is the largest magnitude over this, or with a zero point the range."""
        return LARGEST[self.numbers]


FORMATS = {
    "int8": Format("int8", scale_bits=3),
    "float8_e4m3fn": Format("float8_e4m3fn", scale_bits=3),
    "int4": Format("uint8"),
    **{f"int8_block{block}": Format("int8", block) for block in (32, 64, 128)},
    **{f"fp8_block{block}": Format("float8_e4m3fn", block) for block in (32, 64, 128)},
    # Some writes round its scales up to powers of two, and others do not.
    "fp8_ds_mla": Format("float8_e4m3fn", 128, latent=512, scale_bits=1, least_exponent=-13),
}
_ROPE_CHANNELS = 64


def misfit(kind: str, layer: Any) -> str | None:
    """Why a cache of this format cannot hold the layer's heads."""
    form, dims = FORMATS[kind], (layer.head_dim, layer.value_dim)
    if form.latent:
        due = (form.latent + _ROPE_CHANNELS, form.latent)
        is_held = layer.latent and dims == due
        return None if is_held else f"{kind} is for a latent cache of {due[0]}/{due[1]}"
    if layer.latent:
        return f"a latent cache with token scales is fp8_ds_mla, not {kind}"
    unit = form.block or 1 + (form.numbers == "uint8")
    is_whole = not any(dim % unit for dim in dims)
    return None if is_whole else f"{kind} needs head sizes that are multiples of {unit}"
