"""Layers from the keys that most configs share, where a run of transformers' model cannot tell."""

import math
import re
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from pagefuzz._errors import require
from pagefuzz._store.decoding import convert
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import alibi_slopes
from pagefuzz.scenario._validate import MAX_HEADS, MAX_LAYERS

# transformers computes their attention inline, where a trace does not see it.
INLINE_FAMILIES = ("bloom", "codegen", "falcon", "gpt_neox_japanese", "gptj", "mpt", "xglm")
# Keys that turn a field of `Layer` on, and that transformers ignores in a family without it.
FEATURE_KEYS = {
    "alibi": "alibi",
    "attn_logit_softcapping": "softcap",
    "num_kv_shared_layers": "shares_cache",
}
# Left unread, such a key would make the heads or the visible keys those of another model.
_CHANGES_ATTENTION = re.compile(
    r"(?!linear_|mamba_).*(window|sink|sparse_att|index_topk|head_(dim|size)|(kv|key_value)_heads"
    r"|kv_channels|hybrid_\w*pattern|block_type)"
)
_ABOUT_ATTENTION = re.compile(
    "model_type|layer|att|head|kv|query|qk_|rope|window|pattern|causal|alibi"
    "|hidden_size|n_emb|d_model"
)
_GPT2_NAMES = {"n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
_GPT2_NAMES |= dict.fromkeys(("n_embd", "n_embed"), "hidden_size")
_MPT_NAMES = {"kv_n_heads": "num_key_value_heads", "softmax_scale": "attention_multiplier"}
_SLIDING, _CHUNKED = ("sliding_attention", "hybrid_sliding"), ("chunked_attention",)
_CACHED = ("full_attention", "attention", "hybrid", *_SLIDING, *_CHUNKED)
_CACHELESS = ("linear_attention", "mamba", "conv", "moe")
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _Rope(msgspec.Struct):
    factor: _Positive | None = None
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


class _Keys(msgspec.Struct):
    num_attention_heads: Annotated[int, msgspec.Meta(ge=1, le=MAX_HEADS)]
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    num_key_value_heads: int | None = None
    multi_query: bool = False
    hidden_size: int | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    sliding_window_pattern: int | str | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    full_attention_interval: int | None = None
    attention_chunk_size: int | None = None
    query_pre_attn_scalar: _Positive | None = None
    attention_multiplier: _Positive | None = None
    attn_logit_softcapping: _Positive | None = None
    use_bidirectional_attention: bool | str | None = None
    alibi: bool | None = None
    alibi_bias_max: Annotated[float, msgspec.Meta(gt=0, le=64)] = 8.0
    num_kv_shared_layers: int | None = None
    kv_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None
    qk_rope_head_dim: int = 0
    qk_head_dim: int | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None


def attention_keys(table: dict[str, Any]) -> dict[str, Any]:
    """With a `hidden_size` that the heads divide, as some families require."""
    kept = {key: value for key, value in table.items() if _ABOUT_ATTENTION.search(key)}
    heads, dim = kept.get("num_attention_heads"), kept.get("head_dim")
    return kept | ({"hidden_size": heads * dim} if type(heads) is type(dim) is int else {})


def usual_keys(table: dict[str, Any]) -> _Keys:
    known = _Keys.__struct_fields__
    unread = [k for k, v in table.items() if v and k not in known and _CHANGES_ATTENTION.match(k)]
    require(not unread, ", ".join(unread), "this bears on attention, and cannot be read")
    renamed = {usual: table[old] for old, usual in _GPT2_NAMES.items() if old in table}
    keys = convert(renamed | table, _Keys)
    one_way = keys.use_bidirectional_attention not in (True, "all")
    require(one_way, "use_bidirectional_attention", "the model attends in both directions")
    return keys


def inline_layers(config: Any, mpt: dict[str, Any]) -> list[Layer]:
    """`mpt` is MPT's `attn_config`. Engines honour it, and transformers' port mostly does not."""
    family = config.model_type
    table = {key: getattr(config, key) for key in _GPT2_NAMES.values()}
    table["alibi"] = config.alibi if family == "falcon" else family in ("bloom", "mpt")
    if family == "falcon" and (config.new_decoder_architecture or config.multi_query):
        table["num_key_value_heads"] = config.num_kv_heads if config.new_decoder_architecture else 1
    if family == "mpt":
        is_plain = not mpt.get("prefix_lm") and mpt.get("sliding_window_size", -1) < 0
        cause = "pagefuzz does not read MPT with prefix_lm or sliding_window_size"
        require(is_plain, "attn_config", cause)
        table |= {_MPT_NAMES.get(key, key): value for key, value in mpt.items()}
        if mpt.get("attn_type") == "multiquery_attention":
            table["num_key_value_heads"] = 1
    layers = attending_layers(convert(table, _Keys))
    if family == "falcon" and (slopes := layers[0].alibi):
        # Falcon adds the bias before it scales.
        return [replace(each, alibi=tuple(each.scale * s for s in slopes)) for each in layers]
    return layers


def attending_layers(keys: _Keys) -> list[Layer]:
    """Each of the last `num_kv_shared_layers` reads the last earlier cache of its kind."""
    plain, layers, owners = _plain_layer(keys), [], dict[str, int]()
    for index, kind in enumerate(_layer_types(keys)):
        cause = f"pagefuzz cannot represent {kind!r}; it knows {', '.join(_CACHED + _CACHELESS)}"
        require(kind in _CACHED + _CACHELESS, f"layer_types[{index}]", cause)
        if kind in _CACHELESS:
            continue
        cause = "it is missing, but layer_types has sliding layers"
        require(keys.sliding_window or kind not in _SLIDING, "sliding_window", cause)
        window = keys.sliding_window if kind in _SLIDING else None
        chunk = keys.attention_chunk_size if kind in _CHUNKED else None
        if index < keys.num_hidden_layers - (keys.num_kv_shared_layers or 0):
            owners[kind] = index
        require(kind in owners, "num_kv_shared_layers", f"layer {index} has no cache to read")
        owner = None if owners[kind] == index else owners[kind]
        layers.append(replace(plain, id=index, window=window, chunk=chunk, shares_cache=owner))
    return layers


def _layer_types(keys: _Keys) -> list[str]:
    counts, pattern = range(1, keys.num_hidden_layers + 1), keys.sliding_window_pattern
    if keys.layer_types is not None:
        cause = f"it lists {len(keys.layer_types)} layers, but num_hidden_layers is {len(counts)}"
        require(len(keys.layer_types) == len(counts), "layer_types", cause)
        return keys.layer_types
    if interval := keys.full_attention_interval:
        return ["linear_attention" if count % interval else "full_attention" for count in counts]
    if not keys.sliding_window or keys.use_sliding_window is False:
        return ["full_attention"] * len(counts)
    cause = "which layers slide is unclear; list them in layer_types"
    require(not isinstance(pattern, str), "sliding_window_pattern", cause)
    period = int(pattern or len(counts) + 1)
    return ["sliding_attention" if count % period else "full_attention" for count in counts]


def _plain_layer(keys: _Keys) -> Layer:
    q_heads, rope = keys.num_attention_heads, keys.rope_parameters or keys.rope_scaling
    kv_heads = keys.num_key_value_heads or (1 if keys.multi_query else q_heads)
    head_dim = keys.head_dim or (keys.hidden_size or 0) // q_heads
    if keys.kv_lora_rank:
        cause = "an MLA model needs qk_nope_head_dim and v_head_dim"
        require(keys.qk_nope_head_dim and keys.v_head_dim, "kv_lora_rank", cause)
        kv_heads, head_dim = q_heads, (keys.qk_nope_head_dim or 0) + keys.qk_rope_head_dim
    require(head_dim > 0, "head_dim", "it is missing, and hidden_size does not give it")
    scale = keys.attention_multiplier or (keys.query_pre_attn_scalar or head_dim) ** -0.5
    if keys.kv_lora_rank and rope and rope.mscale_all_dim and rope.factor:
        # YaRN's temperature, which DeepSeek folds into the softmax scale.
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(1, rope.factor))) ** 2
    return Layer(
        id=0,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_head_dim=None if keys.v_head_dim == head_dim else keys.v_head_dim,
        scale=scale,
        softcap=keys.attn_logit_softcapping,
        alibi=alibi_slopes(q_heads, keys.alibi_bias_max) if keys.alibi else None,
    )
