"""The attention layers of a model, from its Hugging Face config.json."""

import json
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import BadField, within
from pagefuzz._store.files import blaming, read_table
from pagefuzz._worker.process import call
from pagefuzz.scenario import Layer
from pagefuzz.scenario._types import DType

# With four significant bits, a scale times an FP8 number is exact in 16 bits.
_STAND_IN_SCALES = (0.4375, 0.75)


@dataclass(frozen=True)
class ModelLayout:
    """Layers are of one kind if they differ only in id and weights. Each kind has its own pool."""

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

    def with_cache_dtype(self, dtype: str | None) -> "ModelLayout":
        if dtype is None:
            return self

        def cast(layer: Layer) -> Layer:
            k_scale, v_scale = _STAND_IN_SCALES[0], _STAND_IN_SCALES[not layer.latent]
            return replace(layer, cache_dtype=dtype, k_scale=k_scale, v_scale=v_scale)

        layers, absorbed = (tuple(map(cast, each)) for each in (self.layers, self.absorbed))
        note = "the cache's scales are weights, which a config does not hold, so stand-ins are used"
        return ModelLayout(layers, self.dtype, (*self.notes, note), absorbed)


def read_model(path: Path, for_incident: bool = False) -> ModelLayout:
    """`path` is a config.json or the folder that holds one."""
    with blaming(path):
        path = path / "config.json" if path.is_dir() else path
    config = json.dumps(read_table(path), default=str)
    with within(f"{path}: "):
        return _read_in_child(config, for_incident)


@cache
def _read_in_child(config: str, for_incident: bool) -> ModelLayout:
    """transformers imports torch, which this process does not load."""
    layout: ModelLayout = call("build the model", f"{__name__}:_read", config, for_incident)
    return layout


def _read(config: str, for_incident: bool) -> ModelLayout:
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", CUDA_VISIBLE_DEVICES="")
    # Where these are installed, recurrent layers call their GPU kernels even on a CPU.
    sys.modules.update(dict.fromkeys(("causal_conv1d", "fla", "mamba_ssm")))  # type: ignore[arg-type]
    try:
        from pagefuzz._store.model_layers import layout_of

        return layout_of(json.loads(config), for_incident)
    except ImportError as error:
        raise BadField(f"models are read by transformers, which fails: {error}") from None
