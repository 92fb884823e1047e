import triton
from kernel import paged_attention

import pagefuzz

INTERPRETED = triton.knobs.runtime.interpret
TAKES = {"head_dims": [32, 64, 128], "layouts": "NHD", "storages": "separate", "strided_q": False}
ON_A_GPU = {"devices": "cuda", "graphs": True, "compiles_on": ["dtype", "head_dim"]}
# Triton's interpreter is slow, and its bfloat16 dot product is wrong.
ON_A_CPU = {
    "devices": "cpu",
    "dtypes": "float16",
    "groups": [1, 2],
    "max_rows": 3,
    "max_kv_len": 80,
}


@pagefuzz.supports(**TAKES, **(ON_A_CPU if INTERPRETED else ON_A_GPU))
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, max_q_len, scale, window):
    if INTERPRETED and q.shape[1] > 8:
        raise pagefuzz.Unsupported("over 8 heads are too slow to interpret")
    batch = (page_table, kv_lens, q_indptr, max_q_len)
    return paged_attention(q, k_cache, v_cache, *batch, scale, window)
