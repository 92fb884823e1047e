"""The formats as users have it on disk. Never edit these to make a test pass."""

FIXTURE = """{
  "format": 1, "backend": "kernel.py:attention", "version": "2.8.3", "device": "cpu",
  "torch": "2.11.0", "needs": ["a window"], "shrunk": true,
  "intermittent": {"failed": 3, "runs": 30},
  "failure": {
    "check": "output", "message": "is 1, not 2 ± 0.1", "step": 0, "layer": 4, "row": 0, "head": 1,
    "origin": "here", "log": "a log", "errors": [[0.5, 9.0], []],
    "diagnosis": {"kind": "missed_keys", "text": "lost one", "position": 9, "page": 4, "slot": 1}
  },
  "preceded_by": [{
    "dtype": "float16",
    "layers": [{"id": 0, "q_heads": 2, "kv_heads": 1, "head_dim": 16, "scale": 0.25}],
    "pools": [{"page_size": 4, "pages": 12}],
    "steps": [{"rows": [{"request": 0, "q_len": 1, "kv_len": 3, "pages": [[1]]}]}]
  }],
  "scenario": {
    "dtype": "bfloat16",
    "layers": [{
      "id": 4, "q_heads": 2, "kv_heads": 1, "head_dim": 16, "scale": 0.5, "pool": 0,
      "v_head_dim": 8, "window": 2, "causal": false, "softcap": 30.0, "sinks": [1.0, -2.0]
    }],
    "pools": [{
      "page_size": 4, "pages": 12, "scratch_page": 10, "layout": "HND", "storage": "padded",
      "pages_per_block": 2
    }],
    "steps": [{
      "rows": [
        {"request": 7, "q_len": 2, "kv_len": 11, "pages": [[-1, -1, 4]]},
        {"request": null, "q_len": 1, "kv_len": 1, "pages": [[10]]}
      ],
      "bucket": {"rows": 2, "tokens": 4, "max_q_len": 2}
    }],
    "data": {
      "recipe": 1, "seed": 5, "queries": "plain", "values": "spiky", "gain": 4.0,
      "logit_shift": -20.0, "value_scale": 64.0
    },
    "knobs": {"splits": 3}, "spare_context": 5, "filler": "negative", "nan_free_pages": true,
    "nan_tails": true, "fused_qkv": true, "shared_buffers": true, "long_capture": true,
    "overlap": true
  }
}
"""

OPERANDS = """{
  "format": 1,
  "scenario": {
    "dtype": "float16",
    "layers": [
      {"id": 0, "q_heads": 2, "kv_heads": 1, "head_dim": 16, "scale": 0.25, "v_head_dim": 8,
       "latent": true, "cache_dtype": "float8_e5m2", "k_scale": 0.5, "v_scale": 0.5},
      {"id": 1, "q_heads": 1, "kv_heads": 1, "head_dim": 16, "scale": 0.25, "v_head_dim": 8,
       "latent": true, "cache_dtype": "float8_e5m2", "k_scale": 0.5, "v_scale": 0.5,
       "shares_cache": 0}
    ],
    "pools": [{"page_size": 4, "pages": 2}],
    "steps": [{
      "rows": [{"request": 0, "q_len": 2, "kv_len": 3, "pages": [[1]], "mask": ["010", "101"]}]
    }]
  },
  "preceded_by": [{
    "dtype": "float16",
    "layers": [{"id": 0, "q_heads": 1, "kv_heads": 1, "head_dim": 16, "scale": 1, "alibi": [0.5]}],
    "pools": [{"page_size": 4, "pages": 2}],
    "steps": [{"rows": [{"request": 0, "q_len": 1, "kv_len": 3, "pages": [[1]]}]}]
  }]
}
"""

COMPACT = """{
  "format": 2,
  "scenario": {
    "dtype": "float16",
    "layers": [
      {"id": 1, "q_heads": 2, "kv_heads": 1, "head_dim": 16, "scale": 0.25,
       "repeat": 2, "add_id": 2}
    ],
    "pools": [{"page_size": 4, "pages": 12}],
    "steps": [
      {
        "rows": [{
          "request": 0, "q_len": 1, "kv_len": 8, "pages": [["1..3"]],
          "repeat": 2, "add_request": 1, "add_pages": 3
        }],
        "repeat": 2, "add_kv_len": 1
      },
      {
        "rows": [
          {"request": 1, "q_len": 1, "kv_len": 20, "pages": [[4, 5, 6, "9..8"]]},
          {"request": 0, "q_len": 1, "kv_len": 5},
          {"request": null, "q_len": 1, "kv_len": 8, "pages": [["0*2"]]}
        ]
      },
      {
        "rows": [{"request": 7, "q_len": 1, "kv_len": 1, "pages": [[1]]}],
        "repeat": 2, "add_request": 2
      }
    ]
  }
}
"""

LEDGER = """format = 1

[[defect]]
id = "window"
summary = "Loses a key"
backends = ["kernel.py:attention"]
checks = ["output", "lse"]
when = ["window > 0", "causal = false", "layout = HND", "max_kv_len > page_size"]
fixtures = ["case.json"]
versions = ">=2.7,<2.9"
architectures = ["sm90"]
intermittent = true
contract = "A window may be non-causal"
upstream = "Not reported"

[[defect]]
id = "stall"
summary = "Hangs"
backends = ["other"]
checks = ["hang"]
when = ["knobs.splits >= 64"]
never_run = true
"""

# Every fact that a format 1 condition may name, with its value in FIXTURE's one call.
FACTS = """
    dtype=bfloat16 layers=1 cacheless_layers=0 unlike_layers=false pools=1 steps=1 spare_context=5
    filler=negative nan_free_pages=true nan_tails=true fused_qkv=true shared_buffers=true
    long_capture=true overlap=true gain=4 logit_shift=-20 value_scale=64 knobs.splits=3 step=0
    graph=true rows=2 live_rows=1 padding_rows=1 rows_without_context=0 rows_without_queries=0
    tokens=3 padding_tokens=1 min_q_len=2 max_q_len=2 min_kv_len=11 max_kv_len=11 layer=4
    q_heads=2 kv_heads=1 group=2 head_dim=16 v_head_dim=8 scale=0.5 default_scale=false window=2
    causal=false softcap=30 sinks=true page_size=4 pool_pages=12 pool_elements=768
    pages_per_block=2 layout=HND storage=padded shared_pages=0 evicted_pages=2
    output_width=16 pool_extent=1536 sees_later_keys=true fp8_layers=0
"""
