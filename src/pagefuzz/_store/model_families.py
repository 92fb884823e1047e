"""What a run of transformers' model does not show: its weights, and attention written inline."""

from typing import Any

import msgspec
from msgspec.structs import replace

from pagefuzz._errors import in_range, require
from pagefuzz._store.decoding import convert
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._validate import MAX_HEADS

INLINE_FAMILIES = ("bloom", "codegen", "falcon", "gpt_neox_japanese", "gptj", "mpt", "xglm")

# Keys that turn a field of `Layer` on, and that transformers ignores in a family without it.
FEATURE_KEYS = {
    "alibi": "alibi",
    "attn_logit_softcapping": "softcap",
    "num_kv_shared_layers": "shares_cache",
}


class _MptAttention(msgspec.Struct):
    """MPT's own code and the engines honour these. transformers' port ignores or rejects most."""

    attn_type: str = "multihead_attention"
    kv_n_heads: int | None = None
    softmax_scale: float | None = None
    attn_logit_softcapping: float | None = None
    alibi: bool = True
    alibi_bias_max: float = 8
    prefix_lm: bool = False
    sliding_window_size: int = -1


class _Mpt(msgspec.Struct):
    attn_config: _MptAttention


def usual_values(field: str, q_heads: int, layer_id: int = 0) -> tuple[float, ...]:
    """For a feature that has a number for each head."""
    if field == "sinks":
        # From -2 to 9, so that some outweigh their heads' keys and no neighbours are alike.
        return tuple((7 * head + 3 * layer_id) % 23 / 2 - 2 for head in range(q_heads))
    return alibi_slopes(q_heads) if field == "alibi" else tuple(BY_FIELD[field].example(q_heads))


def alibi_slopes(q_heads: int, bias_max: float = 8.0) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Other heads get the slopes in between."""
    whole = 2 ** (q_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(q_heads - whole))]
    return tuple(2 ** (-bias_max * step / whole) for step in steps)


def inline_layers(config: Any, mpt_settings: dict[str, Any]) -> list[Layer]:
    """In each of these families, all layers are alike."""
    heads = kv_heads = config.num_attention_heads
    in_range("num_attention_heads", heads, 1, MAX_HEADS)
    dim = config.hidden_size // heads
    scale, slopes, softcap = dim**-0.5, None, None
    if config.model_type == "bloom":
        slopes = alibi_slopes(heads)
    elif config.model_type == "falcon":
        if config.new_decoder_architecture or config.multi_query:
            kv_heads = config.num_kv_heads if config.new_decoder_architecture else 1
        # Falcon adds the bias before it scales.
        slopes = tuple(scale * each for each in alibi_slopes(heads)) if config.alibi else None
    elif config.model_type == "mpt":
        own = convert({"attn_config": mpt_settings}, _Mpt).attn_config
        cause = "pagefuzz does not read MPT with prefix_lm or sliding_window_size"
        require(not own.prefix_lm and own.sliding_window_size < 0, "attn_config", cause)
        kv_heads = 1 if own.attn_type == "multiquery_attention" else own.kv_n_heads or heads
        scale, softcap = own.softmax_scale or scale, own.attn_logit_softcapping
        slopes = alibi_slopes(heads, own.alibi_bias_max) if own.alibi else None
    layer = Layer(id=0, q_heads=heads, kv_heads=kv_heads, head_dim=dim, scale=scale)
    ids = range(config.num_hidden_layers)
    return [replace(layer, id=index, alibi=slopes, softcap=softcap) for index in ids]
