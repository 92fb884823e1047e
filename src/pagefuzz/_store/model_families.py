"""What a run of transformers' model does not show: its weights, and attention written inline."""

from typing import Any

from pagefuzz._store.decoding import require
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._validate import MAX_HEADS, in_range

INLINE_FAMILIES = ("bloom", "codegen", "falcon", "gpt_neox_japanese", "gptj", "mpt", "xglm")

# Keys that turn a field of `Layer` on, and that transformers ignores in a family without it.
FEATURE_KEYS = {
    "alibi": "alibi",
    "attn_logit_softcapping": "softcap",
    "num_kv_shared_layers": "shares_cache",
}


def usual_values(field: str, q_heads: int, layer_id: int = 0) -> tuple[float, ...]:
    """For a feature that has a number for each head."""
    if field == "sinks":
        # From -2 to 9, so that some outweigh their heads' keys and no neighbours are alike.
        return tuple((7 * head + 3 * layer_id) % 23 / 2 - 2 for head in range(q_heads))
    return _slopes(q_heads) if field == "alibi" else tuple(BY_FIELD[field].example(q_heads))


def _slopes(q_heads: int, bias_max: float = 8.0) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Other heads get the slopes in between."""
    whole = 2 ** (q_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(q_heads - whole))]
    return tuple(2 ** (-bias_max * step / whole) for step in steps)


def inline_layers(config: Any) -> list[Layer]:
    """In each of these families, all layers are alike."""
    heads = kv_heads = config.num_attention_heads
    in_range("num_attention_heads", heads, 1, MAX_HEADS)
    dim = config.hidden_size // heads
    scale, slopes = dim**-0.5, None
    if config.model_type == "bloom":
        slopes = _slopes(heads)
    elif config.model_type == "falcon":
        if config.new_decoder_architecture or config.multi_query:
            kv_heads = config.num_kv_heads if config.new_decoder_architecture else 1
        # Falcon adds the bias before it scales.
        slopes = tuple(scale * each for each in _slopes(heads)) if config.alibi else None
    elif config.model_type == "mpt":
        # MPT's own code, and the engines, honour settings that transformers' port ignores.
        own = config.attn_config.to_dict()
        for key in ("prefix_lm", "sliding_window_size", "attn_logit_softcapping"):
            require(own.get(key) in (None, False, -1), f"attn_config.{key}", "it is not supported")
        kv_heads = 1 if own["attn_type"] == "multiquery_attention" else own.get("kv_n_heads", heads)
        scale = own["softmax_scale"] or scale
        slopes = _slopes(heads, own["alibi_bias_max"]) if own["alibi"] else None
    return [
        Layer(id=index, q_heads=heads, kv_heads=kv_heads, head_dim=dim, scale=scale, alibi=slopes)
        for index in range(config.num_hidden_layers)
    ]
