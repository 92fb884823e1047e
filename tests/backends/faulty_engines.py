"""The engines' Triton backends, with a knob that patches one founding fault into their glue."""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from engine_faults import planted

BACKENDS = {"vllm": "vllm/triton_attn", "sglang": "sglang/triton"}


def __getattr__(engine):
    if engine not in BACKENDS:
        raise AttributeError(engine)
    real = planted(BACKENDS[engine])

    def forward(self, *arguments):
        # Not a fault: like FlashMLA, the first call leaves a schedule in vLLM's metadata.
        for each in self.metadata.values() if self.model.knobs["lazy_schedule"] else ():
            if not hasattr(each, "is_scheduled"):
                each.is_scheduled, each.seq_lens = True, each.seq_lens.clone()
        out = real.forward(self, *arguments)
        if block := self.model.knobs["reads_block"]:
            # With a weight of zero, as a kernel reads through a stale entry of its table.
            return out + 0 * self.turnovers[0].caches[0].halves[1][block].sum()
        return out

    def start(self, *arguments):
        real.start(self, *arguments)
        if self.model.knobs["zeroes_half"]:
            _, _, sizes, *_ = self.turnovers[0].zeroer._meta
            sizes //= 2

    knobs = {"lazy_schedule": (0, 1), "reads_block": (0, 4), "zeroes_half": (0, 1)}
    supports = replace(real.supports, knobs={**real.supports.knobs, **knobs})
    return type(real.__name__, (real,), {"forward": forward, "start": start, "supports": supports})
