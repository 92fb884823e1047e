"""A shorter driver without loops, for the usual shrunk case: one eager call of one layer."""

from collections.abc import Collection
from typing import Any

from pagefuzz._repro.literals import Call

_BEYOND_IT = "history steps layers buffers fused lag exact block_tables inputs"

RUN = """
@torch.no_grad()
def run($fields):
    generator = torch.Generator(DEVICE).manual_seed($seed)
    draw = partial(torch.randn, generator=generator, dtype=dtype, device=DEVICE)
    ints = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    size, q_indptr = pool.page_size, [0, *accumulate(q_lens)]
    q = draw(sum(q_lens), layer.q_heads, layer.head_dim)
    k = draw(pool.pages * size, layer.kv_heads, layer.head_dim)  # slot: page * size + offset
    v = draw(pool.pages * size, layer.kv_heads, layer.value_dim)
    %if spiky
    v = (v == v.amax(-1, keepdim=True)) + v / 1024  # so that the output counts the tokens seen
    %end
    q, v = q * $q_gain, v * $v_gain  %if scaled
    k[..., : layer.value_dim] = v  %if latent_values
    q[..., 0], k[..., 0] = layer.anchor.q, layer.anchor.k  # shifts every logit  %if shifted
    %if nans
    for start, stop in nan_slots:
        k[start:stop] = v[start:stop] = torch.nan
    %end
    %if aims
    for (token, head), logits in aims.items():  # random queries would average one wrong key away
        aimed = list(logits), head // layer.group$channels
        k[aimed] = 4 * k[aimed].sign()  # larger than all other keys, which then weigh little
        wanted = torch.tensor(list(logits.values())).double() / layer.scale
        q[token, head$channels] = k[aimed].cpu().double().pinverse() @ wanted
    %end
    v = k[..., : layer.value_dim]  # a latent cache holds V as the first channels of K  %if latent
    %if fp8
    k, v = rounded(layer, "k", k).to(dtype), rounded(layer, "v", v).to(dtype)
    stored_k, stored_v = quantized(layer, "k", k), quantized(layer, "v", v)
    %end
    %if strided
    memory = torch.zeros(layer.memory, dtype=dtype, device=DEVICE)  %if not fp8
    memory = stored_k.new_zeros(layer.memory)  %if fp8
    paged_k, paged_v = ${stored}k.unflatten(0, (-1, size)), ${stored}v.unflatten(0, (-1, size))
    k_cache = memory.as_strided(paged_k.shape, layer.k_strides, layer.k_offset).copy_(paged_k)
    v_cache = memory.as_strided(paged_v.shape, layer.v_strides, layer.v_offset).copy_(paged_v)
    %else
    k_cache, v_cache = (half.unflatten(0, (-1, size)).clone() for half in (${stored}k, ${stored}v))
    v_cache = k_cache[..., : layer.value_dim]  %if latent
    %end
    %if writes
    slots = ints(new_slots)  # -1 for padding
    new_k, new_v = k[slots].nan_to_num(), v[slots].nan_to_num()  %if nans
    new_k, new_v = k[slots], v[slots]  %if not nans
    for half in $halves:  # the adapter must put the new tokens there itself
        half[slots[slots >= 0] // size, slots[slots >= 0] % size] *= -1  %if not fp8
        half.view(torch.uint8)[slots[slots >= 0] // size, slots[slots >= 0] % size] ^= 128  %if fp8
    %end
    mask = mask_of(layer, q_lens, kv_lens, masks, (len(q), max(kv_lens)))  %if masks
    out = q.new_full((len(q), layer.q_heads, layer.value_dim), torch.nan)
    faulthandler.dump_traceback_later($timeout, exit=True)  %if hang
    %if class
    %if host_rows
    rows = []
    for request, q_len, kv_len, entries in zip(requests, q_lens, kv_lens, page_table):
        row = {"q_len": q_len, "kv_len": kv_len, "pages": (tuple(entries[: -(-kv_len // size)]),)}
        %if row_masks
        row["mask"] = masks.get(len(rows))  %if masks
        row["mask"] = None  %if not masks
        %end
        rows.append(struct(request=request, is_padding=request is None, **row))
    %end
    model = struct(dtype=dtype, device=DEVICE, layers=(layer,), pools=(pool,), knobs=knobs)
    adapter = $adapter(model, {layer.id: KVCache(k_cache, v_cache)}, $limits)
    batch = $batch
    adapter.plan(batch)
    adapter.write(layer, new_k, new_v)  %if writes
    result = adapter.attend(layer, q.clone(), out)
    %else
    result = $call
    %end
    %if output or lse
    result, lse = result if isinstance(result, (tuple, list)) else (result, None)
    got = (out if result is None else result).cpu()  %if output
    got = lse[..., None].cpu()  %if lse
    for row, head in product(range(len(q_lens)), range(layer.q_heads)):
        %if padding
        if requests[row] is None:  # padding, which may return anything
            continue
        %end
        seen = [page * size + n for page in page_table[row] for n in range(size)][: kv_lens[row]]
        seen = seen[-(q_lens[row] - 1 + layer.window) :]  %if windows
        tokens, keys = slice(*q_indptr[row : row + 2]), (seen, head // layer.group)
        sink = layer.sinks[head]  %if sink_logits
        slope, kv_len = layer.alibi[head], kv_lens[row]  %if slopes
        visible = mask[tokens, : kv_lens[row]]  %if masks
        right, bound = reference(layer, q[tokens, head], k[keys], v[keys]$options)
        excess = ((got[tokens, head] - right).abs() / bound).nan_to_num(nan=torch.inf)
        at = divmod(int(excess.argmax()), excess.shape[1])
        if excess[at] > 1:
            values = f"{got[tokens, head][at]:.6g}, not {right[at]:.6g} +- {bound[at]:.2g}"
            sys.exit(f"FAILED $check: row {row}, query {at[0]}, head {head} is {values}")
    %else
    torch.cuda.synchronize()  %if cuda
    %end
    faulthandler.cancel_dump_traceback_later()  %if hang
    %if cache
    for name, found, right in (("K", k_cache, ${stored}k), ("V", v_cache, ${stored}v)):
        wrong = found.view($bits) != right.view(found.shape).view($bits)
        wrong[pool.scratch_page] = False  # padding may be written there  %if scratch_page
        for page, slot in wrong.flatten(2).any(2).nonzero().tolist():
            sys.exit(f"FAILED cache: {name} is wrong in slot {slot} of page {page}")
    %end
"""

