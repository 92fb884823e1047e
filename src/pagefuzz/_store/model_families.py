"""What model families keep in their code, or under keys of their own, said in the usual keys."""

from typing import Any


def _heads(q_heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {"num_attention_heads": q_heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


# A config may leave out what equals its class's default, as Gemma 3's do with their head counts.
_GEMMA = _heads(8, 4, 256) | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "deepseek_v2", "deepseek_v3")},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6},
    "gemma3n_text": _heads(8, 2, 256)
    | {"sliding_window": 512, "sliding_window_pattern": 5, "num_kv_shared_layers": 15}
    | {"attention_multiplier": 1.0},
    "gpt_oss": _heads(64, 8, 64) | {"sliding_window": 128, "sliding_window_pattern": 2},
    "qwen3_next": _heads(16, 2, 256) | {"full_attention_interval": 4},
    "bloom": {"alibi": True},
    "mpt": {"alibi": True},
    "falcon": {"multi_query": True},
}
# GPT-2's names, which many later families kept.
_OLDER_NAMES = {
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
}
_USUAL_NAMES = {
    "mpt": {
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "d_model": "hidden_size",
        "kv_n_heads": "num_key_value_heads",
        "softmax_scale": "attention_multiplier",
    },
    "falcon": {"num_kv_heads": "num_key_value_heads"},
}


def in_usual_keys(table: dict[str, Any]) -> dict[str, Any]:
    family = str(table.get("model_type"))
    if family == "mpt" and isinstance(inner := table.get("attn_config"), dict):
        table = table | inner | {"multi_query": inner.get("attn_type") == "multiquery_attention"}
    names = {old: usual for old, usual in _OLDER_NAMES.items() if usual not in table}
    names |= _USUAL_NAMES.get(family, {})
    table = FAMILY_DEFAULTS.get(family, {}) | {names.get(k, k): v for k, v in table.items()}
    if family == "falcon" and table.get("new_decoder_architecture"):
        return table | {"multi_query": False}
    if family == "falcon" and table["multi_query"]:
        return table | {"num_key_value_heads": 1}
    return table
