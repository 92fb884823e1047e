"""The script's driver, which serves any case to an adapter as an engine would."""

from pagefuzz._repro.modules import Import

IMPORTS = {
    **{name: Import(name) for name in ("base64", "faulthandler", "io", "lzma", "sys", "torch")},
    "namedtuple": Import("collections", "namedtuple"),
    "suppress": Import("contextlib", "suppress"),
    "make_dataclass": Import("dataclasses", "make_dataclass"),
    "lru_cache": Import("functools", "lru_cache"),
    "partial": Import("functools", "partial"),
    "accumulate": Import("itertools", "accumulate"),
    "product": Import("itertools", "product"),
    "TorchDispatchMode": Import("torch.utils._python_dispatch", "TorchDispatchMode"),
}
GLOBALS = (
    "CASE Canaries DEVICE EARLIER FOUND KVCache "
    "batch_of capture case check declared ints mask_of prepare quantized reference rounded run "
    "struct struct_type watched"
)

PRELUDE = """
DEVICE = torch.device("$device")
torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
KVCache = namedtuple("KVCache", "k v")  %if class or KVCache
%if dataclasses
struct_type = lru_cache(partial(make_dataclass, "struct", frozen=True))


def struct(**fields):
    return struct_type(tuple(sorted(fields)))(**fields)

%end
%if declared

def declared(**what_it_takes):
    return lambda function: function
%end
"""

CUDA_CAPTURE = '''
def capture(work):
    """Warms `work` up and captures it. A replay returns the captured call's result, refilled."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    torch.cuda.synchronize()

    def replay():
        graph.replay()
        return result

    return replay
'''

RUN = '''
@torch.no_grad()
def run(case):
    steps = list(prepare(case))
    cache = {}
    buffers = {}  %if buffers
    graphs = {}  %if graphs
    for layer in case.layers:
        %if readers
        if layer.shares_cache is not None:
            cache[layer.id] = cache[layer.shares_cache]
            continue
        %end
        pool = case.pools[layer.pool]
        shape = (pool.pages, pool.page_size, layer.kv_heads)
        dtype = getattr(torch, layer.cache_dtype) if layer.cache_dtype else case.dtype  %if fp8
        %if strided
        memory = torch.full([layer.memory], $canary, dtype=$cache_dtype, device=DEVICE)
        buffers["the cache", layer.id] = memory  %if guards
        k = memory.as_strided((*shape, layer.head_dim), layer.k_strides, layer.k_offset)
        v = memory.as_strided((*shape, layer.value_dim), layer.v_strides, layer.v_offset)
        %else
        k = torch.zeros(*shape, layer.head_dim, dtype=$cache_dtype, device=DEVICE)
        v = torch.zeros(*shape, layer.value_dim, dtype=$cache_dtype, device=DEVICE)
        v = k[..., : layer.value_dim] if layer.latent else v  %if latent
        %end
        cache[layer.id] = KVCache(k, v)  %if class
        cache[layer.id] = k, v  %if not class
    %if class
    layers = tuple(sorted([*case.layers, *case.cacheless], key=lambda x: x.id))  %if cacheless
    model = struct(
        dtype=case.dtype, device=DEVICE, pools=tuple(case.pools), knobs=case.knobs,
        layers=layers,  %if cacheless
        layers=tuple(case.layers),  %if not cacheless
    )
    adapter = $adapter(model, cache, case.limits)
    %end
    %if sinks_argument
    sinks = {x.id: x.sinks and torch.tensor(x.sinks, device=DEVICE) for x in case.layers}
    %end
    %if alibi_argument
    slopes = {x.id: x.alibi and torch.tensor(x.alibi, device=DEVICE) for x in case.layers}
    %end
    %if buffers

    def place(step, name, tensor):
        """Copies a tensor to the address that it has in every step with the same `buffers`."""
        if (name, step.buffers) not in buffers:
            size = case.capacity or tensor.numel()  %if shared
            size = tensor.numel()  %if not shared
            buffers[name, step.buffers] = tensor.new_empty(512 + size + 512)
        memory = buffers[name, step.buffers].fill_($canary if tensor.is_floating_point() else 1)
        return memory[512 : 512 + tensor.numel()].view(tensor.shape).copy_(tensor)
    %end

    def forward(step, given):
        lses = {}
        for layer in case.layers:
            q, out = given["q", layer.id], given["out", layer.id]
            %if class
            %if writes
            if layer.shares_cache is None:  %if readers
                adapter.write(layer, given["k", layer.id], given["v", layer.id])  %if readers
            adapter.write(layer, given["k", layer.id], given["v", layer.id])  %if not readers
            %end
            result = adapter.attend(layer, q, out)
            %else
            result = $call
            %end
            result, lse = result if isinstance(result, (tuple, list)) else (result, None)
            if result is not None and result is not out:
                out.copy_(result)
            lses[layer.id] = None if lse is None else lse.clone()
        return lses

    faulthandler.dump_traceback_later($timeout, exit=True)  %if hang
    results = []  %if output or lse or cache or inputs or guards
    for step, inputs, before, kv in steps:  %if writes
    for step, inputs, kv in steps:  %if not writes
        for layer in case.layers:
            %if fp8
            for kind, half, right in zip("kv", cache[layer.id], $contents[layer.id]):
                half.copy_(quantized(layer, kind, right).view(half.shape))
            %else
            for half, right in zip(cache[layer.id], $contents[layer.id]):
                half.copy_(right.view(half.shape))
            %end
        %if lag
        if case.overlap:
            torch.cuda._sleep(100_000_000)  # the device is busy, so the host runs ahead of it
        %end
        given = {name: place(step, name, tensor) for name, tensor in inputs.items()}  %if buffers
        given = {name: tensor.clone() for name, tensor in inputs.items()}  %if not buffers
        %if fused
        for layer in case.layers if case.fused_qkv else ():
            parts = [inputs[kind, layer.id] for kind in "qkv"]
            fused = torch.cat([part.flatten(1) for part in parts], dim=1)
            fused = given["qkv", layer.id] = place(step, ("qkv", layer.id), fused)  %if buffers
            views = fused.split([part[0].numel() for part in parts], dim=1)
            for kind, view, part in zip("qkv", views, parts):
                given[kind, layer.id].fill_($canary)  %if guards
                given[kind, layer.id] = view.view(part.shape)
        %end
        adapter.plan(batch_of(case, step, given))  %if class
        %if graphs
        if step.bucket and step.bucket not in graphs:
            forward(step, given)  %if not cuda
            graphs[step.bucket] = $capture(lambda: forward(step, given))
            %if guards
            for tensor in given.values():
                tensor.fill_($canary if tensor.is_floating_point() else 1)
            %end
            continue
        ${lses}graphs[step.bucket]() if step.bucket else $eager(step, given)
        %else
        ${lses}$eager(step, given)
        %end
        $observe
        %if cuda
        if not case.overlap:  %if lag
            torch.cuda.synchronize()  %if lag
        torch.cuda.synchronize()  %if not lag
        %end
    torch.cuda.synchronize()  %if lag
    faulthandler.cancel_dump_traceback_later()  %if hang
    %if output or lse or cache or inputs or guards
    for number, result in enumerate(results):
        check(case, number, *result)
    %end
'''

