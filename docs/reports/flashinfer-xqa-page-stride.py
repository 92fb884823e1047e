"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-xqa 0.7.8: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# What it did: row 0, head 2 read the cache as if it were contiguous.
# It passes without a strided cache.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 4, 128, **like)
memory = torch.randn(20736, **like)  # padded K and V, NHD
k_cache = memory.as_strided((2, 16, 1, 128), (2112, 128, 128, 1), 4096)  # [page, slot, head, channel]
v_cache = memory.as_strided((2, 16, 1, 128), (2112, 128, 128, 1), 12416)
out = torch.full([1, 4, 128], torch.nan, **like)

result = flashinfer.decode.xqa_batch_decode_with_kv_cache(
    q, (k_cache, v_cache),
    workspace_buffer=torch.zeros([536870912], dtype=torch.uint8, device='cuda'),
    block_tables=torch.tensor([[1]], **i32),
    seq_lens=torch.tensor([1], dtype=torch.uint32, device='cuda'), max_seq_len=1,
    bmm1_scale=0.08838834764831845, out=out, enable_pdl=False,
)
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:1].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.08838834764831845 * q.cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.048:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.6g}, expected {expected[at]:.6g}")
print("passed")
