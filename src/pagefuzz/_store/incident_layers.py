"""An incident's layers: one from its own keys, or a few of its model's."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pagefuzz._errors import BadField, in_range, require, within
from pagefuzz._store.incident import LAYER_FEATURES, Incident
from pagefuzz._store.model_config import ModelLayout, read_model
from pagefuzz._store.model_keys import usual_values
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import Feature
from pagefuzz.scenario._types import DType
from pagefuzz.scenario._validate import MAX_HEAD_DIM, MAX_HEADS, validate_layer


def layers_of(incident: Incident, folder: Path) -> tuple[tuple[Layer, ...], DType]:
    for key in ("q_heads", "kv_heads", "head_dim"):
        if (size := getattr(incident, key)) is not None:
            in_range(key, size, 1, MAX_HEAD_DIM if key == "head_dim" else MAX_HEADS)
    if incident.model is None:
        chosen, dtype = _own_layers(incident), None
    else:
        model = _model(folder / incident.model)
        chosen, dtype = _chosen(model, incident), model.dtype
    pools = list(dict.fromkeys(layer.pool for layer in chosen if layer.kv_heads))
    layers = tuple(
        replace(_overridden(layer, incident), pool=pools.index(layer.pool))
        if layer.kv_heads
        else layer
        for layer in chosen
    )
    for layer in layers:
        validate_layer(layer)
    return layers, incident.dtype or dtype or "bfloat16"


def _own_layers(incident: Incident) -> list[Layer]:
    require(incident.layers is None, "layers", "it picks layers of a model, but none is named")
    if incident.q_heads is None or incident.head_dim is None:
        key = "q_heads" if incident.q_heads is None else "head_dim"
        raise BadField(f"{key}: this key is missing; give it, or name a model's config")
    heads, dim = incident.q_heads, incident.head_dim
    layer = Layer(id=0, q_heads=heads, kv_heads=heads, head_dim=dim, scale=dim**-0.5)
    if incident.latent:
        cause = "this key is missing; a latent cache needs it"
        require(incident.v_head_dim is not None, "v_head_dim", cause)
        layer = replace(layer, kv_heads=1, latent=True)
    return [layer, replace(layer, id=1, shares_cache=0)] if incident.shared_cache else [layer]


def _model(path: Path) -> ModelLayout:
    exists = path.is_file() or path.is_dir()
    require(exists, "model", f"there is no file {path}; give the path of a config.json")
    with within("model: "):
        return read_model(path, for_incident=True)


def _chosen(model: ModelLayout, incident: Incident) -> list[Layer]:
    """Unless the incident picks them, the first layer of each kind."""
    require(model.absorbed or not incident.latent, "latent", "the model has no latent cache")
    layers, ids = model.absorbed if incident.latent else model.layers, incident.layers
    readers = [layer for layer in layers if layer.shares_cache is not None]
    cause = "no layer of the model reads another's cache"
    require(readers or not incident.shared_cache, "shared_cache", cause)
    if ids is None:
        among = readers if incident.shared_cache else layers
        ids = tuple({(each.kv_heads, each.pool): each.id for each in reversed(among)}.values())
    for index, layer_id in enumerate(ids):
        in_range(f"layers[{index}]", layer_id, 0, len(layers) - 1)
    wanted = {*ids, *(layers[layer_id].shares_cache for layer_id in ids)}
    chosen = [layer for layer in layers if layer.id in wanted]
    require(any(layer.kv_heads for layer in chosen), "layers", "none of them has a KV cache")
    return chosen


def _overridden(layer: Layer, incident: Incident) -> Layer:
    keys = ("q_heads", "kv_heads", "head_dim", "v_head_dim", "scale", "k_scale", "v_scale")
    given = {key: value for key in keys if (value := getattr(incident, key)) is not None}
    if incident.head_dim and layer.scale == layer.head_dim**-0.5:
        given.setdefault("scale", incident.head_dim**-0.5)
    if layer.latent and incident.k_scale is not None:
        given.setdefault("v_scale", incident.k_scale)
    layer = replace(layer, **given)
    return replace(layer, **{each.field: _value(each, layer, incident) for each in LAYER_FEATURES})


def _value(feature: Feature, layer: Layer, incident: Incident) -> Any:
    own, given = getattr(layer, feature.field), getattr(incident, feature.field)
    if feature.per_head and not isinstance(given, tuple):
        if not (own if given is None else given):
            return feature.off
        # With fewer heads than the model has, those of the first tensor-parallel rank.
        if own and len(own) >= layer.q_heads:
            return own[: layer.q_heads]
        return usual_values(feature.field, layer.q_heads, layer.id)
    # The libraries' own ways to say "off": -1 for a count of keys, and 0 for a real number.
    if feature.limits and not feature.per_head and given == (-1 if isinstance(given, int) else 0):
        return feature.off
    return own if given is None else given
