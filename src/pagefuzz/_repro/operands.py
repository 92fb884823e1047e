"""Helpers that both drivers have if a case has an FP8 cache or masks."""

FP8 = '''
def quantized(layer, kind, x):
    """K or V as the layer's cache holds it."""
    %if mixed_caches
    if not layer.cache_dtype:
        return x
    %end
    dtype, scale = getattr(torch, layer.cache_dtype), getattr(layer, kind + "_scale")
    return (x.float() / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def rounded(layer, kind, x):
    """What K or V stands for once it is in the cache, in float64."""
    %if mixed_caches
    if not layer.cache_dtype:
        return x.double()
    %end
    return quantized(layer, kind, x).double() * getattr(layer, kind + "_scale")
'''

MASKS = '''
def mask_of(layer, q_lens, kv_lens, masks, shape):
    """All that each query sees. `masks` gives a row one line a query, over its last keys."""
    mask = torch.zeros(shape, dtype=torch.bool)
    for row, (end, q_len, kv_len) in enumerate(zip(accumulate(q_lens), q_lens, kv_lens)):
        %if padding
        if not kv_len:
            continue
        %end
        context, positions = kv_len - q_len, torch.arange(kv_len)
        seen = positions <= positions[context:, None]
        seen |= not layer.causal  %if non_causal
        if row in masks:
            lines = [line.rjust(kv_len, "1") for line in masks[row]]
            seen = torch.tensor([[digit == "1" for digit in line] for line in lines])
            %if windows
            positions[context:] = context + seen[:, context:].tril(-1).sum(1)  # a tree's depths
            %end
        seen &= positions > positions[context:, None] - (layer.window or kv_len)  %if windows
        mask[end - q_len : end, :kv_len] = seen
    return mask.to(DEVICE)
'''
