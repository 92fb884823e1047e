"""The settings are the attention fields of each named model."""

import json

import pytest

from pagefuzz._errors import UsageError
from pagefuzz._store.model_config import read_model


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


@pytest.fixture
def read(tmp_path):
    def read(table):
        (tmp_path / "config.json").write_text(json.dumps(table))
        return read_model(tmp_path / "config.json")

    return read


def shapes(model):
    return {(each.q_heads, each.kv_heads, each.head_dim, each.value_dim) for each in model.layers}


def test_llama(read, tmp_path):
    model = read(LLAMA)
    assert [layer.id for layer in model.layers] == list(range(32))
    assert shapes(model) == {(32, 8, 128, 128)}
    assert {(each.scale, each.window, each.pool) for each in model.layers} == {(128**-0.5, None, 0)}
    assert (model.dtype, model.notes) == ("bfloat16", ())
    assert read_model(tmp_path) == model


def test_gemma_2(read):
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
def test_gemma_3(read, text, shape, scalar):
    model = read({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text})
    assert shapes(model) == {shape}
    assert [each.window for each in model.layers[:12]] == [*[1024] * 5, None] * 2
    assert {(each.scale, each.softcap) for each in model.layers} == {(scalar**-0.5, None)}
    assert model.dtype == "bfloat16"


def test_gpt_oss(read):
    model = read(GPT_OSS)
    assert shapes(model) == {(64, 8, 64, 64)}
    assert [(each.window, each.pool) for each in model.layers] == [(128, 0), (None, 1)] * 12
    assert {(each.scale, len(each.sinks)) for each in model.layers} == {(1 / 8, 64)}
    assert model.layers[0].sinks != model.layers[1].sinks
    assert "stand-ins" in model.notes[0]


def test_qwen3_next(read):
    model = read(QWEN3_NEXT)
    assert [each.kv_heads for each in model.layers] == [0, 0, 0, 2] * 12
    assert {(each.q_heads, each.head_dim, each.pool) for each in model.layers} == {(16, 256, 0)}
    listed = (["linear_attention"] * 3 + ["full_attention"]) * 12
    assert read(QWEN3_NEXT | {"layer_types": listed}) == model


def test_deepseek(read):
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


def test_a_latent_cache_past_the_limit_is_left_out_and_said_to_be(read):
    model = read(DEEPSEEK | {"kv_lora_rank": 1024})
    assert model.forms == (model.layers,)
    assert "cannot represent" in model.notes[-1]


def test_gemma_3n(read):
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
def test_alibi_models(read, table, shape, slopes):
    model = read(table)
    assert (shapes(model), model.notes) == ({shape}, ())
    assert {head: model.layers[-1].alibi[head] for head in slopes} == pytest.approx(slopes)


@pytest.mark.parametrize(("new", "kv_heads"), [(False, 1), (True, 8)])
def test_falcon_counts_its_kv_heads_in_two_ways(read, new, kv_heads):
    keys = {"alibi": False, "multi_query": True, "num_kv_heads": 8, "new_decoder_architecture": new}
    layer = read(FALCON | keys).layers[0]
    assert (layer.kv_heads, layer.alibi) == (kv_heads, None)


def test_a_window_that_is_switched_off_is_no_window(read):
    qwen = LLAMA | {"model_type": "qwen2", "sliding_window": 512, "max_window_layers": 30}
    assert {each.window for each in read(qwen | {"use_sliding_window": False}).layers} == {None}
    windows = [each.window for each in read(qwen | {"use_sliding_window": True}).layers]
    assert windows == [None] * 30 + [512] * 2


def test_gpt2s_names_are_read_in_any_family(read):
    model = read({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12})
    assert [(each.kv_heads, each.head_dim) for each in model.layers] == [(12, 64)] * 12
    assert len(model.notes) == 1


def test_an_unknown_family_is_told_what_was_not_read(read):
    model = read(LLAMA | {"model_type": "novel", "attn_layer_period": 8, "attention_bias": True})
    assert "'novel'" in model.notes[0]
    assert model.notes[1].endswith("not read: attn_layer_period")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"heads": 12}, "num_attention_heads: this key is missing"),
        (LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads: 5 does not divide"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers: expected `int` <= 1024"),
        (LLAMA | {"hidden_size": None}, "head_dim: it is missing"),
        (LLAMA | {"hidden_size": 2**20}, "the attention layers' head_dim: 32768 is outside"),
        (LLAMA | {"layer_types": ["full_attention"]}, "layer_types: it lists 1 layers"),
        (LLAMA | {"layer_types": ["indexed_attention"] * 32}, "layer_types[0]: pagefuzz cannot"),
        (LLAMA | {"layer_types": ["sliding_attention"] * 32}, "sliding_window: it is missing"),
        (LLAMA | {"layer_types": ["mamba"] * 32}, "layer_types: no layer has a KV cache"),
        (GEMMA_2 | {"query_pre_attn_scalar": float("nan")}, "query_pre_attn_scalar: expected"),
        (DEEPSEEK | {"rope_scaling": {"mscale_all_dim": 1e308}}, "rope_scaling.mscale_all_dim: "),
        (GEMMA_3N | {"num_kv_shared_layers": 35}, "num_kv_shared_layers: it must be less than"),
        (GEMMA_3N | {"num_kv_shared_layers": 32}, "num_kv_shared_layers: no layer of the kind"),
        ({"text_config": LLAMA | {"head_dim": "128"}}, "text_config.head_dim: expected `int"),
    ],
)
def test_what_cannot_be_represented_is_an_error(read, tmp_path, table, message):
    with pytest.raises(UsageError) as error:
        read(table)
    assert str(error.value).startswith(f"{tmp_path / 'config.json'}: {message}")
