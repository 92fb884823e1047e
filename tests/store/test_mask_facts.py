import pytest
from msgspec.structs import replace

from pagefuzz.scenario import Row, Step, Supports
from pagefuzz.scenario._facts import call_facts
from pagefuzz.scenario._simple import one_step


@pytest.mark.parametrize(
    ("mask", "causal", "expected"),
    [
        (None, True, False),
        (None, False, True),
        (("110", "101"), False, False),
        (("011", "001"), True, True),
    ],
)
def test_a_mask_overrules_the_layer_on_whether_later_keys_are_seen(mask, causal, expected):
    plain = one_step(Supports())
    row = Row(request=0, q_len=2, kv_len=3, pages=((1,),), mask=mask)
    layers = (replace(plain.layers[0], causal=causal),)
    scenario = replace(plain, layers=layers, steps=(Step(rows=(row,)),))
    assert call_facts(scenario, 0, 0)["sees_later_keys"] is expected
