"""Scripts for FP8, latent and shared caches, ALiBi and masks."""

import pytest
from building import eager, layer, replay, row, scenario
from msgspec.structs import replace
from sampling import is_small, sample
from scripting import ADAPTERS, CLASS, ONE_CALL, assert_fails_until_fixed, execute, writer_for

from pagefuzz._data.masks import step_mask
from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._verdict import Failure
from pagefuzz.backends._loading import load

DENSE = f"{ADAPTERS}:dense"
FP8 = {"cache_dtype": "float8_e4m3fn", "k_scale": 0.3, "v_scale": 2.0}
LATENT = {"head_dim": 72, "v_head_dim": 64, "latent": True}
TREE, HOLES = ("100", "110", "101"), ("0110", "1001")


def case_with(layers, graphs, masks=(None, None)):
    rows = [row(0, 3, 7, [5, 2]), row(1, 2, 4, [9])]
    rows = [replace(each, mask=mask) for each, mask in zip(rows, masks, strict=True)]
    later = replay(row(0, 3, 10, [5, 2, 7]), row(None, 2, 2, [0]))
    return scenario(*([replay(*rows), later] if graphs else [eager(*rows)]), layers=layers)


FEATURES = {
    "fp8": ("output", [layer(**FP8)]),
    "latent": ("output", [layer(**LATENT)]),
    "latent fp8": ("output", [layer(**LATENT, cache_dtype="float8_e5m2")]),
    "shared": ("output", [layer(**FP8), layer(1), layer(2, q_heads=3, shares_cache=0, **FP8)]),
    "alibi": ("no slopes", [layer(alibi=(0.5, 0.25))]),
    "masks": ("no mask", [layer()]),
}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("spec", [DENSE, CLASS], ids=["function", "class"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_script_fails_until_the_defect_is_fixed(feature, spec, graphs, monkeypatch):
    defect, layers = FEATURES[feature]
    monkeypatch.setenv("DEFECT", defect)
    case = case_with(layers, graphs, (TREE, HOLES) if feature == "masks" else (None, None))
    assert_fails_until_fixed(writer_for(spec, case), monkeypatch)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_write_to_an_fp8_cache_is_checked(graphs, monkeypatch):
    monkeypatch.setenv("DEFECT", "unscaled write")
    writer = writer_for(CLASS, case_with([layer(**FP8)], graphs))
    assert writer.failure.check == "cache"
    assert_fails_until_fixed(writer, monkeypatch)


def test_a_function_is_not_given_the_scales_of_a_16_bit_cache(monkeypatch):
    monkeypatch.setenv("DEFECT", "output")
    case = replace(ONE_CALL, layers=(layer(k_scale=0.5, v_scale=4.0),))
    script = assert_fails_until_fixed(writer_for(DENSE, case), monkeypatch)
    assert "quantized" not in script.text
    assert "masks" not in script.text


def test_a_correct_backend_passes_drawn_cases():
    def is_tiny_and_new(case):
        rows = [row for step in case.steps for row in step.rows]
        is_new = any(row.mask for row in rows) or any(
            each.cache_dtype or each.latent or each.alibi or each.shares_cache is not None
            for each in case.layers
        )
        return is_new and is_small(case) and sum(row.kv_len for row in rows) < 200

    for number, case in enumerate(sample(load("tiled").supports, 15, keep=is_tiny_and_new)):
        check = ("output", "lse", "cache", "inputs", "guards")[number % 5]
        writer = writer_for("tiled", case, Failure(check=check, message="wrong"))
        attempt = ATTEMPTS[number % len(ATTEMPTS)]
        assert execute(writer.script(attempt)).output == "", (check, attempt, case)


@pytest.mark.parametrize("options", [{}, {"window": 2}, {"causal": False, "window": 3}])
def test_masks_are_the_harnesses(options):
    rows = case_with([layer()], False, (TREE, HOLES)).steps[0].rows
    step = replay(*rows, row(2, 3, 4, [1]), row(None, 1, 0, []), tokens=11)
    case = scenario(step, layers=[layer(**options)], spare_context=2)
    _, (ours,) = writer_for(CLASS, case, Failure(check="output", message="")).parts(ATTEMPTS[0])
    assert ours.steps[-1].masks[0] == step_mask(step, layer(**options), 9).tolist()


def test_a_script_keeps_new_tokens_off_the_fp8_grid(monkeypatch):
    monkeypatch.setenv("DEFECT", "rounds down")
    case = case_with([layer(**FP8)], graphs=False)
    writer = writer_for(CLASS, replace(case, off_grid=True))
    assert_fails_until_fixed(writer, monkeypatch)
    monkeypatch.setenv("DEFECT", "rounds down")
    on_grid = writer_for(CLASS, case, writer.failure)
    assert execute(on_grid.script(ATTEMPTS[0])).output == ""


STORED_FORMS = {
    "heads": {"kv_heads": 2, "cache_dtype": "float8_e4m3fn", "head_scales": ((0.5, 2), (0.3, 1))},
    "blocks": {"head_dim": 64, "token_scales": "int8_block32"},
    "packed": {"head_dim": 576, "v_head_dim": 512, "latent": True, "token_scales": "fp8_ds_mla"},
    "int4": {"token_scales": "int4"},
}


@pytest.mark.parametrize("form", STORED_FORMS)
@pytest.mark.parametrize("check", ["output", "cache"])
def test_a_correct_backend_passes_each_stored_form(form, check):
    for number, attempt in enumerate(ATTEMPTS):
        case = replace(case_with([layer(**STORED_FORMS[form])], number % 2), off_grid=True)
        failure = Failure(check=check, message="wrong", step=0, layer=0, row=0, position=6, head=1)
        writer = writer_for("tiled-quantized", case, failure)
        assert execute(writer.script(attempt)).output == "", attempt
