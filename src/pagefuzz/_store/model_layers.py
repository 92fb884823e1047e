"""From a config's keys to its model's layers, by way of transformers. Imports torch."""

import dataclasses
import json
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from msgspec.structs import replace

from pagefuzz._errors import BadField, in_range, require, within
from pagefuzz._spelling import did_you_mean
from pagefuzz._store.model_config import ModelLayout
from pagefuzz._store.model_keys import (
    FEATURE_KEYS,
    INLINE_FAMILIES,
    attending_layers,
    attention_keys,
    inline_layers,
    usual_keys,
)
from pagefuzz._store.model_trace import Trace
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._types import SERVED_DTYPES
from pagefuzz.scenario._validate import MAX_HEAD_DIM, MAX_LAYERS, validate_layer

_LIBRARY = f"transformers {transformers.__version__}"
# The rank and the rotary size of each layer with MLA.
Latents = dict[int, tuple[int, int]]


def layout_of(table: dict[str, Any], for_incident: bool = False) -> ModelLayout:
    """Raises BadField, with the cause, for a model that it cannot read rightly."""
    try:
        return _layout(table, *_as_built(table))
    except BadField as refusal:
        if not for_incident:
            raise
        # An incident is stored, and must open whatever this release of transformers makes of it.
        with within(f"{refusal}; by its usual keys, "):
            layout = _from_usual_keys(table)
        note = f"its layers come from the usual keys alone ({refusal})"
        return dataclasses.replace(layout, notes=(note, *layout.notes))


def _from_usual_keys(table: dict[str, Any]) -> ModelLayout:
    text = _text(table)
    # A known family's code and defaults hold still, if what it rejected has no part in attention.
    with suppress(BadField):
        return _layout(table, *_as_built(attention_keys(text)))
    keys = usual_keys(text)
    latent = (keys.kv_lora_rank or 0, keys.qk_rope_head_dim)
    attending = attending_layers(keys)
    latents = {layer.id: latent for layer in attending if keys.kv_lora_rank}
    return _layout(table, attending, latents, keys.num_hidden_layers)


def _text(table: dict[str, Any]) -> dict[str, Any]:
    return inner if isinstance(inner := table.get("text_config"), dict) else table


def _as_built(table: dict[str, Any]) -> tuple[list[Layer], Latents, int]:
    """The layers that attend, and how many layers there are in all."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _traced(table)
    except BadField:
        raise
    except Exception as error:
        reason = error.__cause__ or error  # a config's validators wrap theirs
        cause = " ".join(f"{type(reason).__name__}: {reason}".split())[:400]
        raise BadField(f"{_LIBRARY} cannot build a model from it: {cause}") from None


def _traced(table: dict[str, Any]) -> tuple[list[Layer], Latents, int]:
    text = _text(table)
    is_mpt = table.get("model_type") == "mpt"
    config = text_config(table | {"attn_config": {}} if is_mpt else table)
    in_range("num_hidden_layers", getattr(config, "num_hidden_layers", 1), 1, MAX_LAYERS)
    if config.model_type in INLINE_FAMILIES:
        attending, latents = inline_layers(config, text.get("attn_config") or {}), {}
    else:
        trace = Trace(config)
        attending = [layer for _, layer in sorted(trace.layers.items())]
        latents = trace.latents

    # A config for code of its own may borrow the name of a family that lacks one of its features.
    built = {key: any(map(BY_FIELD[name].is_on, attending)) for key, name in FEATURE_KEYS.items()}
    for key, is_built in (built | {"kv_lora_rank": bool(latents)}).items():
        cause = f"it is set, but {config.model_type} in {_LIBRARY} ignores it"
        require(is_built or not text.get(key), key, cause)
    return attending, latents, getattr(config, "num_hidden_layers", 0)


def _layout(
    table: dict[str, Any], attending: list[Layer], latents: Latents, count: int
) -> ModelLayout:
    require(attending, "num_hidden_layers", "no layer has a KV cache")
    layers = _all_layers(attending, count)
    fits = latents and all(0 < rope <= MAX_HEAD_DIM - rank for rank, rope in latents.values())
    absorbed = tuple(_absorbed(layer, latents.get(layer.id)) for layer in layers) if fits else ()
    names = (each.get(key) for each in (_text(table), table) for key in ("dtype", "torch_dtype"))
    dtype, cacheless = next(filter(None, names), None), len(layers) - len(attending)
    is_run = dtype in SERVED_DTYPES
    notes = {
        "MLA has a prefill shape, and absorbed decode on the latent cache: --model runs "
        "those that the backend takes, and an incident the second only with latent = true": fits,
        "its latent cache is of a size that pagefuzz cannot represent": latents and not fits,
        "sink logits are weights, which a config does not hold, so stand-ins are used": any(
            layer.sinks for layer in layers
        ),
        f"{cacheless} of {len(layers)} layers have no KV cache and are not run": cacheless,
        f"the model's dtype, {dtype}, is not one that GPUs serve it in": dtype and not is_run,
        "its own code (auto_map) is not run": table.get("auto_map"),
    }
    told = tuple(note for note, applies in notes.items() if applies)
    return ModelLayout(layers, dtype if is_run else None, told, absorbed)


def text_config(table: dict[str, Any]) -> Any:
    """The config of the decoder, with its class's defaults. It runs no code but transformers'."""
    family, known = table.get("model_type"), list(transformers.CONFIG_MAPPING.keys())
    require(isinstance(family, str), "model_type", "this key is missing; it names the family")
    cause = f"{_LIBRARY} does not know {family!r}, and a model's own code is never run"
    require(family in known, "model_type", cause + did_you_mean(str(family), known))
    for each in (table, *table.values()):
        # Checked first, since config classes make lists of this length.
        if isinstance(each, dict) and isinstance(count := each.get("num_hidden_layers"), int):
            in_range("num_hidden_layers", count, 0, MAX_LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(table))
        config = transformers.AutoConfig.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    if config.is_encoder_decoder:
        raise BadField("it is an encoder-decoder, and pagefuzz does not test cross-attention")
    return config.get_text_config(decoder=True)


def _all_layers(attending: list[Layer], count: int) -> tuple[Layer, ...]:
    """Gives each kind of layer a pool, and fills the gaps with layers that have no cache."""
    pools: dict[object, int] = {}
    by_id: dict[int, Layer] = {}
    for layer in attending:
        with within(f"layers[{layer.id}]."):
            validate_layer(layer)
        kind = (replace(layer, id=0, sinks=None, shares_cache=None), bool(layer.sinks))
        owner = by_id.get(-1 if layer.shares_cache is None else layer.shares_cache)
        pool = owner.pool if owner else pools.setdefault(kind, len(pools))
        by_id[layer.id] = replace(layer, pool=pool)
    cacheless = replace(attending[0], kv_heads=0, window=None, sinks=None)
    ids = range(max(count, attending[-1].id + 1))
    return tuple(by_id.get(index) or replace(cacheless, id=index) for index in ids)


def _absorbed(layer: Layer, latent: tuple[int, int] | None) -> Layer:
    """With the up-projections folded into Q and the output. The softmax scale stays."""
    if latent is None:
        return layer
    return replace(layer, kv_heads=1, head_dim=sum(latent), v_head_dim=latent[0], latent=True)
