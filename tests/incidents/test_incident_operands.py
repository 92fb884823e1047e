"""ALiBi, masks, and FP8, latent and shared caches, from an incident's keys or its model."""

import json

import pytest
from incident_files import opened

from pagefuzz._errors import UsageError
from pagefuzz._store.incident import LAYER_FEATURES
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target

BATCH = {"kv_lens": [21, 6], "q_lens": [3, 1]}
FROM_MODEL = {"model": "config.json", "q_heads": ..., "kv_heads": ..., "head_dim": ...}
MODEL = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
BLOOM = {"model_type": "bloom", "hidden_size": 64}
MLA = {"model_type": "deepseek_v3"}
READERS = {"model_type": "gemma3n_text", "sliding_window": 5, "num_kv_shared_layers": 2} | {
    "layer_types": ["sliding_attention", "full_attention"] * 2
}
LATENT = {"latent": True, "kv_heads": ..., "head_dim": 576, "v_head_dim": 512}

# name: (the model's keys, the incident's, a field of each layer, its values)
CASES = {
    "usual slopes": (None, {"alibi": True}, "alibi", [(2**-2, 2**-4, 2**-6, 2**-8)]),
    "given slopes": (None, {"alibi": [1, 0, 0.5, 2]}, "alibi", [(1, 0, 0.5, 2)]),
    "one rank's slopes": (
        BLOOM,
        {"q_heads": 2, "kv_heads": 2},
        "alibi",
        [(2**-2, 2**-4)],
    ),
    "slopes switched off": (BLOOM, {"alibi": False}, "alibi", [None]),
    "vLLM's name": (None, {"cache_dtype": "fp8"}, "cache_dtype", ["float8_e4m3fn"]),
    "torch's name": (None, {"cache_dtype": "torch.float8_e5m2"}, "cache_dtype", ["float8_e5m2"]),
    "no FP8": (None, {"cache_dtype": "auto"}, "cache_dtype", [None]),
    **{
        f"calibrated scales in {dtype}": (
            None,
            {"cache_dtype": "e4m3", "k_scale": 0.0237, "v_scale": 0.00131, "dtype": dtype},
            "v_scale",
            [0.00131],
        )
        for dtype in ("fp16", "bf16")
    },
    "one latent scale": (None, LATENT | {"cache_dtype": "fp8", "k_scale": 0.5}, "v_scale", [0.5]),
    "MLA's prefill": (MLA, {}, "head_dim", [192]),
    "MLA's decode": (MLA, {"latent": True}, "head_dim", [576]),
    "a second layer": (None, {"shared_cache": True}, "shares_cache", [None, 0]),
    "no readers unasked": (READERS, {}, "id", [0, 1]),
    "a model's readers": (READERS, {"shared_cache": True}, "shares_cache", [None, None, 0, 1]),
    "a reader brings its owner": (READERS, {"layers": [3]}, "id", [1, 3]),
}


def with_model(folder, model, **keys):
    (folder / "config.json").write_text(json.dumps(MODEL | model))
    return opened(folder, **BATCH | FROM_MODEL | keys)


@pytest.mark.parametrize("name", CASES)
def test_the_layers_are_as_written_and_a_correct_backend_passes(tmp_path, name):
    model, keys, field, values = CASES[name]
    case = with_model(tmp_path, model, **keys) if model else opened(tmp_path, **BATCH | keys)
    assert [getattr(layer, field) for layer in case.layers] == values
    verdict = Host(Target("tiled", "cpu")).run(case)
    assert (verdict.calls, verdict.failures) == (len(values), ())


@pytest.mark.parametrize("key", ["latent", "shared_cache"])
def test_a_model_must_have_the_cache_that_is_asked_for(tmp_path, key):
    with pytest.raises(UsageError, match=f"incident.json: {key}: "):
        with_model(tmp_path, BLOOM, **{key: True})


def test_each_row_gets_its_own_mask_and_a_graphs_padding_none(tmp_path):
    case = opened(tmp_path, **BATCH, masks=[["100", "110", "101"], []], graph_rows=3)
    assert [row.mask for row in case.steps[0].rows] == [("100", "110", "101"), None, None]


@pytest.mark.parametrize("feature", LAYER_FEATURES, ids=lambda each: each.field)
def test_each_feature_of_the_table_is_a_key_that_is_off_by_default(tmp_path, feature):
    (plain,) = opened(tmp_path, **BATCH).layers
    keys = feature.setting(feature.example(4)) | (
        {"kv_heads": 1} if feature.field == "indexer" else {}
    )
    (layer,) = opened(tmp_path, **BATCH, **keys).layers
    assert (feature.is_on(plain), getattr(layer, feature.field)) == (False, feature.example(4))
