"""The settings are the attention fields of each named model."""

import json
import subprocess
import sys

import pytest
import transformers

from pagefuzz._errors import BadField, UsageError
from pagefuzz._store.model_config import read_model
from pagefuzz._store.model_layers import layout_of as read


def config(model_type, layers, q_heads, kv_heads, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


# meta-llama/Llama-3.1-8B
LLAMA = config("llama", 32, 32, 8, hidden_size=4096, torch_dtype="bfloat16")
# google/gemma-2-27b
GEMMA_2 = config("gemma2", 46, 32, 16, head_dim=128, hidden_size=4608, torch_dtype="float32") | {
    "query_pre_attn_scalar": 144,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "sliding_window": 4096,
}
# google/gemma-3-27b-it and google/gemma-3-4b-it
GEMMA_3_27B = config("gemma3_text", 62, 32, 16, head_dim=128, hidden_size=5376) | {
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
}
GEMMA_3_4B = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "num_hidden_layers": 34,
    "sliding_window": 1024,
}
# openai/gpt-oss-20b
GPT_OSS = config("gpt_oss", 24, 64, 8, head_dim=64, hidden_size=2880, sliding_window=128) | {
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "rope_scaling": {"factor": 32.0, "rope_type": "yarn"},
}
# Qwen/Qwen3-Next-80B-A3B-Instruct
QWEN3_NEXT = config("qwen3_next", 48, 16, 2, head_dim=256, full_attention_interval=4)
# deepseek-ai/DeepSeek-V3
DEEPSEEK = config("deepseek_v3", 61, 128, 128, hidden_size=7168, kv_lora_rank=512) | {
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_scaling": {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn"},
}
# google/gemma-3n-E4B-it
GEMMA_3N = config("gemma3n_text", 35, 8, 2, head_dim=256, sliding_window=512) | {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 15,
}
# In the keys of BLOOM, MPT and Falcon
BLOOM = {"model_type": "bloom", "n_layer": 70, "num_attention_heads": 112, "n_embed": 14336}
MPT = {"model_type": "mpt", "n_layers": 32, "n_heads": 32, "d_model": 4096} | {
    "attn_config": {"alibi": True, "alibi_bias_max": 8, "softmax_scale": None}
}
FALCON = {"model_type": "falcon", "num_hidden_layers": 24, "num_attention_heads": 32} | {
    "hidden_size": 2048,
    "alibi": True,
    "multi_query": False,
}


def saved(family, **settings):
    """A config as transformers writes it."""
    return json.loads(transformers.AutoConfig.for_model(family, **settings).to_json_string())


def shapes(model):
    return {(each.q_heads, each.kv_heads, each.head_dim, each.value_dim) for each in model.layers}


def test_llama():
    model = read(LLAMA)
    assert [layer.id for layer in model.layers] == list(range(32))
    assert shapes(model) == {(32, 8, 128, 128)}
    assert {(each.scale, each.window, each.pool) for each in model.layers} == {(128**-0.5, None, 0)}
    assert (model.dtype, model.notes) == ("bfloat16", ())


def test_gemma_2():
    model = read(GEMMA_2)
    assert shapes(model) == {(32, 16, 128, 128)}
    assert [(each.window, each.pool) for each in model.layers] == [(4096, 0), (None, 1)] * 23
    assert {(each.scale, each.softcap) for each in model.layers} == {(1 / 12, 50.0)}
    assert model.dtype is None
    assert "float32" in model.notes[0]


@pytest.mark.parametrize(
    ("text", "shape", "scalar"),
    [(GEMMA_3_27B, (32, 16, 128, 128), 168), (GEMMA_3_4B, (8, 4, 256, 256), 256)],
)
def test_gemma_3(text, shape, scalar):
    model = read({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text})
    assert shapes(model) == {shape}
    assert [each.window for each in model.layers[:12]] == [*[1024] * 5, None] * 2
    assert {(each.scale, each.softcap) for each in model.layers} == {(scalar**-0.5, None)}
    assert model.dtype == "bfloat16"


def test_gpt_oss():
    model = read(GPT_OSS)
    assert shapes(model) == {(64, 8, 64, 64)}
    assert [(each.window, each.pool) for each in model.layers] == [(128, 0), (None, 1)] * 12
    assert {(each.scale, len(each.sinks)) for each in model.layers} == {(1 / 8, 64)}
    assert model.layers[0].sinks != model.layers[1].sinks
    assert "stand-ins" in model.notes[0]


def test_qwen3_next():
    model = read(QWEN3_NEXT)
    assert [each.kv_heads for each in model.layers] == [0, 0, 0, 2] * 12
    assert {(each.q_heads, each.head_dim, each.pool) for each in model.layers} == {(16, 256, 0)}
    listed = (["linear_attention"] * 3 + ["full_attention"]) * 12
    assert read(QWEN3_NEXT | {"layer_types": listed}) == model


