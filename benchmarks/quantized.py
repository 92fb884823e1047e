"""How much of the bound a kernel uses in each quantized format, and whether one lost key shows.

    python benchmarks/quantized.py fa3-fp8 flashmla-fp8 vllm-triton vllm-triton-int4

Each case is a step of decodes. It runs as it is, and then with `kv_lens` one short, which hides
each row's newest key from the kernel. The exit status is 1 if the first fails or the second passes.
"""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from msgspec.structs import replace

from pagefuzz import Batch, Layer, Supports
from pagefuzz._harness.run import run_scenario
from pagefuzz.backends._loading import load
from pagefuzz.scenario import Data, Scenario
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._simple import one_step

CONTEXTS = (3, 65, 1000, 8193)
HEAD_SCALES = ((0.5, 2.0), (1.5, 0.09375))


def layers(supports: Supports) -> Iterator[tuple[str, Layer]]:
    plain = Layer(id=0, q_heads=8, kv_heads=2, head_dim=128, scale=128**-0.5)
    latent = replace(plain, q_heads=16, kv_heads=1, head_dim=576, v_head_dim=512, latent=True)
    for dtype in supports.cache_dtypes if supports.head_scales else ():
        yield f"{dtype} by head", replace(plain, cache_dtype=dtype, head_scales=HEAD_SCALES)
    for kind in map(str, supports.token_scales):
        yield kind, replace(latent if FORMATS[kind].latent else plain, token_scales=kind)


def cases(supports: Supports, layer: Layer, dtype: Any, seeds: int) -> Iterator[Scenario]:
    contexts = sorted({min(each, supports.max_kv_len or each) for each in CONTEXTS})
    knobs = {name: values[0] for name, values in supports.knobs.items()}
    for kv_len, seed in product(contexts, range(seeds)):
        case = one_step(supports, [(1, kv_len)] * 2, layer=layer, dtype=dtype)
        yield replace(case, data=Data(seed=seed), off_grid=True, knobs=knobs)


def losing_a_key(adapter: Any) -> type:
    class Loses(adapter):
        def plan(self, batch: Batch) -> None:
            super().plan(dataclasses.replace(batch, kv_lens=batch.kv_lens - 1))

        def attend(self, *arguments: Any) -> Any:
            """Without the LSE, which would show the loss by itself."""
            result = super().attend(*arguments)
            return result[0] if isinstance(result, tuple) else result

    return Loses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="+", help="class adapters")
    parser.add_argument("--seeds", type=int, default=8)
    arguments, status = parser.parse_args(), 0
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print("| Backend | Format | dtype | Passed | Most of the bound | Lost key caught | Least |")
    print("|---" * 7 + "|")
    for name in arguments.backends:
        backend = load(name)
        supports, adapters = backend.supports, (backend.factory, losing_a_key(backend.factory))
        for (label, layer), dtype in product(layers(supports), supports.dtypes):
            drawn = list(cases(supports, layer, dtype, arguments.seeds))
            right, wrong = ([run_scenario(x, supports, c, device) for c in drawn] for x in adapters)
            passed = sum(each.checked and not each.failures for each in right)
            for each in right:
                if each.failures or not each.checked:
                    print(each.failures[:1] or each.refusal or each.shortage, file=sys.stderr)
            caught = [x.ratio for each in wrong for x in each.failures[:1] if x.check == "output"]
            cells = [
                *(f"`{name}`", label, dtype, f"{passed} of {len(drawn)}"),
                f"{max(each.worst_ratio for each in right):.2f}",
                f"{len(caught)} of {len(drawn)}",
                f"{min(filter(None, caught), default=0):.3g}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            status |= not passed == len(caught) == len(drawn)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
