"""Whatever the scenario and the damage, diagnosing neither raises nor invents a cause."""

import pytest
import torch
from sampling import is_small, sample

from pagefuzz._harness.run import run_scenario
from pagefuzz.backends.tiled import Tiled


def garbage(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(0))


def with_channel(value):
    return lambda out: garbage(out).index_fill(-1, torch.tensor([0]), value)


DAMAGE = {"garbage": garbage, "nan": with_channel(torch.nan), "inf": with_channel(torch.inf)}


def diagnoses(scenario, damage):
    class Damaged(Tiled):
        def attend(self, layer, q, out):
            out, lse = super().attend(layer, q, out)
            return out.copy_(damage(out)), lse

    verdict = run_scenario(Damaged, Tiled.supports, scenario, torch.device("cpu"), explain=True)
    return [failure.diagnosis for failure in verdict.failures if failure.check == "output"]


def is_brief(scenario):
    return is_small(scenario) and len(scenario.steps) * len(scenario.layers) <= 2


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_that_has_no_cause(name):
    for scenario in sample(Tiled.supports, 8, key=name, keep=is_brief):
        assert set(diagnoses(scenario, DAMAGE[name])) == {None}
