"""A correct backend with a hook, so that each test can make it go wrong in one way."""

from types import SimpleNamespace

import torch
from building import eager, layer, row, scenario
from sampling import EVERYTHING

from pagefuzz._diagnosis.diagnose import diagnose
from pagefuzz._harness.run import run_scenario
from pagefuzz.backends._function import FunctionAdapter, read_signature
from pagefuzz.backends.tiled import Tiled

CPU = torch.device("cpu")

# Two steps of layers 0 and 3. In the second, row 1 is tokens 1 to 3: positions 2 to 4 of request 7.
TWO_LAYERS = (layer(), layer(id=3, q_heads=4, kv_heads=2))
STEPS = (
    eager(row(4, 2, 6, [5, 2])),
    eager(row(4, 1, 7, [5, 2]), row(7, 3, 5, [9, 1])),
)
HISTORY = scenario(*STEPS, layers=TWO_LAYERS)


def hooked(hook, step=None, layer_id=None):
    """Calls `hook(call)` after the right answer is in `call.out` and `call.lse`."""

    class Hooked(Tiled):
        steps = -1

        def __init__(self, model, cache, limits):
            super().__init__(model, cache, limits)
            self.given = {"model": model, "limits": limits}

        def plan(self, batch):
            super().plan(batch)
            self.steps += any(not each.is_padding for each in batch.rows)

        def write(self, layer, k, v):
            self.given |= {"k": k, "v": v}
            # Padding tokens are skipped where the host knows them, to leave the scratch page alone.
            if self.batch.bucket:
                return super().write(layer, k, v)
            slots, size = self.batch.slots[layer.pool], self.pools[layer.pool].page_size
            live = slots >= 0
            for cache, new in zip(self.cache[layer.id], (k, v), strict=True):
                cache[slots[live] // size, slots[live] % size] = new[live]
            return None

        def attend(self, layer, q, out):
            out, lse = super().attend(layer, q, out)
            call = SimpleNamespace(
                **self.given, batch=self.batch, layer=layer, q=q, out=out, lse=lse
            )
            call.cache, call.caches, call.result = self.cache[layer.id], self.cache, (out, lse)
            if step in (None, self.steps) and layer_id in (None, layer.id):
                hook(call)
            return call.result

    return Hooked


def run(factory, history=HISTORY, supports=EVERYTHING, explain=False):
    return run_scenario(factory, supports, history, CPU, explain=explain, diagnose=diagnose)


def run_function(function, history=HISTORY):
    supports, names = read_signature(function)
    return run(lambda *given: FunctionAdapter(function, names, *given), history, supports)


def only_failure(verdict):
    assert len(verdict.failures) == 1, verdict
    return verdict.failures[0]


def offence(hook, history=HISTORY, **options):
    """The one failure when `hook` runs in step 1, layer 3."""
    failure = only_failure(run(hooked(hook, step=1, layer_id=3), history, **options))
    assert failure.step == 1
    return failure


def assert_clean(verdict):
    assert verdict.failures == ()
    assert verdict.checked
    assert verdict.calls > 0


def element_at(tensor, offset):
    """One element of the memory round `tensor`, counted from its first."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)
