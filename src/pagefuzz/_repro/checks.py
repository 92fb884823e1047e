"""For each check, what the script notes after a step and how it judges that afterwards.

An error, a crash and a hang need neither: they end the script by themselves.
"""

REFERENCE = '''
def reference(layer, q, k, v$options):
    """One head in float64, and the error that rounding allows. `q` is the last of the tokens."""
    unit, tiny = torch.finfo(q.dtype).eps / 2, torch.finfo(q.dtype).tiny  %if output
    k, v = rounded(layer, "k", k), rounded(layer, "v", v)  %if fp8
    q, k, v = (x.cpu().double() for x in (q, k, v))
    %if not one_mask
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance < 0) & layer.causal  %if non_causal
    hidden = distance < 0  %if not non_causal
    hidden |= distance >= (layer.window or len(k))  %if windows
    %end
    hidden = ~visible[:, -len(k) :].cpu()  %if one_mask
    hidden = hidden if visible is None else ~visible[:, -len(k) :].cpu()  %if step_masks
    logits = layer.scale * q @ k.T
    largest = (layer.scale * q.abs() @ k.abs().T).masked_fill(hidden, 0).amax(1, keepdim=True)
    roundings = 2 * layer.head_dim**0.5 + layer.head_dim / 2
    delta = (roundings * 2**-24$logit_error) * largest  # the error of a logit
    %if softcaps
    if layer.softcap:
        logits = layer.softcap * torch.tanh(logits / layer.softcap)
        delta += $tanh_error * logits.abs().masked_fill(hidden, 0).amax(1, keepdim=True)
    %end
    %if slopes
    logits -= slope * distance.abs().double()
    delta += 4 * 2**-24 * slope * kv_len
    %end
    logits = logits.masked_fill(hidden, -torch.inf)
    %if lse
    return logits.logsumexp(1, keepdim=True), $lse_slack + 2 * delta
    %else
    lse = logits.logsumexp(1, keepdim=True)
    lse = lse.logaddexp(torch.full_like(lse, sink))  %if sinks
    p = (logits - lse).exp()
    out = p @ v
    bound = (4 * unit + (~hidden).sum(1, keepdim=True) * 2**-24) * (p @ v.abs())
    bound += 2 * p.clamp(max=unit * tiny) @ v.abs() + 4 * unit * tiny + 2**-20 * (lse * out).abs()
    bound += 4 * unit * tiny * max(0, layer.v_scale - 1) * bool(layer.cache_dtype)  %if large_scales
    return out, bound + delta * (p @ v**2 - out**2).clamp(min=0).sqrt()
    %end
'''

_ANSWERS = """
def check(case, number, step, inputs, kv, got):
    for layer, row in product(case.layers, range(len(step.q_lens))):
        %if padding
        if step.requests[row] is None:  # padding, which may return anything
            continue
        %end
        %if lse
        if layer.id not in got:
            continue
        %if sinks
        if layer.sinks:  # libraries disagree on whether the LSE includes the sink
            continue
        %end
        %if alibi
        if layer.alibi:  # libraries disagree on where the bias is zero
            continue
        %end
        %end
        size, (start, end) = case.pools[layer.pool].page_size, inputs["q_indptr"][row : row + 2]
        keys = torch.arange(step.kv_lens[row], device=DEVICE)
        keys = keys[-(step.q_lens[row] - 1 + (layer.window or len(keys))) :]  %if windows
        slots = inputs["page_table", layer.pool][row, keys // size] * size + keys % size
        %if masks
        visible = None
        if step.masks is not None:
            visible = inputs["mask", layer.id][start:end, : step.kv_lens[row]]
        %end
        for head in range(layer.q_heads):
            k, v = (half[slots, head // layer.group] for half in kv[layer.id])
            sink = layer.sinks[head] if layer.sinks else -torch.inf  %if sink_logits
            slope, kv_len = layer.alibi[head] if layer.alibi else 0, step.kv_lens[row]  %if slopes
            right, bound = reference(layer, inputs["q", layer.id][start:end, head], k, v$options)
            found = got[layer.id][start:end, head].cpu()  %if output
            found = got[layer.id][start:end, head, None].cpu()  %if lse
            excess = ((found - right).abs() / bound).nan_to_num(nan=torch.inf)
            at = divmod(int(excess.argmax()), excess.shape[1])
            if excess[at] > 1:
                where = f"step {number}, layer {layer.id}, row {row}, query {at[0]}, head {head}"
                values = f"{found[at]:.6g}, not {right[at]:.6g} +- {bound[at]:.2g}"
                sys.exit(f"FAILED $check: {where} is {values}")
"""

