"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# fa3 0.35.0: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# What it did: row 0, query 64, head 2 did not see position 128, the first of page 2.
# It passes without any one of: several queries in a row; grouped heads.

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(65, 3, 64, **like)
k_cache = torch.randn(3, 128, 1, 64, **like)  # [page, slot, head, channel]
v_cache = torch.randn(3, 128, 1, 128, **like)
out = torch.full([65, 3, 128], torch.nan, **like)

result, _ = flash_attn_varlen_func(
    q, k_cache, v_cache, max_seqlen_q=65, cu_seqlens_q=torch.tensor([0, 65], **i32),
    max_seqlen_k=129, seqused_k=torch.tensor([129], **i32), softmax_scale=0.125, causal=True,
    window_size=(-1, -1), block_table=torch.tensor([[1, 2]], **i32), return_softmax_lse=True,
    out=out, fa_version=3,
)
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1, 2]
k, v = (x[pages].cpu().double().flatten(0, 1)[:129].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.125 * q.cpu().double().transpose(0, 1) @ k.mT
i, j = torch.arange(64, 129)[:, None], torch.arange(129)  # positions of queries and keys
logits[:, (j > i)] = -torch.inf
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.0033:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