def test_deepseek():
    model = read(DEEPSEEK)
    assert shapes(model) == {(128, 128, 192, 128)}
    assert model.layers[60].scale == pytest.approx(0.1352337788608801)
    assert "absorbed decode" in model.notes[0]
    assert model.forms == (model.layers, model.absorbed)
    decode = model.absorbed[60]
    assert (decode.q_heads, decode.kv_heads, decode.head_dim, decode.value_dim) == (
        128,
        1,
        576,
        512,
    )
    assert (decode.latent, decode.scale) == (True, model.layers[60].scale)


def test_a_latent_cache_past_the_limit_is_left_out_and_said_to_be():
    model = read(DEEPSEEK | {"kv_lora_rank": 1024})
    assert model.forms == (model.layers,)
    assert "cannot represent" in model.notes[-1]


def test_gemma_3n():
    model = read({"model_type": "gemma3n", "text_config": GEMMA_3N})
    assert shapes(model) == {(8, 2, 256, 256)}
    assert [each.shares_cache for each in model.layers] == [None] * 20 + [18, 18, 18, 18, 19] * 3
    assert ({each.scale for each in model.layers}, model.notes) == ({1.0}, ())
    assert {each.shares_cache for each in model.forms[1]} == {None}
    assert read({"model_type": "gemma3n_text", "num_hidden_layers": 35}) == model


@pytest.mark.parametrize(
    ("table", "shape", "slopes"),
    [
        (BLOOM, (112, 112, 128, 128), {0: 2**-0.125, 63: 2**-8, 64: 2**-0.0625, 65: 2**-0.1875}),
        (MPT, (32, 32, 128, 128), {0: 2**-0.25, 31: 2**-8}),
        (MPT | {"attn_config": {"alibi_bias_max": 16}}, (32, 32, 128, 128), {31: 2**-16}),
        (FALCON, (32, 32, 64, 64), {31: 2**-8 / 8}),
    ],
)
def test_alibi_models(table, shape, slopes):
    model = read(table)
    assert (shapes(model), model.notes) == ({shape}, ())
    assert {head: model.layers[-1].alibi[head] for head in slopes} == pytest.approx(slopes)


@pytest.mark.parametrize(("new", "kv_heads"), [(False, 1), (True, 8)])
def test_falcon_counts_its_kv_heads_in_two_ways(new, kv_heads):
    keys = {"alibi": False, "multi_query": True, "num_kv_heads": 8, "new_decoder_architecture": new}
    layer = read(FALCON | keys).layers[0]
    assert (layer.kv_heads, layer.alibi) == (kv_heads, None)


def test_mpt_keeps_the_settings_that_transformers_rejects():
    own = {"attn_type": "grouped_query_attention", "kv_n_heads": 8, "attn_pdrop": 0.0}
    assert shapes(read(MPT | {"attn_config": own})) == {(32, 8, 128, 128)}


def test_settings_for_running_a_model_change_nothing():
    run = {"_attn_implementation": "flash_attention_2", "use_cache": False, "return_dict": False}
    assert read(LLAMA | run | {"quantization_config": {"quant_method": "fp8"}}) == read(LLAMA)


def test_a_window_that_is_switched_off_is_no_window():
    qwen = LLAMA | {"model_type": "qwen2", "sliding_window": 512, "max_window_layers": 30}
    assert {each.window for each in read(qwen | {"use_sliding_window": False}).layers} == {None}
    windows = [each.window for each in read(qwen | {"use_sliding_window": True}).layers]
    assert windows == [None] * 30 + [512] * 2


def test_gpt2s_names():
    model = read({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12})
    assert [(each.kv_heads, each.head_dim) for each in model.layers] == [(12, 64)] * 12


def test_llama_4_has_a_full_layer_after_every_three_chunked_ones():
    model = read(saved("llama4_text", attention_chunk_size=4000, num_hidden_layers=8))
    assert [each.chunk for each in model.layers] == [4000, 4000, 4000, None] * 2


def test_gemma_4_has_wider_heads_in_its_full_layers():
    model = read(saved("gemma4", text_config={"num_hidden_layers": 12}))
    kinds = [(each.head_dim, each.window, each.pool) for each in model.layers]
    assert kinds == [*[(256, 512, 0)] * 5, (512, None, 1)] * 2
    assert {each.scale for each in model.layers} == {1}


def test_mimo_has_more_kv_heads_and_sinks_in_its_sliding_layers():
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = read(saved("mimo_v2_flash", num_hidden_layers=3, layer_types=kinds, sliding_window=96))
    found = [(each.kv_heads, each.window, bool(each.sinks)) for each in model.layers]
    assert found == [(8, 96, True), (4, None, False), (8, 96, True)]


@pytest.mark.parametrize(
    ("family", "settings", "cached"),
    [
        (
            "kimi_linear",
            {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3]}},
            [1],
        ),
        ("nemotron_h", {"hybrid_override_pattern": "*M-"}, [0]),
    ],
)
def test_a_hybrids_own_keys_say_which_layers_have_a_cache(family, settings, cached):
    model = read({"model_type": family, "num_hidden_layers": 3} | settings)
    assert [each.id for each in model.layers if each.kv_heads] == cached
    assert "2 of 3 layers have no KV cache and are not run" in model.notes


