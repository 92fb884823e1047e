"""An incident's layers: from its own keys, or a few of its model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from pagefuzz._errors import BadField, in_range, require, within
from pagefuzz._store.incident import LAYER_FEATURES, Incident, OwnLayer
from pagefuzz._store.model_config import ModelLayout, read_model
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import MAX_CONTEXT, Feature
from pagefuzz.scenario._types import DType
from pagefuzz.scenario._validate import MAX_HEAD_DIM, MAX_HEADS, validate_layer

# The keys of features are made at run time, so a type checker does not know them.
_WINDOW = "window"


def layers_of(incident: Incident, folder: Path) -> tuple[tuple[Layer, ...], DType]:
    listed = [each for each in incident.layers or () if isinstance(each, OwnLayer)]
    if listed:
        is_alone = len(listed) == len(incident.layers or ()) and not incident.shared_cache
        cause = "layers that are written out go with no ids, `model` or `shared_cache`"
        require(is_alone and incident.model is None, "layers", cause)
        return tuple(_listed(listed, incident)), incident.dtype or "bfloat16"
    keys = _checked(incident.completing(OwnLayer()))
    if incident.model is None:
        require(incident.layers is None, "layers", "it picks layers of a model, but none is named")
        layer, dtype = _plain(keys), None
        chosen = [layer, replace(layer, id=1, shares_cache=0)] if incident.shared_cache else [layer]
    else:
        model = _model(folder / incident.model)
        chosen, dtype = _chosen(model, incident), model.dtype
    pools = list(dict.fromkeys(layer.pool for layer in chosen if layer.kv_heads))
    layers = tuple(
        replace(_overridden(layer, keys), pool=pools.index(layer.pool))
        if layer.kv_heads
        else replace(layer, pool=0)
        for layer in chosen
    )
    for layer in layers:
        validate_layer(layer)
    return layers, incident.dtype or dtype or "bfloat16"


def _listed(listed: list[OwnLayer], incident: Incident) -> Iterator[Layer]:
    for index, own in enumerate(listed):
        with within(f"layers[{index}]."):
            # A layer's own window replaces the top level's, whichever way each is given.
            has_window = own.window_left is not None or getattr(own, _WINDOW) is not None
            top = (
                replace(incident, **{_WINDOW: None, "window_left": None})
                if has_window
                else incident
            )
            keys = _checked(top.completing(own), fewest_kv_heads=0)
            in_range("pool", keys.pool, 0, len(listed) - 1)
            place = {"pool": keys.pool, "shares_cache": keys.shares_cache}
            layer = replace(_plain(keys), id=index if keys.id is None else keys.id, **place)
            validate_layer(layer := _overridden(layer, keys))
        yield layer


def _checked(keys: OwnLayer, fewest_kv_heads: int = 1) -> OwnLayer:
    """With `window_left` as a `window`."""
    for key, least in (("q_heads", 1), ("kv_heads", fewest_kv_heads), ("head_dim", 1)):
        if (size := getattr(keys, key)) is not None:
            in_range(key, size, least, MAX_HEAD_DIM if key == "head_dim" else MAX_HEADS)
    if (left := keys.window_left) is None:
        return keys
    in_range("window_left", left, -1, MAX_CONTEXT - 1)
    window, given = left + 1 or -1, getattr(keys, _WINDOW)
    require(given in (None, window), "window_left", f"it is a window of {window}, not {given}")
    return replace(keys, **{_WINDOW: window})


def _plain(keys: OwnLayer) -> Layer:
    if keys.q_heads is None or keys.head_dim is None:
        key = "q_heads" if keys.q_heads is None else "head_dim"
        raise BadField(f"{key}: this key is missing; give it, or name a model's config")
    heads, dim = keys.q_heads, keys.head_dim
    layer = Layer(id=0, q_heads=heads, kv_heads=heads, head_dim=dim, scale=dim**-0.5)
    if not keys.latent:
        return layer
    cause = "this key is missing; a latent cache needs it"
    require(keys.v_head_dim is not None, "v_head_dim", cause)
    return replace(layer, kv_heads=1, latent=True)


def _model(path: Path) -> ModelLayout:
    exists = path.is_file() or path.is_dir()
    require(exists, "model", f"there is no file {path}; give the path of a config.json")
    with within("model: "):
        return read_model(path, for_incident=True)


def _chosen(model: ModelLayout, incident: Incident) -> list[Layer]:
    """Unless the incident picks them, the first layer of each kind."""
    require(model.absorbed or not incident.latent, "latent", "the model has no latent cache")
    layers = model.absorbed if incident.latent else model.layers
    ids = cast(tuple[int, ...] | None, incident.layers)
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


def _overridden(layer: Layer, keys: OwnLayer) -> Layer:
    names = ("q_heads", "kv_heads", "head_dim", "v_head_dim", "scale", "k_scale", "v_scale")
    given = {key: value for key in names if (value := getattr(keys, key)) is not None}
    if keys.head_dim and layer.scale == layer.head_dim**-0.5:
        given.setdefault("scale", keys.head_dim**-0.5)
    if layer.latent and keys.k_scale is not None:
        given.setdefault("v_scale", keys.k_scale)
    layer = replace(layer, **given)
    layer = replace(layer, **{each.field: _value(each, layer, keys) for each in LAYER_FEATURES})
    pairs = len(layer.head_scales or ()) or 1
    cause = f"{pairs} scales do not go evenly into {layer.kv_heads} KV heads"
    require(layer.kv_heads % pairs == 0, "head_scales", cause)
    return layer


def _value(feature: Feature, layer: Layer, keys: OwnLayer) -> Any:
    own, given = getattr(layer, feature.field), getattr(keys, feature.field)
    if feature.per_head and not isinstance(given, tuple):
        if not (own if given is None else given):
            return feature.off
        # With fewer heads than the model has, those of the first tensor-parallel rank.
        if own and len(own) >= layer.q_heads:
            return own[: layer.q_heads]
        return feature.usual(layer.q_heads, layer.id)
    # The libraries' own ways to say "off": -1 for a count of keys, and 0 for a real number.
    if feature.limits and not feature.per_head and given == (-1 if isinstance(given, int) else 0):
        return feature.off
    return own if given is None else given
