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

    knobs = {**real.supports.knobs, "fault": range(len(faults) + 1)}
    members = {"__init__": start, "supports": replace(real.supports, knobs=knobs)}
    return type(real.__name__, (real,), members)
