"""An incident's layers: one from its own keys, or a few of its model's."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._store.decoding import BadField, require
from pagefuzz._store.incident import Incident
from pagefuzz._store.model_config import ModelLayout, read_model, stand_in_sinks
from pagefuzz.scenario import Layer
from pagefuzz.scenario._types import DType
from pagefuzz.scenario._validate import MAX_HEAD_DIM, MAX_HEADS, in_range, validate_layer


def layers_of(incident: Incident, folder: Path) -> tuple[tuple[Layer, ...], DType]:
    for key in ("q_heads", "kv_heads", "head_dim"):
        if (size := getattr(incident, key)) is not None:
            in_range(key, size, 1, MAX_HEAD_DIM if key == "head_dim" else MAX_HEADS)
    if incident.model is None:
        chosen, dtype = [_own_layer(incident)], None
    else:
        model = _model(folder / incident.model)
        chosen, dtype = _chosen(model, incident.layers), model.dtype
    pools = list(dict.fromkeys(layer.pool for layer in chosen if layer.kv_heads))
    layers = tuple(
        replace(_overridden(layer, incident), pool=pools.index(layer.pool))
        if layer.kv_heads
        else layer
        for layer in chosen
    )
    for layer in layers:
        validate_layer(layer, len(pools), "layers[0]")
    return layers, incident.dtype or dtype or "bfloat16"


def _own_layer(incident: Incident) -> Layer:
    require(incident.layers is None, "layers", "it picks layers of a model, but none is named")
    if incident.q_heads is None or incident.head_dim is None:
        key = "q_heads" if incident.q_heads is None else "head_dim"
        raise BadField(f"{key}: this key is missing; give it, or name a model's config")
    heads, dim = incident.q_heads, incident.head_dim
    return Layer(id=0, q_heads=heads, kv_heads=heads, head_dim=dim, scale=dim**-0.5)


def _model(path: Path) -> ModelLayout:
    exists = path.is_file() or path.is_dir()
    require(exists, "model", f"there is no file {path}; give the path of a config.json")
    try:
        return read_model(path)
    except UsageError as error:
        raise BadField(f"model: {error}") from None


def _chosen(model: ModelLayout, ids: tuple[int, ...] | None) -> list[Layer]:
    """Unless the incident picks them, the first layer of each kind."""
    if ids is None:
        first = {(layer.kv_heads, layer.window): layer.id for layer in reversed(model.layers)}
        ids = tuple(first.values())
    for index, layer_id in enumerate(ids):
        in_range(f"layers[{index}]", layer_id, 0, len(model.layers) - 1)
    chosen = [model.layers[layer_id] for layer_id in sorted(set(ids))]
    require(any(layer.kv_heads for layer in chosen), "layers", "none of them has a KV cache")
    return chosen


def _overridden(layer: Layer, incident: Incident) -> Layer:
    keys = ("q_heads", "kv_heads", "head_dim", "v_head_dim", "scale", "window", "softcap")
    given: dict[str, Any] = {key: getattr(incident, key) for key in keys}
    given = {key: value for key, value in given.items() if value is not None}
    # The libraries' own ways to say "off".
    given |= {key: None for key, off in (("window", -1), ("softcap", 0)) if given.get(key) == off}
    if incident.head_dim and layer.scale == layer.head_dim**-0.5:
        given.setdefault("scale", incident.head_dim**-0.5)
    layer = replace(layer, causal=incident.causal, **given)

    sinks = layer.sinks is not None if incident.sinks is None else incident.sinks
    if isinstance(sinks, tuple):
        return replace(layer, sinks=sinks)
    return replace(layer, sinks=stand_in_sinks(layer.q_heads, layer.id) if sinks else None)