BATCH = """
def batch_of(case, step, given):
    pools = range(len(case.pools))
    %if host_rows
    rows = []
    for row, (request, q_len, kv_len) in enumerate(zip(step.requests, step.q_lens, step.kv_lens)):
        counts = [-(-kv_len // pool.page_size) for pool in case.pools]
        pages = tuple(tuple(table[row][:count]) for table, count in zip(step.page_tables, counts))
        fields = {"q_len": q_len, "kv_len": kv_len}
        %if row_masks
        fields["mask"] = (step.masks or {}).get(row)  %if masks
        fields["mask"] = None  %if not masks
        %end
        rows.append(struct(request=request, is_padding=request is None, pages=pages, **fields))
    %end
    return struct(
        rows=tuple(rows),  %if host_rows
        bucket=step.bucket,  %if graphs
        bucket=None,  %if not graphs
        max_q_len=step.max_q_len,  %if max_q_len
        max_kv_len=step.max_kv_len,  %if max_kv_len
        q_indptr=given["q_indptr"],
        kv_lens=given["kv_lens"],
        page_tables=tuple(given["page_table", pool] for pool in pools),
        block_tables=tuple(given["block_table", pool] for pool in pools),  %if block_tables
        slots=tuple(given["slots", pool] for pool in pools),  %if appends
        %if batch_masks
        %if masks
        masks={x.id: given["mask", x.id] for x in case.layers if step.masks is not None},
        %else
        masks={},
        %end
        %end
    )
"""

MAIN = """
if __name__ == "__main__":
    %if history
    for case in EARLIER:  # the failure needs what these leave behind in the process
        with suppress(Exception, SystemExit):
            run(case)
    %end
    %if intermittent or lag
    for _ in range($runs):  # it may not fail every time
        run($case)
    %else
    run($case)
    %end
    print("passed")
"""

# What a function adapter is passed, by the name of its argument.
ARGUMENTS = {
    "q": "q",
    "k_cache": "cache[layer.id][0]",
    "v_cache": "cache[layer.id][1]",
    "page_table": 'given["page_table", layer.pool]',
    "kv_lens": 'given["kv_lens"]',
    "q_indptr": 'given["q_indptr"]',
    "scale": "layer.scale",
    "max_q_len": "step.max_q_len",
    "max_kv_len": "step.max_kv_len",
    "out": "out",
    "window": "layer.window",
    "causal": "layer.causal",
    "softcap": "layer.softcap",
    "sinks": "sinks[layer.id]",
    "alibi": "slopes[layer.id]",
    "mask": 'given.get(("mask", layer.id))',
    "k_scale": "layer.k_scale",
    "v_scale": "layer.v_scale",
}
