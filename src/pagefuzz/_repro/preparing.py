"""The part of the driver that makes every step's tensors, before the backend runs."""

PREPARE = '''
def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def prepare(case):
    """Yields each step with its inputs and each layer's right K and V, as [slots, heads, dim]."""
    generator = torch.Generator(DEVICE).manual_seed($seed)
    %if exact
    stored = io.BytesIO(lzma.decompress(base64.b85decode(case.tensors)))
    %end

    def draw(kind, layer, count):
        heads = layer.q_heads if kind == "q" else layer.kv_heads
        shape = (count, heads, layer.value_dim if kind == "v" else layer.head_dim)
        %if shaped or fp8
        x = torch.randn(shape, generator=generator, dtype=case.dtype, device=DEVICE)
        %if spiky
        if kind == "v":  # one large channel a token, so that the output counts the tokens seen
            x = (x == x.amax(-1, keepdim=True)) + x / 1024
        %end
        %if shifted
        if kind != "v" and layer.anchor:  # channel 0 adds $shift to every logit
            x[..., 0] = getattr(layer.anchor, kind)
        %end
        %if scaled
        x[..., kind != "v" and bool(layer.anchor) :] *= $gains[kind]  %if shifted
        x *= $gains[kind]  %if not shifted
        %end
        %if latent_values
        if kind == "k" and layer.latent:
            x[..., 1 : layer.value_dim] = draw("v", layer, count)[..., 1:]
        %end
        return x if kind == "q" else rounded(layer, kind, x).to(x.dtype)  %if fp8
        return x  %if not fp8
        %else
        return torch.randn(shape, generator=generator, dtype=case.dtype, device=DEVICE)
        %end

    %if exact
    def read(kind, layer, count):
        x = draw(kind, layer, count)
        if count:
            x.view(-1).copy_(torch.frombuffer(bytearray(stored.read(x.nbytes)), dtype=x.dtype))
        return x

    %end
    kv = {}
    for layer in case.layers:
        pool = case.pools[layer.pool]
        kv[layer.id] = [draw(kind, layer, pool.pages * pool.page_size) for kind in "kv"]
    for step in case.steps:
        inputs = {"q_indptr": ints([0, *accumulate(step.q_lens)]), "kv_lens": ints(step.kv_lens)}
        tokens = step.bucket.tokens if step.bucket else sum(step.q_lens)  %if graphs
        tokens = sum(step.q_lens)  %if not graphs
        kv = {key: [half.clone() for half in halves] for key, halves in kv.items()}  %if steps
        before = {}  %if writes
        for layer in case.layers:
            inputs["page_table", layer.pool] = ints(step.page_tables[layer.pool])
            %if block_tables
            span = case.pools[layer.pool].pages_per_block
            blocks = inputs["page_table", layer.pool][:, ::span] // span
            inputs["block_table", layer.pool] = blocks.contiguous()
            %end
            %if loads or nans
            for kind, half in zip("kv", kv[layer.id]):
                %if loads
                loaded = step.loaded_slots[layer.pool]
                half[ints(loaded)] = $source(kind, layer, len(loaded))
                %end
                %if nans
                for start, stop in step.nan_slots[layer.pool]:
                    half[start:stop] = torch.nan
                %end
            %end
            before[layer.id] = [half.clone() for half in kv[layer.id]]  %if writes
            %if appends
            slots = inputs["slots", layer.pool] = ints(step.new_slots[layer.pool])  # -1: padding
            for kind, half in zip("kv", kv[layer.id]):
                new = inputs[kind, layer.id] = $source(kind, layer, tokens)
                %if nan_padding
                if case.nan_padding:
                    new[slots < 0] = torch.nan
                %end
                half[slots[slots >= 0]] = new[slots >= 0]
            %end
            %if latent
            if layer.latent:  # V is the first channels of K
                kv[layer.id][1] = kv[layer.id][0][..., : layer.value_dim]
                before[layer.id][1] = before[layer.id][0][..., : layer.value_dim]  %if writes
                inputs["v", layer.id] = inputs["k", layer.id][..., : layer.value_dim]  %if appends
            %end
            %if readers
            owner = layer.id if layer.shares_cache is None else layer.shares_cache
            kv[layer.id] = kv[owner]
            before[layer.id] = before[owner]  %if writes
            %end
            %if masks
            if step.masks is not None:
                lengths, shape = (step.q_lens, step.kv_lens), (tokens, step.max_kv_len)
                inputs["mask", layer.id] = mask_of(layer, *lengths, step.masks, shape)
            %end
            q = inputs["q", layer.id] = $source("q", layer, tokens)
            %if aims
            for (token, head), logits in step.aims.get(layer.id, {}).items():
                # Random queries average a wrong key away. This one gives each slot its logit.
                k, aimed = kv[layer.id][0], (list(logits), head // layer.group$channels)
                k[aimed] = 4 * k[aimed].sign()  # larger than other keys, which then weigh little
                k[aimed] = rounded(layer, "k", k[aimed]).to(k.dtype)  %if fp8
                %if writes
                before[layer.id][0][aimed] = k[aimed]
                before[layer.id][0][slots[slots >= 0]] = -k[slots[slots >= 0]]
                %end
                inputs["k", $owner][slots >= 0] = k[slots[slots >= 0]]  %if appends
                wanted = torch.tensor(list(logits.values())).double() / layer.scale
                q[token, head$channels] = k[aimed].cpu().double().pinverse() @ wanted
            %end
            shape = (tokens, layer.q_heads, layer.value_dim)
            inputs["out", layer.id] = q.new_full(shape, torch.nan)
        yield step, inputs, before, kv  %if writes
        yield step, inputs, kv  %if not writes
'''
