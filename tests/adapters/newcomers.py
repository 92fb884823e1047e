"""Adapters as new users write them: a plain kernel with a line or two changed."""

PLAIN = """\
import torch


def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window=None):
    _, page_size, kv_heads, dim = k_cache.shape
    group, q_lens = q.shape[1] // kv_heads, q_indptr.diff()
    # checks
    out, lse = torch.zeros_like(q), torch.zeros(q.shape[:2])
    for row, kv_len in enumerate(kv_lens.tolist()):
        start, end = q_indptr[row : row + 2].tolist()
        if start == end or kv_len == 0:
            continue
        keys = torch.arange(kv_len)
        pages, slots = page_table[row, keys // page_size], keys % page_size
        k, v = k_cache[pages, slots].float(), v_cache[pages, slots].float()
        queries = q[start:end].float().unflatten(1, (kv_heads, group))
        logits = scale * torch.einsum("qhgd,khd->qhgk", queries, k)
        behind = torch.arange(kv_len - (end - start), kv_len)[:, None] - keys
        hidden = (behind < 0) | (behind >= (window or kv_len))
        logits = logits.masked_fill(hidden[:, None, None], -torch.inf)
        out[start:end] = torch.einsum("qhgk,khd->qhgd", logits.softmax(-1), v).flatten(1, 2)
        lse[start:end] = logits.logsumexp(-1).flatten(1, 2)
    return out, lse
"""


def changed(*edits):
    """Each edit is (old, new)."""
    source = PLAIN
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    return source


def checks(*conditions):
    return "# checks", "\n    ".join(f"assert {each}" for each in conditions) + "\n    # checks"


def returns(value):
    return "return out, lse", f"return {value}"


def with_line(source, line):
    return source.replace("def attention", f"import pagefuzz\n{line}\ndef attention")


NO_LSE = returns("out")

MALFORMED = {
    "none": [returns("None")],
    "flat_heads": [returns("out.flatten(1)")],
    "heads_first": [returns("out.transpose(0, 1)")],
    "float32": [returns("out.float()")],
    "device": [returns("out.to('meta')")],
    "numpy": [returns("out.float().numpy()")],
    "lse_heads_first": [returns("out, lse.T")],
    "lse_half": [returns("out, lse.half()")],
}

CONVENTIONS = {
    "window_one_wider": [("behind >= (window", "behind > (window")],
    "window_one_narrower": [("(window or kv_len)", "(max(1, window - 1) if window else kv_len)")],
    "lse_base_2": [returns("out, lse * 1.4426950408889634")],
    "hnd": [
        ("_, page_size, kv_heads, dim =", "_, kv_heads, page_size, dim ="),
        ("cache[pages, slots]", "cache[pages, :, slots]"),
    ],
    "lengths_without_queries": [
        ("keys = torch", "kv_len += end - start\n        keys = torch"),
        ("keys // page_size]", "(keys // page_size).clamp(max=page_table.shape[1] - 1)]"),
    ],
    "top_left": [("kv_len - (end - start), kv_len", "end - start")],
    "no_mask": [("(behind < 0) | ", "")],
    "interleaved_groups": [
        ("(kv_heads, group))", "(group, kv_heads)).transpose(1, 2)"),
        (".flatten(1, 2)", ".transpose(1, 2).flatten(1, 2)"),
    ],
    "default_scale": [("scale * torch", "dim**-0.5 * torch")],
    "consecutive_pages": [("[row, keys // page_size]", "[row, 0] + keys // page_size")],
}

LIMITS = {
    "page_16": ["page_size == 16"],
    "page_32": ["page_size == 32"],
    "page_256s": ["page_size % 256 == 0"],
    "head_64_128": ["dim in (64, 128)"],
    "head_96": ["dim == 96"],
    "bfloat16": ["q.dtype == torch.bfloat16"],
    "decode": ["len(q) == len(kv_lens)", "(q_lens == 1).all()"],
    "mha": ["group == 1"],
    "group_16s": ["group % 16 == 0"],
    "no_empty_rows": ["(kv_lens > 0).all() and (q_lens > 0).all()"],
    "contiguous": ["q.is_contiguous()", "k_cache.is_contiguous() and v_cache.is_contiguous()"],
    "uniform": ["len(set(q_lens.tolist())) == 1"],
    "one_row": ["len(kv_lens) == 1"],
    "short_context": ["kv_lens.max() <= 512"],
    "small": ["len(kv_lens) <= 3", "kv_lens.max() <= 500", "q_lens.max() <= 5", "not window"],
    "no_window": ["window is None"],
    "one_assert": ["page_size == 32 and dim == 128 and q.dtype == torch.bfloat16"],
    "everything": [
        "page_size == 48",
        "dim == 80",
        "group in (6, 7)",
        "q.dtype == torch.bfloat16",
        "(q_lens == 1).all()",
        "(kv_lens > 0).all()",
    ],
}

BUGS = {
    "full_last_page": "(kv_lens % page_size != 0).all() or not kv_lens.any()",
    "fifth_page": "kv_lens.max() <= 4 * page_size",
    "one_past_a_tile": "not ((kv_lens % 64 == 1) & (kv_lens > 1)).any()",
    "three_queries": "not (q_lens == 3).any()",
    "window_of_a_page": "window != page_size",
}
