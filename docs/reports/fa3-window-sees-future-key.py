"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# fa3 0.35.0: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# What it did: row 0, query 0, head 1 saw position 193, which the causal mask hides.
# It passes without any one of: several queries in a row; a window; grouped heads; a head size other
# than 64.

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(3, 2, 160, **like)
k_cache = torch.randn(14, 16, 1, 160, **like)  # [page, slot, head, channel]
v_cache = torch.randn(14, 16, 1, 160, **like)
out = torch.full([3, 2, 160], torch.nan, **like)
q[0, 1] = 0.74 * k_cache[13, 1, 0]  # gives that key nearly all the weight

result, _ = flash_attn_varlen_func(
    q, k_cache, v_cache, max_seqlen_q=3, cu_seqlens_q=torch.tensor([0, 3], **i32), max_seqlen_k=195,
    seqused_k=torch.tensor([195], **i32), softmax_scale=0.07905694150420949, causal=True,
    window_size=(190, -1), block_table=torch.tensor([[*range(1, 14)]], **i32),
    return_softmax_lse=True, out=out, fa_version=3,
)
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [*range(1, 14)]
k, v = (x[pages].cpu().double().flatten(0, 1)[:195].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.07905694150420949 * q.cpu().double().transpose(0, 1) @ k.mT
i, j = torch.arange(192, 195)[:, None], torch.arange(195)  # positions of queries and keys
logits[:, (j > i) | (j <= i - 191)] = -torch.inf
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.0023:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
