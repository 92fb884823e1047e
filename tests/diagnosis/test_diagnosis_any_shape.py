"""Whatever the scenario and the damage, diagnosing neither raises nor invents a cause."""

import pytest
import torch
from building import eager, layer, pool, row, scenario
from sampling import is_small, sample

from pagefuzz._diagnosis.diagnose import diagnose
from pagefuzz._harness.run import run_scenario
from pagefuzz.backends.tiled import Tiled
from pagefuzz.scenario import Data


def garbage(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(0))


def with_channel(value):
    return lambda out: garbage(out).index_fill(-1, torch.tensor([0]), value)


DAMAGE = {"garbage": garbage, "nan": with_channel(torch.nan), "inf": with_channel(torch.inf)}


def diagnoses(case, damage):
    class Damaged(Tiled):
        def attend(self, layer, q, out):
            out, lse = super().attend(layer, q, out)
            return out.copy_(damage(out)), lse

    verdict = run_scenario(
        Damaged, Tiled.supports, case, torch.device("cpu"), explain=True, diagnose=diagnose
    )
    return [failure.diagnosis for failure in verdict.failures if failure.check == "output"]


def is_brief(case):
    return is_small(case) and len(case.steps) * len(case.layers) <= 2


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_that_has_no_cause(name):
    for case in sample(Tiled.supports, 8, key=name, keep=is_brief):
        assert set(diagnoses(case, DAMAGE[name])) == {None}


def test_a_guess_whose_bound_admits_anything_explains_nothing():
    case = scenario(
        eager(row(0, 2, 4, [0, 1, 2, 3])),
        layers=[layer(q_heads=7, kv_heads=1, head_dim=192, v_head_dim=128)],
        pools=[pool(page_size=1, pages=10, scratch_page=9, storage="padded")],
        data=Data(queries="flat", values="spiky", logit_shift=-200_000.0),
    )
    assert diagnoses(case, garbage) == [None]