# What an adapter is passed, by the name of a function's argument or of a batch's field.
ARGUMENTS = {
    "q": "q.clone()",
    "k_cache": "k_cache",
    "v_cache": "v_cache",
    "page_table": "ints(page_table)",
    "kv_lens": "ints(kv_lens)",
    "q_indptr": "ints(q_indptr)",
    "scale": "layer.scale",
    "max_q_len": "max(q_lens)",
    "max_kv_len": "max(kv_lens)",
    "out": "out",
    "window": "layer.window",
    "causal": "layer.causal",
    "softcap": "layer.softcap",
    "sinks": "layer.sinks and torch.tensor(layer.sinks, device=DEVICE)",
    "alibi": "layer.alibi and torch.tensor(layer.alibi, device=DEVICE)",
    "mask": "None",
    "k_scale": "layer.k_scale",
    "v_scale": "layer.v_scale",
}
BATCH_FIELDS = {
    "rows": "tuple(rows)",
    "bucket": "None",
    "page_tables": "(ints(page_table),)",
    "slots": "(ints(new_slots),)",
    **{name: ARGUMENTS[name] for name in ("max_q_len", "max_kv_len", "q_indptr", "kv_lens")},
    "masks": "{}",
}
# What takes their place in a case with masks.
MASKED = {"mask": "mask.clone()", "masks": "{layer.id: mask.clone()}"}


def suffices(flags: Collection[str]) -> bool:
    return not any(flag in flags for flag in _BEYOND_IT.split())


def flattened(case: Call, read_limits: bool) -> Call:
    """The case's only pool, layer and step, in place of lists of one."""
    fields: dict[str, Any] = dict(case.fields)
    (pool,), (layer,), (step,) = (fields.pop(name) for name in ("pools", "layers", "steps"))
    dropped = {"max_q_len", "max_kv_len", "nan_padding", *["limits"] * (not read_limits)}
    fields |= {"pool": pool, "layer": layer, **step.fields}
    fields["page_table"] = fields.pop("page_tables")[0]
    for name in sorted(fields.keys() & {"new_slots", "nan_slots"}):
        fields[name] = fields[name][0]
    if "aims" in fields:
        (fields["aims"],) = fields.pop("aims").values()
    return Call("dict", {name: value for name, value in fields.items() if name not in dropped})
