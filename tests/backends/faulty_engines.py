"""The engines' Triton backends, with a knob that patches one founding fault into their glue."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pagefuzz.backends._registry import load

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from engine_faults import faults_for, wrapped

BACKENDS = {"vllm": "vllm/triton_attn", "sglang": "sglang/triton"}
PATCHES = ExitStack()


def __getattr__(engine):
    if engine not in BACKENDS:
        raise AttributeError(engine)
    real, faults = load(BACKENDS[engine]).source, list(faults_for(BACKENDS[engine]).values())

    def start(self, model, cache, limits):
        PATCHES.close()
        if number := model.knobs["fault"]:
            PATCHES.enter_context(wrapped(*faults[number - 1]))
        real.__init__(self, model, cache, limits)

    def forward(self, *arguments):
        # Not a fault: like FlashMLA, the first call leaves a schedule in vLLM's metadata.
        for each in self.metadata.values() if self.model.knobs["lazy_schedule"] else ():
            if not hasattr(each, "is_scheduled"):
                each.is_scheduled, each.seq_lens = True, each.seq_lens.clone()
        return real.forward(self, *arguments)

    knobs = {**real.supports.knobs, "fault": range(len(faults) + 1), "lazy_schedule": (0, 1)}
    supports = replace(real.supports, knobs=knobs)
    members = {"__init__": start, "forward": forward, "supports": supports}
    return type(real.__name__, (real,), members)
