"""The reader against transformers' own arithmetic, over every decoder family that it has."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from eager_reference import PRODUCTS, TOKENS, eager_attention
from msgspec.structs import replace
from transformers.models.auto import modeling_auto
from transformers.models.falcon import modeling_falcon

from pagefuzz._errors import BadField
from pagefuzz._store.model_layers import layout_of, text_config

FAMILIES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"mrope_section": [22, 22, 20]}
# What a family has no default for, or leaves off by default.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 9}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 6},
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 40.0, "mscale_all_dim": 0.707}},
    "dory": {"num_hidden_layers": 36},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    # Before it had this function, its eager path added the bias twice, and its default path once.
    "falcon": {"alibi": hasattr(modeling_falcon, "eager_attention_forward")},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "gemma4_text": {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "glm4v_text": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
    "glm4v_moe_text": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": ROPE | MROPE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 4},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 3},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "step3p5": {"sliding_window": 3},
}
# A refusal must be true of the family. Its config or its code must hold one of these words.
EVIDENCE = {
    "sparse": ("index", "compress"),
    "cross-attention": ("crossattention", "encoder"),
    "both directions": ("is_decoder", "bidirectional"),
    "no layer has a KV cache": ("is_decoder", "mamba", "rwkv", "lstm", "openai", "xlnet"),
    "gives its kernel": ("position_bias",),
    "of its own": ("dynamic_mask", "kosmos", "moshi"),
    "more than once": ("lambda_q1",),
    "without a KV cache": ("granite4vision",),
    "so it is unclear": ("moshi",),
    "inline": ("softmax(",),
}
MUST_BE_READ = {
    *("bloom", "deepseek_v3", "falcon", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "gptj"),
    *("jamba", "kimi_linear", "llama", "mimo_v2_flash", "mistral", "mixtral", "mpt", "nemotron_h"),
    *(
        "deepseek_v32",
        "llama4_text",
        "opt",
        "phi3",
        "qwen2_vl_text",
        "qwen3",
        "qwen3_next",
        *SETTINGS,
    ),
}


def decoders():
    """Each family's text half, once."""
    found = set()
    for family in FAMILIES:
        kind = transformers.CONFIG_MAPPING[family]
        text = kind.sub_configs.get("text_config", kind)
        if text is not transformers.AutoConfig:  # which stands for any other family
            found.add(text.model_type if text.model_type in transformers.CONFIG_MAPPING else family)
    return sorted(found)


def read(family):
    """With few layers if the family allows, and with windows that a few tokens reach."""
    kind = transformers.CONFIG_MAPPING[family]
    short = {key: 3 for key in ("sliding_window", "attention_chunk_size") if vars(kind).get(key)}
    table = {"model_type": family} | short | SETTINGS.get(family, {})
    shallow = {"num_hidden_layers": 6} | table
    try:
        return shallow, layout_of(shallow)
    except BadField as error:
        if "cannot build" not in str(error) and "no layer has" not in str(error):
            raise
    return table, layout_of(table)


def weights_of(layer):
    logits = (layer.scale * PRODUCTS).expand(layer.q_heads, -1, -1)
    if layer.softcap:
        logits = layer.softcap * torch.tanh(logits / layer.softcap)
    back = torch.arange(TOKENS).unsqueeze(1) - torch.arange(TOKENS)
    if layer.alibi:
        logits = logits - torch.tensor(layer.alibi).view(-1, 1, 1) * back
    chunks = torch.arange(TOKENS) // (layer.chunk or TOKENS)
    hidden = (back < 0) | (back >= (layer.window or TOKENS)) | (chunks.unsqueeze(1) != chunks)
    return logits.masked_fill(hidden, -torch.inf).softmax(2)


def compare(model, table):
    layers = [layer for layer in model.layers if layer.kv_heads]
    seen = eager_attention(text_config(table))
    assert len(layers) == len(seen)
    if all(each.write for each in seen):  # a model that loops over its layers does not go in order
        seen.sort(key=lambda each: each.write[0])
    for layer, actual in zip(layers, seen, strict=True):
        shape = (len(actual.weights), actual.head_dim, actual.value_dim)
        assert (layer.q_heads, layer.head_dim, layer.value_dim) == shape
        assert bool(layer.sinks) == actual.has_sinks
        # A sink takes some weight from all of a query's keys alike.
        weights = actual.weights / (actual.weights.sum(2, keepdim=True) if layer.sinks else 1)
        tolerance = 2e-3 if layer.alibi else 3e-4  # Falcon rounds its slopes to bfloat16
        torch.testing.assert_close(weights_of(layer), weights, atol=1e-6, rtol=tolerance)

        assert (layer.shares_cache is None) == bool(actual.write)
        if actual.write:
            index, k, v = actual.write
            assert layer.id == index
            if k[-1] == layer.head_dim:
                assert layer.kv_heads == k[1]
            else:
                latent = model.absorbed[index]
                assert (latent.kv_heads, latent.head_dim) == (k[1], k[-1] + v[-1])
                assert latent.value_dim == k[-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", decoders())
def test_a_family_is_read_rightly_or_refused_for_a_true_cause(family, request):
    try:
        table, model = read(family)
    except BadField as error:
        refusal = str(error)
    else:
        compare(model, table)
        # Five tokens do not show sparse attention.
        kinds = getattr(text_config(table), "layer_types", None) or ()
        for layer, kind in zip(model.layers, kinds, strict=False):
            is_sparse = any(word in kind for word in ("index", "sparse", "compr"))
            assert layer.topk == (text_config(table).index_topk if is_sparse else None)
        return
    request.node.user_properties.append(("refused", refusal))
    assert family not in MUST_BE_READ, refusal
    if "cannot build" in refusal:
        with pytest.raises(Exception):  # noqa: B017, PT011
            eager_attention(text_config({"model_type": family}))
    else:
        (words,) = (words for cause, words in EVIDENCE.items() if cause in refusal)
        assert any(word in source_of(family) for word in words), refusal


@pytest.mark.parametrize(
    "misread",
    [
        {"id": 1},
        {"q_heads": 16},
        {"kv_heads": 2},
        {"head_dim": 128},
        {"v_head_dim": 128},
        {"scale": 0.063},
        {"window": 4},
        {"window": None},
        {"softcap": 30.0},
        {"sinks": (0.0,) * 8},
        {"alibi": (0.01,) * 8},
        {"shares_cache": 0},
    ],
    ids=str,
)
def test_the_comparison_catches_a_misread(misread):
    table, model = read("gemma2")
    layers = (replace(model.layers[0], **misread), *model.layers[1:])
    with pytest.raises(AssertionError):
        compare(dataclasses.replace(model, layers=layers), table)


def source_of(family):
    folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[family])).parent
    return "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py")).lower()