_CACHE = """
def check(case, number, kv, got):
    for layer in case.layers:
        pool = case.pools[layer.pool]  %if scratch_page
        for name, found, right in zip("KV", got[layer.id], kv[layer.id]):
            right = quantized(layer, name.lower(), right)  %if fp8
            wrong = found.view($bits) != right.view(found.shape).view($bits)
            wrong[pool.scratch_page] = False  # padding may be written there  %if scratch_page
            for page, slot in wrong.flatten(2).any(2).nonzero().tolist():
                where = f"step {number}, layer {layer.id}, slot {slot} of page {page}"
                sys.exit(f"FAILED cache: {name} is wrong after {where}")
"""

_INPUTS = """
def check(case, number, inputs, got):
    for name, tensor in inputs.items():
        same = (got[name] == tensor) | (got[name].isnan() & tensor.isnan())
        if name[0] != "out" and not same.all():
            where = (~same).nonzero()[0].tolist()
            sys.exit(f"FAILED inputs: step {number} changed {name} at {where}")
"""

_GUARDS = """
def check(case, number, damaged):
    for name, count in damaged.items():
        if count:
            sys.exit(f"FAILED guards: step {number} wrote {int(count)} elements next to {name[0]}")
"""

OVERRUNS = '''
class Canaries(TorchDispatchMode):
    """Puts canaries behind each tensor that is allocated, also inside a library's operators."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            keys = torch.DispatchKeySet(getattr(torch.DispatchKey, DEVICE.type.upper()))
            with self:
                result = op.redispatch(keys, *args, **kwargs or {})
            if isinstance(result, list):  # which may hold no undefined tensor
                result = [torch.empty(0) if x is None else x for x in result]
            return result
        new = op(*args, **kwargs or {})
        if any(word in op.name() for word in ("empty", "zeros", "full")) and new.numel():
            storage, size = new.untyped_storage(), new.untyped_storage().nbytes()
            storage.resize_(size + 2**20)
            canaries = new.new_empty(0, dtype=torch.uint8).set_(storage)[size:]
            self.guarded.append((new.dtype, list(new.shape), canaries.fill_(0xA5)))
        return new


def watched(function):
    def call(*arguments):
        with Canaries() as mode:
            mode.guarded = []
            function(*arguments)
        for dtype, shape, canaries in mode.guarded:
            if (canaries != 0xA5).any():
                sys.exit(f"FAILED guards: it wrote past the end of its own {dtype} {shape} tensor")

    return call
'''

JUDGES = {
    "output": _ANSWERS,
    "lse": _ANSWERS,
    "cache": _CACHE,
    "inputs": _INPUTS,
    "guards": _GUARDS,
}

OBSERVATIONS = {
    "output": [
        'outs = {layer.id: given["out", layer.id].clone() for layer in case.layers}',
        "results.append((step, inputs, kv, outs))",
    ],
    "lse": [
        "lses = {key: lse.clone() for key, lse in lses.items() if lse is not None}",
        "results.append((step, inputs, kv, lses))",
    ],
    "cache": [
        "copies = {key: [half.clone() for half in halves] for key, halves in cache.items()}",
        "results.append((kv, copies))",
    ],
    "inputs": [
        "results.append((inputs, {name: tensor.clone() for name, tensor in given.items()}))",
    ],
    "guards": [
        "# With the tensors erased, each buffer must hold nothing but its canary.",
        "canary = lambda tensor: $canary if tensor.is_floating_point() else 1",
        "for tensor in [*given.values(), *(half for halves in cache.values() for half in halves)]:",
        "    tensor.fill_(canary(tensor))",
        "results.append([{name: (x$widened != canary(x)).sum() for name, x in buffers.items()}])",
    ],
}
