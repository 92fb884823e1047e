"""`pagefuzz new`"""

import importlib.util
import keyword
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from pagefuzz._cli.exits import Exit
from pagefuzz._errors import UsageError
from pagefuzz._store.files import blaming

_ADAPTER = '''\
"""A pagefuzz adapter. Replace `stand_in_kernel` by a call to your own kernel."""

import torch

import pagefuzz


# Narrow these to what your kernel takes, as in head_dims=[64, 128], or max_q_len=1 for decode.
@pagefuzz.supports(dtypes=["float16", "bfloat16"], head_dims=None, page_sizes=None, max_q_len=None)
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window=None):
    """Returns out, or (out, lse). Naming `window`, `causal`, `softcap` or `sinks` turns it on.

    q                  [tokens, q_heads, dim]; row i has tokens q_indptr[i] to q_indptr[i + 1]
    k_cache, v_cache   [pages, page_size, kv_heads, dim], maybe strided; new tokens are written
    page_table         int32 [rows, width]
    kv_lens            int32 [rows]; a row's queries are its last tokens, and are counted
    window             how many keys a query sees, its own included, or None
    """
    return stand_in_kernel(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window)


def stand_in_kernel(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window):
    out = torch.zeros_like(q)
    page_size, kv_heads = k_cache.shape[1:3]
    for row, kv_len in enumerate(kv_lens.tolist()):
        start, end = q_indptr[row : row + 2].tolist()
        if start == end or kv_len == 0:
            continue  # a padding row
        keys = torch.arange(kv_len, device=q.device)
        pages, slots = page_table[row, keys // page_size], keys % page_size
        k, v = k_cache[pages, slots].float(), v_cache[pages, slots].float()
        queries = q[start:end].float().unflatten(1, (kv_heads, -1))
        logits = scale * torch.einsum("qhgd,khd->hgqk", queries, k)
        distance = torch.arange(kv_len - (end - start), kv_len, device=q.device)[:, None] - keys
        hidden = (distance < 0) | (distance >= (window or kv_len))
        weights = logits.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
    return out
'''

_TEST = """\
from pagefuzz.testing import suite

test_fuzz, test_replay = suite("{name}.py:attention")
"""

_NEXT_STEPS = """\
Wrote {name}.py and test_{name}.py.

Replace stand_in_kernel in {name}.py by a call to your kernel. Then:

  pagefuzz fuzz --backend {name}.py:attention
  pytest test_{name}.py

Findings are shrunk and saved in regressions/. Commit them, and the test replays them."""


def run(arguments: Namespace) -> Exit:
    name = arguments.name
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name[:2] == "__":
        raise UsageError(f"{name!r} cannot name a module; give a name such as my_kernel")
    files = {Path(f"{name}.py"): _ADAPTER, Path(f"test_{name}.py"): _TEST.format(name=name)}
    for path in files:
        if path.exists():
            raise UsageError(f"{path} exists already; nothing was written")
    if _is_a_module(name):
        raise UsageError(
            f"{name}.py would clash with the module {name}; give a name such as {name}_adapter"
        )
    with ExitStack() as undo:
        for path, text in files.items():
            with blaming(path), path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
    print(_NEXT_STEPS.format(name=name))
    return Exit.CLEAN


def _is_a_module(name: str) -> bool:
    """Under pytest this folder comes first on the path, so its files hide other modules."""
    return (
        name in sys.stdlib_module_names
        or Path(name).is_dir()
        or importlib.util.find_spec(name) is not None
    )
