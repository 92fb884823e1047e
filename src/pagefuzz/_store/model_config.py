"""The attention layers of a model, from its Hugging Face config.json."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import msgspec
from msgspec.structs import replace

from pagefuzz._store.decoding import BadField, convert, require
from pagefuzz._store.files import blaming, read_table
from pagefuzz._store.model_families import FAMILY_DEFAULTS, in_usual_keys
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._types import DType
from pagefuzz.scenario._validate import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    InvalidScenario,
    validate_layer,
)

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_CHUNKED = "chunked_attention"
_LAYER_TYPES = {
    **dict.fromkeys((_FULL, "attention", "hybrid"), _FULL),
    **dict.fromkeys((_SLIDING, "hybrid_sliding"), _SLIDING),
    **dict.fromkeys((_LINEAR, "mamba", "conv", "moe"), _LINEAR),
    _CHUNKED: _CHUNKED,
}
_ABOUT_ATTENTION = re.compile(
    "att(n|ention)|window|head|kv|query|sink|alibi|block_type|hybrid|^index"
)
_HARMLESS = re.compile("drop|bias|^linear_|^mamba_|^_")

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXT)]
_Heads = Annotated[int, msgspec.Meta(ge=1, le=MAX_HEADS)]
_Dim = Annotated[int, msgspec.Meta(ge=1, le=MAX_HEAD_DIM)]
_Factor = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _Rope(msgspec.Struct):
    factor: _Factor | None = None
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


class _Config(msgspec.Struct):
    num_attention_heads: _Heads
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    num_key_value_heads: _Heads | None = None
    multi_query: bool = False
    hidden_size: _Count | None = None
    head_dim: _Dim | None = None
    v_head_dim: _Dim | None = None
    layer_types: list[str] | None = None
    sliding_window: _Count | None = None
    sliding_window_pattern: _Count | str | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    full_attention_interval: _Count | None = None
    attention_chunk_size: _Count | None = None
    query_pre_attn_scalar: _Factor | None = None
    attention_multiplier: _Factor | None = None
    attn_logit_softcapping: _Factor | None = None
    use_bidirectional_attention: bool | str | None = None
    alibi: bool | None = None
    alibi_bias_max: Annotated[float, msgspec.Meta(gt=0, le=64)] = 8.0
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] | None = None
    kv_lora_rank: Annotated[int, msgspec.Meta(ge=0)] | None = None
    qk_nope_head_dim: _Dim | None = None
    qk_rope_head_dim: Annotated[int, msgspec.Meta(ge=0, le=MAX_HEAD_DIM)] = 0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    model_type: str = ""


@dataclass(frozen=True)
class ModelLayout:
    layers: tuple[Layer, ...]
    dtype: DType | None
    notes: tuple[str, ...]
    # MLA's layers as decode runs them, on the latent cache.
    absorbed: tuple[Layer, ...] = ()

    @property
    def forms(self) -> tuple[tuple[Layer, ...], ...]:
        """The ways in which engines run it. A kernel may take just one."""
        unshared = tuple(replace(layer, shares_cache=None) for layer in self.layers)
        return tuple(dict.fromkeys(filter(None, (self.layers, unshared, self.absorbed))))


def read_model(path: Path) -> ModelLayout:
    """`path` is a config.json or the folder that holds one."""
    with blaming(path):
        path = path / "config.json" if path.is_dir() else path
    outer = read_table(path)
    inner = outer.get("text_config")
    table, prefix = (inner, "text_config.") if isinstance(inner, dict) else (outer, "")
    with blaming(path):
        try:
            usual = in_usual_keys(table)
            config = convert(usual, _Config)
            kinds = _layer_kinds(config)
            layers = _with_readers(config, _layers(config, kinds))
        except BadField as error:
            raise BadField(f"{prefix}{error}") from None

    absorbed = _absorbed(config, layers)
    notes = [*_notes(config, kinds), *_unread(config, usual)]
    if config.kv_lora_rank and not absorbed:
        notes.append("its latent cache is of a size that pagefuzz cannot represent")
    named = (each.get(key) for each in (table, outer) for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, named), None)
    if dtype and dtype not in get_args(DType):
        notes.append(f"the model's dtype, {dtype}, is not one that pagefuzz runs")
        dtype = None
    return ModelLayout(layers, cast(DType | None, dtype), tuple(notes), absorbed)


def stand_in_sinks(q_heads: int, layer_id: int = 0) -> tuple[float, ...]:
    """From -2 to 9, so that some heads' sinks outweigh their keys and no neighbours are alike."""
    return tuple((7 * head + 3 * layer_id) % 23 / 2 - 2 for head in range(q_heads))


