"""Writing an incident down, and an adapter with one fault to find with it."""

import json

from pagefuzz._store.fixture import load_fixture

SHAPE = {"q_heads": 4, "kv_heads": 2, "head_dim": 16, "page_size": 4}

# Wrong only where a context of several pages ends one token into its last.
ADAPTER = """
from pagefuzz.oracle import paged_attention

def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
    size = k_cache.shape[1]
    lost = (kv_lens > size) & (kv_lens % size == 1) & (q_indptr.diff() == 1)
    out, _ = paged_attention(q, k_cache, v_cache, page_table, kv_lens - lost.int(), q_indptr, scale)
    return out.to(q.dtype)
"""


def written(folder, **keys):
    """A key that is given as `...` is left out."""
    path = folder / "incident.json"
    path.write_text(json.dumps({k: v for k, v in (SHAPE | keys).items() if v is not ...}))
    return path


def opened(folder, **keys):
    return load_fixture(written(folder, **keys)).scenario
