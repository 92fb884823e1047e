"""FlashInfer's calls, answered by the oracle on a CPU. Unlike the library, it checks every list."""

import math
from itertools import pairwise
from types import SimpleNamespace

import torch

from pagefuzz.oracle import paged_attention
from pagefuzz.scenario._features import alibi_slopes

# The `backend` of each wrapper that was made.
backends = []
kernels = []


@torch.library.custom_op("fake_flashinfer::launch", mutates_args=["out", "lse"])
def launch(kernel: int, q: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """One operator, so that a graph's replay follows the latest plan."""
    lse.copy_(kernels[kernel](q, out)[1])


def check_ints(**lists):
    for name, values in lists.items():
        assert values.dtype == torch.int32, f"{name} is {values.dtype}"
        assert values.stride() == (1,), f"{name} has gaps"


def as_nhd(cache, layout):
    return [half.transpose(1, 2) if layout == "HND" else half for half in cache]


class Plan:
    def __init__(
        self, qo_indptr, indptr, indices, lengths, num_qo_heads, num_kv_heads, head_dim, page_size,
        *, whole_lengths=False, head_dim_vo=None, causal=False, window_left=-1, sm_scale=None,
        logits_soft_cap=None, pos_encoding_mode="NONE", custom_mask=None,
        q_data_type=torch.float16, kv_data_type=None, fixed_split_size=None, disable_split_kv=False,
    ):  # fmt: skip
        check_ints(qo_indptr=qo_indptr, indptr=indptr, indices=indices, lengths=lengths)
        assert len(qo_indptr) == len(indptr) == len(lengths) + 1 > 1
        assert indptr[-1] == len(indices)
        pages = indptr.diff()
        self.kv_lens = (
            lengths if whole_lengths else ((pages - 1) * page_size + lengths) * (pages > 0)
        )
        assert (self.kv_lens <= pages * page_size).all(), "a length is past its pages"
        assert (self.kv_lens > (pages - 1) * page_size).all()
        self.qo_indptr, self.tables = qo_indptr, indices.split(pages.tolist())
        self.shapes = (num_qo_heads, head_dim), (page_size, num_kv_heads, head_dim_vo or head_dim)
        self.dtypes, self.scale = (q_data_type, kv_data_type or q_data_type), sm_scale
        self.causal, self.mask = causal, custom_mask
        self.options = {"window": window_left + 1 or None, "softcap": logits_soft_cap or None}
        if pos_encoding_mode == "ALIBI":
            self.options["alibi"] = alibi_slopes(num_qo_heads)

    def run(self, q, k, v, out=None, return_lse=True, **options):
        assert (q.shape[1:], v.shape[1:]) == self.shapes
        assert (q.dtype, k.dtype) == self.dtypes
        result = q.new_zeros(*q.shape[:2], v.shape[-1]) if out is None else out.zero_()
        lse, bits = torch.full(q.shape[:2], -torch.inf), self.mask
        options |= self.options
        rows = zip(pairwise(self.qo_indptr.tolist()), self.tables, self.kv_lens, strict=True)
        for (start, end), pages, kv_len in rows:
            q_indptr = torch.tensor([0, end - start])
            if bits is not None:
                size = (end - start) * kv_len
                options["mask"], bits = bits[:size].view(end - start, kv_len), bits[size:]
            if end - start > kv_len:  # The oracle takes no more queries in a row than keys.
                q_indptr = torch.arange(end - start + 1)
            if end > start and kv_len and options.get("mask", torch.ones(1)).any():
                count = len(q_indptr) - 1
                result[start:end], lse[start:end] = paged_attention(
                    q[start:end], k, v, pages.expand(count, -1), kv_len.expand(count), q_indptr,
                    self.scale, causal=self.causal, **options,
                )  # fmt: skip
        return (result, lse / math.log(2)) if return_lse else result


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, workspace, kv_layout="NHD", use_cuda_graph=False, backend="auto", **rest):
        self.layout = kv_layout
        backends.append(backend)

    def plan(self, *lists_and_sizes, **options):
        self.planned = Plan(*lists_and_sizes, **options)

    def run(self, q, cache, sinks=None, sm_scale=None, *, out=None, return_lse=False, **scales):
        k, v = as_nhd(cache, self.layout)
        out = q.new_empty(*q.shape[:2], v.shape[-1]) if out is None else out
        lse = torch.empty(q.shape[:2])
        kernels.append(lambda q, out: self.planned.run(q, k, v, out, sinks=sinks, **scales))
        launch(len(kernels) - 1, q, out, lse)
        return (out, lse) if return_lse else out


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def plan(self, indptr, *rest, q_len_per_req=1, **options):
        qo_indptr = torch.arange(len(indptr), dtype=torch.int32) * q_len_per_req
        super().plan(qo_indptr, indptr, *rest, causal=True, **options)


