"""What a backend was given in a stretch of steps, and what it left behind."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefuzz._harness.caches import Caches
from pagefuzz._harness.overruns import Overruns
from pagefuzz._harness.staging import Stage, Stretch
from pagefuzz._verdict import Verdict
from pagefuzz.scenario import Scenario, Supports


class Results(NamedTuple):
    """What `attend` returned, by layer. An output is listed only if it is not `out` itself."""

    outs: dict[int, Tensor]
    lses: dict[int, Tensor]
    # An indexer's answers, by layer and stage.
    indexed: dict[tuple[int, str], Tensor]

    def copy(self) -> "Results":
        parts: list[Any] = [{key: each.clone() for key, each in part.items()} for part in self]
        return Results(*parts)


class Damage(NamedTuple):
    """Enough to name what a step changed, even after later steps have overwritten it."""

    # The frame's `first_change`.
    change: Tensor
    wrong_caches: Tensor
    overruns: Overruns


class Observed(NamedTuple):
    """One step, after it ran."""

    outs: dict[int, Tensor]
    returned: dict[int, Tensor]
    lses: dict[int, Tensor]
    indexed: dict[tuple[int, str], Tensor]
    # None if the host already knows that there is none.
    damage: Damage | None

    def out(self, layer: int) -> Tensor:
        return self.returned.get(layer, self.outs[layer])


class Rerun(NamedTuple):
    """A step's second answer, for the tokens from `first_token` on."""

    step: int
    first_token: int
    outs: dict[int, Tensor]
    lses: dict[int, Tensor]


@dataclass
class Recording:
    stage: Stage
    stretch: Stretch
    supports: Supports
    caches: Caches
    # What `out` held after each step: by layer, for all the steps end to end.
    outs: dict[int, Tensor]
    observed: dict[int, Observed] = field(default_factory=dict)
    reruns: list[Rerun] = field(default_factory=list)
    # A function that names `out` must fill it. A class is given one whether it wants it or not.
    must_fill_out: bool = False
    # Why the backend did not get to the end: a refusal, an exception, a fault or lack of memory.
    ending: Verdict | None = None

    @property
    def scenario(self) -> Scenario:
        return self.stage.scenario

    @property
    def device(self) -> torch.device:
        return self.stage.device
