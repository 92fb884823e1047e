"""Which forms of a model a backend is tested on. A form is taken with all its layers, or not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pagefuzz._errors import UsageError, require
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import PER_HEAD, features_of
from pagefuzz.scenario._supports import layer_refusal

Layers = tuple[Layer, ...]

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)


class Fit(NamedTuple):
    # Each form that is taken, as one rank sees it at each tensor-parallel size that is taken.
    models: tuple[Layers, ...]
    # For the verdict.
    tested: tuple[str, ...]
    not_tested: tuple[str, ...]


def fit_model(
    forms: Sequence[Layers], supports: Supports, declared: Supports, only_size: int | None = None
) -> Fit:
    """`supports` is what the search keeps of what the backend has `declared`."""
    models, tested, not_tested = [], [], []
    for form in forms:
        name, ranks = _name(form, forms), by_tensor_parallel_size(form, only_size)
        refusals = {size: _refusal(each, supports, declared) for size, each in ranks.items()}
        if not (taken := [size for size in ranks if not refusals[size]]):
            not_tested.append(f"{name}: {refusals[min(ranks)]}")
            continue
        models += [ranks[size] for size in taken]
        sizes = ", ".join(map(str, taken))
        heading = f"{name}, at tensor-parallel size{'s' * (not only_size)} {sizes}:"
        tested += [heading, *layer_lines(ranks[only_size] if only_size else form)]
        not_tested += [
            f"{name} at tensor-parallel size {size}: {why}" for size, why in refusals.items() if why
        ]
    if not models:
        raise UsageError("; ".join(f"cannot test {each}" for each in not_tested))
    return Fit(tuple(models), tuple(tested), tuple(not_tested))


def _name(form: Layers, forms: Sequence[Layers]) -> str:
    if any(layer.latent for layer in form):
        return "the model as absorbed MLA"
    if form != forms[0]:
        return "the model with a cache for each layer"
    is_mla = any(layer.latent for layer in forms[-1])
    return "the model in MLA's prefill shape" if is_mla else "the model"


def _refusal(layers: Layers, supports: Supports, declared: Supports) -> str | None:
    for by, verdict in (
        (declared, "the backend does not take"),
        (supports, "the backend takes but this search leaves out (see --head-dim)"),
    ):
        for layer in layers:
            if what := layer_refusal(by, [layer]):
                return f"layer {layer.id} has {what}, which {verdict}"
    return None


def by_tensor_parallel_size(layers: Layers, only_size: int | None = None) -> dict[int, Layers]:
    """The first rank's share of the heads. Fewer heads also make long contexts affordable."""

    def splits(layer: Layer, size: int) -> bool:
        shared_evenly = layer.kv_heads % size == 0 or size % layer.kv_heads == 0
        return not layer.kv_heads or (layer.q_heads % size == 0 and shared_evenly)

    def share(layer: Layer, size: int) -> Layer:
        q_heads = max(1, layer.q_heads // size)
        kv_heads = layer.kv_heads and max(1, layer.kv_heads // size)
        cut = {field: values[:q_heads] for field in PER_HEAD if (values := getattr(layer, field))}
        return replace(layer, q_heads=q_heads, kv_heads=kv_heads, **cut)

    for layer in layers if only_size else ():
        heads = f"{layer.q_heads} query and {layer.kv_heads} KV heads"
        cause = f"the {heads} of layer {layer.id} do not split over {only_size} ranks"
        require(splits(layer, only_size or 1), "tensor-parallel-size", cause)
    wanted = (only_size,) if only_size else _TENSOR_PARALLEL_SIZES
    sizes = [n for n in wanted if all(splits(layer, n) for layer in layers)]
    return {size: tuple(share(layer, size) for layer in layers) for size in sizes}


def layer_lines(layers: Layers) -> Iterator[str]:
    ids: dict[str, list[int]] = {}
    for layer in layers:
        if layer.kv_heads:
            ids.setdefault(_description(layer), []).append(layer.id)
    for description, group in ids.items():
        shown = ", ".join(map(str, group if len(group) <= 6 else [*group[:4], "...", group[-1]]))
        label = f"layer {shown}" if len(group) == 1 else f"{len(group)} layers ({shown})"
        yield f"  {label}: {description}"


def _description(layer: Layer) -> str:
    dims = "/".join(map(str, dict.fromkeys((layer.head_dim, layer.value_dim))))
    parts = [f"{layer.q_heads} query and {layer.kv_heads} KV heads of {dims}"]
    parts.append(f"scale {layer.scale:.4g}")
    for feature in features_of(layer):
        amount = f" of {getattr(layer, feature.field):.12g}" if feature.fact_is_number else ""
        parts.append(feature.label + amount)
    return ", ".join(parts)