BatchAttentionWithAttentionSinkWrapper = BatchPrefillWithPagedKVCacheWrapper
BatchDecodeWithAttentionSinkWrapper = BatchDecodeWithPagedKVCacheWrapper


class BatchAttention:
    def __init__(self, kv_layout, device):
        self.layout = kv_layout

    def plan(self, *arguments, **options):
        *first, head_dim_vo, page_size = arguments
        self.planned = Plan(
            *first, page_size, whole_lengths=True, head_dim_vo=head_dim_vo, **options
        )

    def run(self, q, cache, logits_soft_cap, **options):
        return self.planned.run(q, *as_nhd(cache, self.layout), **options)


class BatchMLAPagedAttentionWrapper:
    def __init__(self, workspace, use_cuda_graph, backend):
        pass

    def plan(
        self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, num_heads, head_dim_ckv, head_dim_kpe,
        page_size, **options,
    ):  # fmt: skip
        self.planned = Plan(
            qo_indptr, kv_indptr, kv_indices, kv_len_arr, num_heads, 1, head_dim_ckv + head_dim_kpe,
            page_size, whole_lengths=True, head_dim_vo=head_dim_ckv, **options,
        )  # fmt: skip

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache, out, **options):
        q, k = torch.cat([q_nope, q_pe], -1), torch.cat([ckv_cache, kpe_cache], -1)
        return self.planned.run(q, k[:, :, None], ckv_cache[:, :, None], out)


def merge_states(v, s):
    lse = (s * math.log(2)).logsumexp(1)
    weights = (s * math.log(2) - lse[:, None]).exp()
    return (weights[..., None] * v).sum(1).to(v.dtype), lse / math.log(2)


class MultiLevelCascadeAttentionWrapper:
    def __init__(self, num_levels, workspace, kv_layout, use_cuda_graph):
        self.layout = kv_layout

    def plan(self, *arguments, causal, **options):
        *shared, last = zip(*arguments[:4], strict=True)
        self.levels = [Plan(*lists, *arguments[4:], **options) for lists in shared]
        self.levels.append(Plan(*last, *arguments[4:], causal=causal, **options))

    def run(self, q, cache):
        states = [level.run(q, *as_nhd(cache, self.layout)) for level in self.levels]
        return merge_states(*(torch.stack(each, 1) for each in zip(*states, strict=True)))[0]


class BlockSparseAttentionWrapper:
    def __init__(self, workspace, backend="auto"):
        backends.append(backend)

    def plan(
        self, indptr, indices, M, N, R, C, num_qo_heads, num_kv_heads, head_dim,
        o_data_type=torch.float16, **options,
    ):  # fmt: skip
        assert R == C == 1
        assert 0 <= indices.min() <= indices.max() < N
        self.sizes, self.out_dtype = (M, N), o_data_type
        self.planned = Plan(
            torch.arange(M + 1).int(), indptr, indices, torch.ones(M).int(),
            num_qo_heads, num_kv_heads, head_dim, C, **options,
        )  # fmt: skip

    def run(self, q, k, v, out, return_lse=False):
        assert (len(q), len(k)) == self.sizes
        assert out.dtype == self.out_dtype
        return self.planned.run(q, k[:, None], v[:, None], out, return_lse)


