"""What an engine is started with: the user's model and flags, or drawn ones."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from pagefuzz._engines.protocol import Description, Setup
from pagefuzz._errors import UsageError
from pagefuzz._store.model_config import read_model
from pagefuzz._store.model_hub import config_of
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import features_of

_HEADS = ((4, 1), (8, 2), (8, 1), (16, 4))
_WINDOWS = (1, 15, 16, 17, 64, 100, 128, 512)
_LAYERS_OF_A_KIND = 2


class Setups:
    def __init__(self, engine: Description, model: str | None, draws_flags: bool) -> None:
        self._engine, self._draws_flags = engine, draws_flags
        self.notes, self._model, self._had_window = list(engine.notes), None, True
        if model:
            self._model = self._of_model(model)

    def draw(self, rng: Random) -> Setup:
        engine, setup = self._engine, self._model
        if setup is None:
            (q_heads, kv_heads), dim = rng.choice(_HEADS), rng.choice(engine.head_dims)
            full = Layer(id=0, q_heads=q_heads, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5)
            local = replace(full, window=rng.choice(_WINDOWS))
            # Engines keep the two kinds of model in caches of different code, so they take turns.
            self._had_window = not self._had_window and "window" in engine.features
            with_window = [(local, full), (full, local, local), (local, local)]
            mixes: list[tuple[Layer, ...]] = with_window if self._had_window else [(full, full)]
            layers = tuple(replace(each, id=n) for n, each in enumerate(rng.choice(mixes)))
            setup = Setup(dtype="bfloat16", layers=layers)
        drawn = " ".join(map(rng.choice, engine.choices)).split()
        return replace(setup, flags=tuple(drawn if self._draws_flags else engine.flags))

    def _of_model(self, name: str) -> Setup:
        path, notes = config_of(name)
        model = read_model(path)
        if model.absorbed:
            raise UsageError(f"{path}: the probe model has no MLA; try `pagefuzz fuzz --model`")
        seen, layers = Counter[int](), []
        for layer in (each for each in model.layers if each.kv_heads and each.shares_cache is None):
            seen[layer.pool] += 1
            if seen[layer.pool] <= _LAYERS_OF_A_KIND:
                layers.append(layer)
        require_features(layers, self._engine, str(path))
        ids = ", ".join(str(layer.id) for layer in layers)
        ran = f"of {len(model.layers)} layers, these were run: {ids}"
        self.notes += [*notes, *model.notes, ran]
        return Setup(dtype=model.dtype or "bfloat16", layers=tuple(layers))


def require_features(layers: Sequence[Layer], engine: Description, source: str) -> None:
    for layer in layers:
        lacking = [each.label for each in features_of(layer) if each.field not in engine.features]
        lacking += ["values of another size than its keys"] * (layer.value_dim != layer.head_dim)
        if lacking:
            cause = f"layer {layer.id} has {lacking[0]}, which the probe lacks on this engine"
            raise UsageError(f"{source}: {cause}")