def test_what_a_config_leaves_out_is_its_familys_default():
    assert shapes(read(saved("llava", text_config={"model_type": "llama"}))) == {(32, 32, 128, 128)}
    qwen = read(saved("qwen2_moe", num_hidden_layers=2, use_sliding_window=False))
    assert (shapes(qwen), qwen.layers[0].window) == ({(16, 16, 128, 128)}, None)


def test_a_sparse_model_sees_its_top_keys_in_both_forms():
    model = read(saved("deepseek_v32", index_topk=512, num_hidden_layers=2))
    assert {(e.topk, e.head_dim) for form in model.forms for e in form} == {(512, 192), (512, 576)}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (saved("deepseek_v4"), "sparse or compressed cache"),
        (GEMMA_3_4B | {"use_bidirectional_attention": True}, "attends in both directions"),
        (LLAMA | {"is_causal": False}, "attends in both directions"),
        # Its encoder is causal, and its decoder is not.
        ({"model_type": "diffusion_gemma"}, "no one decoder takes"),
        (saved("whisper"), "it is an encoder-decoder"),
        (saved("mamba", num_hidden_layers=1), "no layer has a KV cache"),
        ({"heads": 12}, "model_type: this key is missing"),
        (LLAMA | {"model_type": "lama"}, "does not know 'lama'.*did you mean llama"),
        (LLAMA | {"sliding_window": 64}, "its cache a window of 64 and its mask none"),
        (LLAMA | {"alibi": True}, "alibi: it is set, but llama .* ignores it"),
        (LLAMA | {"kv_lora_rank": 512}, "kv_lora_rank: it is set"),
        (MPT | {"attn_config": {"prefix_lm": True}}, "attn_config: .* prefix_lm"),
        (LLAMA | {"num_key_value_heads": 5}, "32 is not a multiple of kv_heads, 5"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers: 1000000000 is outside"),
        (LLAMA | {"head_dim": 1024}, "head_dim: 1024 is outside"),
        (LLAMA | {"head_dim": "128"}, "cannot build a model from it: .*head_dim"),
        (LLAMA | {"layer_types": ["full_attention"]}, "cannot build .*layer_types"),
        (LLAMA | {"layer_types": ["mamba"] * 32}, "cannot build"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(table, message):
    with pytest.raises(BadField, match=message):
        read(table)


def test_a_read_loads_no_torch_here_and_none_of_the_models_code(tmp_path):
    own_code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"auto_map": own_code}))
    program = (
        "import sys, pathlib; from pagefuzz._store.model_config import read_model\n"
        "model = read_model(pathlib.Path())\n"
        "print(len(model.layers), {'torch', 'transformers'} & set(sys.modules), *model.notes)"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert shown.startswith("32 set() its own code (auto_map) is not run")
    assert not (tmp_path / "ran").exists()


def test_a_refusal_names_the_file(tmp_path):
    unknown = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(unknown))
    with pytest.raises(UsageError, match=r"config.json: model_type: .* does not know 'novel'"):
        read_model(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        LLAMA,
        GEMMA_2 | {"sliding_window_pattern": 2},
        GEMMA_3N | {"attention_multiplier": 1.0},
        QWEN3_NEXT,
        DEEPSEEK,
        BLOOM | {"alibi": True},
    ],
    ids=lambda table: table["model_type"],
)
def test_an_incident_reads_an_unknown_family_by_the_usual_keys(table):
    known = read(table)
    unnamed = {key: value for key, value in table.items() if key != "model_type"}
    for other in (unnamed, table | {"model_type": "novel", "attention_dropout": 0.1}):
        model = read(other, for_incident=True)
        assert "from the usual keys alone (model_type: " in model.notes[0]
        assert (model.forms, model.dtype) == (known.forms, known.dtype)


@pytest.mark.parametrize(
    ("table", "windows"),
    [
        ({"model_type": "novel", "text_config": GEMMA_3_4B}, [*[1024] * 5, None]),
        (GEMMA_2 | {"num_attention_heads": 80, "vocab_size": "many"}, [4096, None] * 3),
        (LLAMA | {"sliding_window": 64}, [64] * 6),
    ],
    ids=["in an unknown wrapper", "with keys that it rejects", "with a key that it ignores"],
)
def test_an_incident_reads_a_known_family_that_transformers_refuses(table, windows):
    with pytest.raises(BadField):
        read(table)
    assert [each.window for each in read(table, for_incident=True).layers[:6]] == windows


@pytest.mark.parametrize("key", ["index_topk", "num_kv_heads", "swa_head_dim", "window_size"])
def test_an_incident_is_not_run_as_another_model(key):
    with pytest.raises(BadField, match=f"{key}: this bears on attention"):
        read(LLAMA | {"model_type": "novel", key: 4}, for_incident=True)
