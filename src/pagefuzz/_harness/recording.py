"""What a backend was given and what it left behind. Checks and diagnosis read only this."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.frames import Frame
from pagefuzz._harness.overruns import Overruns
from pagefuzz._harness.staging import Stage
from pagefuzz._verdict import Verdict
from pagefuzz.scenario import Scenario, Supports


class Results(NamedTuple):
    """What `attend` returned, by layer. An output is listed only if it is not `out` itself."""

    outs: dict[int, Tensor]
    lses: dict[int, Tensor]

    def copy(self) -> "Results":
        return Results(*({layer: each.clone() for layer, each in part.items()} for part in self))


@dataclass(frozen=True)
class Observed:
    """One step, after it ran."""

    frame: Frame
    returned: dict[int, Tensor]
    lses: dict[int, Tensor]
    wrong_caches: Tensor
    overruns: Overruns

    def out(self, layer: int) -> Tensor:
        return self.returned[layer] if layer in self.returned else self.frame.out(layer)


class Rerun(NamedTuple):
    """A step's second answer, for the tokens from `first_token` on."""

    step: int
    first_token: int
    outs: dict[int, Tensor]
    lses: dict[int, Tensor]


@dataclass
class Recording:
    stage: Stage
    supports: Supports
    # By the id of the layer that writes it.
    caches: dict[int, GuardedCache]
    observed: list[Observed] = field(default_factory=list)
    reruns: list[Rerun] = field(default_factory=list)
    # A function that names `out` must fill it. A class is given one whether it wants it or not.
    must_fill_out: bool = False
    # Why the backend did not get to the end: a refusal, an exception, a fault or lack of memory.
    ending: Verdict | None = None
    seconds: float = 0.0

    @property
    def scenario(self) -> Scenario:
        return self.stage.scenario

    @property
    def device(self) -> torch.device:
        return self.stage.device