class BatchPODWithPagedKVCacheWrapper:
    def __init__(self, workspace, kv_layout="NHD"):
        self.layout = kv_layout

    def plan(self, *arguments, **options):
        assert "logits_soft_cap" not in options
        assert (arguments[4].diff() == 1).all()
        self.sides = [Plan(*arguments[i : i + 4], *arguments[8:], **options) for i in (0, 4)]

    def run(self, q_p, cache_p, q_d, cache_d, *, causal_p=False, return_lse=False):
        self.sides[0].causal = causal_p
        assert [side.qo_indptr[-1] for side in self.sides] == [len(q_p), len(q_d)]
        calls = zip(self.sides, (q_p, q_d), (cache_p, cache_d), strict=True)
        states = [side.run(q, *as_nhd(cache, self.layout)) for side, q, cache in calls]
        outs, lses = zip(*states, strict=True)
        return (outs, lses) if return_lse else outs


def append_paged_kv_cache(k, v, rows, positions, cache, indices, indptr, last_page_len, layout):
    check_ints(rows=rows, positions=positions, indices=indices, indptr=indptr)
    for half, new in zip(as_nhd(cache, layout), (k, v), strict=True):
        size = half.shape[1]
        half[indices[indptr[rows] + positions // size], positions % size] = new


def append_paged_mla_kv_cache(ckv, kpe, rows, positions, ckv_cache, kpe_cache, *table):
    append_paged_kv_cache(ckv, kpe, rows, positions, (ckv_cache, kpe_cache), *table, "NHD")


def rotated(vectors, cos_sin, positions, is_neox):
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    half, result = cos.shape[-1], vectors.float().clone()
    pairs = torch.arange(2 * half)
    first, second = pairs.view(2, half) if is_neox else pairs.view(half, 2).T
    x, y = result[..., first], result[..., second]
    result[..., first], result[..., second] = x * cos - y * sin, y * cos + x * sin
    return result


def apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    return [
        rotated(each.view(len(each), -1, head_size), cos_sin_cache, positions, is_neox)
        .flatten(1)
        .to(each.dtype)
        for each in (query, key)
    ]


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope, k_rope, q_nope, k_nope, v, cos_sin_cache, pos_ids, paged_kv_cache, kv_indices,
    kv_indptr, batch_indices, positions, is_neox=True, quantize_dtype=torch.float8_e4m3fn,
    quant_scale_kv=1.0, page_size=16, kv_layout="NHD", enable_pdl=False,
):  # fmt: skip
    def quantized(values, scale=1.0):
        largest = torch.finfo(quantize_dtype).max
        return (values.float() * scale).clamp(-largest, largest).to(quantize_dtype)

    assert cos_sin_cache.shape[1] == q_rope.shape[2] == k_rope.shape[2]
    assert as_nhd(paged_kv_cache, kv_layout)[0].shape[1] == page_size
    q, k = (rotated(each, cos_sin_cache, pos_ids, is_neox) for each in (q_rope, k_rope))
    k = k if k_nope is None else torch.cat([k, k_nope], -1)
    append_paged_kv_cache(
        quantized(k, quant_scale_kv), quantized(v, quant_scale_kv), batch_indices, positions,
        paged_kv_cache, kv_indices, kv_indptr, None, kv_layout,
    )  # fmt: skip
    return quantized(q), quantized(q[..., :0] if q_nope is None else q_nope)


rope = SimpleNamespace(
    rope_quantize_fp8_append_paged_kv_cache=rope_quantize_fp8_append_paged_kv_cache
)
utils = SimpleNamespace(get_alibi_slopes=lambda heads: torch.tensor(alibi_slopes(heads)))