def alibi_slopes(q_heads: int, bias_max: float = 8.0) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Other heads get the slopes in between."""
    whole = 2 ** (q_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(q_heads - whole))]
    return tuple(2 ** (-bias_max * step / whole) for step in steps)


def _layer_kinds(config: _Config) -> list[str]:
    ids, pattern = range(config.num_hidden_layers), config.sliding_window_pattern
    if (names := config.layer_types) is not None:
        cause = f"it lists {len(names)} layers, but num_hidden_layers is {len(ids)}"
        require(len(names) == len(ids), "layer_types", cause)
        for index, name in enumerate(names):
            cause = f"pagefuzz cannot represent {name!r}; it knows {', '.join(_LAYER_TYPES)}"
            require(name in _LAYER_TYPES, f"layer_types[{index}]", cause)
        return [_LAYER_TYPES[name] for name in names]
    if interval := config.full_attention_interval:
        return [_LINEAR if (index + 1) % interval else _FULL for index in ids]
    if not config.sliding_window or config.use_sliding_window is False:
        return [_FULL for _ in ids]
    if isinstance(pattern, int):
        return [_SLIDING if (index + 1) % pattern else _FULL for index in ids]
    unclear = "which layers slide is unclear; list them in layer_types"
    require(pattern is None, "sliding_window_pattern", unclear)
    if config.model_type in ("qwen2", "qwen3"):
        return [_FULL if index < (config.max_window_layers or 0) else _SLIDING for index in ids]
    return [_SLIDING for _ in ids]


def _layers(config: _Config, kinds: list[str]) -> tuple[Layer, ...]:
    require(set(kinds) != {_LINEAR}, "layer_types", "no layer has a KV cache")
    cause = "it is missing, but layer_types has sliding layers"
    require(config.sliding_window or _SLIDING not in kinds, "sliding_window", cause)
    cause = "pagefuzz cannot represent a model that attends in both directions"
    both_ways = config.use_bidirectional_attention in (True, "all")
    require(not both_ways, "use_bidirectional_attention", cause)

    full = _full_layer(config)
    pools = list(dict.fromkeys(kind == _SLIDING for kind in kinds if kind != _LINEAR))
    return tuple(
        replace(full, id=index, kv_heads=0)
        if kind == _LINEAR
        else replace(
            full,
            id=index,
            pool=pools.index(kind == _SLIDING),
            window=config.sliding_window if kind == _SLIDING else None,
            sinks=stand_in_sinks(full.q_heads, index) if config.model_type == "gpt_oss" else None,
        )
        for index, kind in enumerate(kinds)
    )


def _with_readers(config: _Config, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Each of the last layers reads the cache of the last earlier one of its kind."""
    first = len(layers) - (config.num_kv_shared_layers or 0)
    cause = f"it must be less than num_hidden_layers, {len(layers)}"
    require(first > 0, "num_kv_shared_layers", cause)
    owners = {layer.pool: layer.id for layer in layers[:first] if layer.kv_heads}
    readers = [layer for layer in layers[first:] if layer.kv_heads]
    for layer in readers:
        cause = f"no layer of the kind of layer {layer.id} has a cache of its own"
        require(layer.pool in owners, "num_kv_shared_layers", cause)
    return tuple(
        replace(layer, shares_cache=owners[layer.pool]) if layer in readers else layer
        for layer in layers
    )


def _absorbed(config: _Config, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """With the up-projections folded into Q and the output. The softmax scale stays."""
    rank = config.kv_lora_rank or 0
    width = rank + config.qk_rope_head_dim
    if not 0 < rank < width <= MAX_HEAD_DIM:
        return ()
    return tuple(
        replace(layer, kv_heads=1, head_dim=width, v_head_dim=rank, latent=True)
        if layer.kv_heads
        else layer
        for layer in layers
    )


def _full_layer(config: _Config) -> Layer:
    q_heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or (1 if config.multi_query else q_heads)
    if config.kv_lora_rank:
        require(config.qk_nope_head_dim, "qk_nope_head_dim", "an MLA model needs this key")
        require(config.v_head_dim, "v_head_dim", "an MLA model needs this key")
        kv_heads, head_dim = q_heads, (config.qk_nope_head_dim or 0) + config.qk_rope_head_dim
    else:
        head_dim = config.head_dim or (config.hidden_size or 0) // q_heads
        require(head_dim, "head_dim", "it is missing, and hidden_size does not give it")
    cause = f"{kv_heads} does not divide num_attention_heads, {q_heads}"
    require(q_heads % kv_heads == 0, "num_key_value_heads", cause)

    scale = config.attention_multiplier or (config.query_pre_attn_scalar or head_dim) ** -0.5
    rope = config.rope_parameters or config.rope_scaling
    if config.kv_lora_rank and rope and rope.mscale_all_dim and rope.factor:
        # YaRN's temperature, which DeepSeek folds into the softmax scale.
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(1, rope.factor))) ** 2
    slopes = alibi_slopes(q_heads, config.alibi_bias_max) if config.alibi else None
    if slopes and config.model_type == "falcon":
        # Falcon adds the bias before it scales.
        slopes = tuple(slope * scale for slope in slopes)
    layer = Layer(
        id=0,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_head_dim=None if config.v_head_dim == head_dim else config.v_head_dim,
        scale=scale,
        softcap=config.attn_logit_softcapping,
        alibi=slopes,
    )
    try:
        validate_layer(layer, 1, "the attention layers")
    except InvalidScenario as error:
        raise BadField(str(error).replace("layers.", "layers' ", 1)) from None
    return layer


def _notes(config: _Config, kinds: list[str]) -> Iterator[str]:
    if config.kv_lora_rank:
        yield (
            "MLA has a prefill shape, and absorbed decode on the latent cache: --model runs "
            "those that the backend takes, and an incident the second only with latent = true"
        )
    if config.model_type == "gpt_oss":
        yield "sink logits are weights, which a config does not hold, so stand-ins are used"
    if _CHUNKED in kinds or config.attention_chunk_size:
        yield "chunked attention is run as full attention; its chunk mask is not covered"
    if _LINEAR in kinds:
        yield f"{kinds.count(_LINEAR)} of {len(kinds)} layers have no KV cache and are not run"


def _unread(config: _Config, table: dict[str, Any]) -> Iterator[str]:
    """Another family may keep part of its layout in its code, or under keys of its own."""
    if config.model_type in FAMILY_DEFAULTS:
        return
    unread = [
        key
        for key, value in table.items()
        if value and key not in _Config.__struct_fields__
        if _ABOUT_ATTENTION.search(key) and not _HARMLESS.search(key)
    ]
    yield (
        f"model_type {config.model_type!r} is not one that pagefuzz knows, "
        "so its layout comes from the usual keys alone"
    )
    if unread:
        yield f"these keys may bear on attention, but were not read: {', '.join(unread)}"
