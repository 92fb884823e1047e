"""One SGLang attention backend, as a server with one setting for drafts makes and drives it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefuzz import Layer, Model, Unsupported
from pagefuzz.backends._interpreter import INTERPRETED
from pagefuzz.backends.sglang import private
from pagefuzz.backends.sglang.pools import Pools

CACHE_DTYPES = {None: "auto", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
GRAPH_INPUTS = ("input_ids", "positions", "out_cache_loc", "req_pool_indices", "seq_lens")
# Assertions by which a backend says that it does not take the server's arguments.
NOT_TAKEN = re.compile(
    r"doesn't support|page_size must be a power of two|page_size=\d+ must divide"
)


class Drafts(NamedTuple):
    """EAGLE's tokens a row and its top-k, which is 1 for a chain. Both are 0 without drafts."""

    tokens: int = 0
    top_k: int = 0


@cache
def server_arguments(backend: str, page_size: int, cache_dtype: str, drafts: Drafts) -> Any:
    graphs = private.CudaGraphConfig(
        decode=private.PhaseConfig(backend=private.Backend.FULL),
        prefill=private.PhaseConfig(backend=private.Backend.DISABLED),
    )
    override = private.get_context().override_server_args(
        attention_backend=backend,
        page_size=page_size,
        kv_cache_dtype=cache_dtype,
        cuda_graph_config=graphs,
        speculative_algorithm="EAGLE" if drafts.tokens else None,
        speculative_num_draft_tokens=drafts.tokens or None,
        speculative_num_steps=drafts.tokens - 1 if drafts.tokens else None,
        speculative_eagle_topk=drafts.top_k or None,
        # MLA's expanded prefill is in the model's code, and so is not driven.
        flashinfer_mla_disable_ragged=True,
        disable_chunked_prefix_cache=True,
        **({"triton_attention_num_kv_splits": 3} if INTERPRETED else {}),
    )
    return override.install()


def use_arguments(backend: str, model: Model, like: Layer, drafts: Drafts) -> Any:
    """SGLang keeps them in a global."""
    page_size, context = model.pools[like.pool].page_size, private.get_context()
    arguments = server_arguments(backend, page_size, CACHE_DTYPES[like.cache_dtype], drafts)
    if context.server_args is not arguments:
        context.set_server_args(arguments)
    return arguments


def model_config(like: Layer, model: Model, pools: Pools) -> Any:
    """The little that attention reads of a checkpoint."""
    checkpoint = SimpleNamespace(
        architectures=["LlamaForCausalLM"],
        num_attention_heads=like.q_heads,
        attn_logit_softcapping=like.softcap,
    )
    checkpoint.get_text_config = lambda: checkpoint
    return SimpleNamespace(
        hf_config=checkpoint,
        hf_text_config=checkpoint,
        attention_arch=private.AttentionArch.MLA if like.latent else private.AttentionArch.MHA,
        dtype=model.dtype,
        context_len=pools.requests.req_to_token.shape[1],
        hidden_size=like.q_heads * like.head_dim,
        num_attention_heads=like.q_heads,
        head_dim=256 if like.latent else like.head_dim,
        v_head_dim=like.value_dim,
        swa_v_head_dim=like.value_dim,
        kv_lora_rank=like.value_dim,
        qk_nope_head_dim=128,
        qk_rope_head_dim=like.head_dim - like.value_dim,
        scaling=like.scale,
        is_hybrid_swa=pools.has_window_pool,
        is_encoder_decoder=False,
        is_multimodal=False,
        is_local_attention_model=False,
        linear_attn_registry_result=None,
        get_num_attention_heads=lambda tp_size: like.q_heads,
        get_max_num_attention_heads=lambda: like.q_heads,
        get_num_kv_heads=lambda *sizes: like.kv_heads,
    )


def attention_module(layer: Layer, number: int) -> Any:
    module = private.RadixAttention(
        layer.q_heads,
        layer.head_dim,
        layer.scale,
        layer.kv_heads,
        number,
        logit_cap=layer.softcap or 0.0,
        v_head_dim=layer.value_dim,
        # As Gemma 2 and 3, gpt-oss and OLMo 2 pass it: the keys before the query's own.
        sliding_window_size=layer.window - 1 if layer.window else -1,
    )
    if layer.cache_dtype or (layer.k_scale, layer.v_scale) != (1, 1):
        # SGLang loads a checkpoint's scales whatever the cache's dtype.
        loader = private.BaseKVCacheMethod(None)
        loader.create_weights(module)
        module.k_scale.fill_(layer.k_scale)
        module.v_scale.fill_(layer.v_scale)
        loader.process_weights_after_loading(module)
    return module


class Server:
    def __init__(self, name: str, model: Model, pools: Pools, drafts: Drafts) -> None:
        self.name, self.model, self.pools, self.drafts = name, model, pools, drafts
        like, algorithms = pools.layers[0], private.SpeculativeAlgorithm
        if name == "flashinfer" and like.latent and drafts.top_k > 1:
            # Its backend for the draft model raises, so such a server never starts.
            raise Unsupported("SGLang's FlashInfer MLA takes no tree of drafts")
        self.algorithm = algorithms.EAGLE if drafts.tokens else algorithms.NONE
        # Its constructor loads a checkpoint, and starts the distributed runtime.
        runner = object.__new__(private.ModelRunner)
        vars(runner).update(
            server_args=self.activate(),
            model=torch.nn.Module(),
            model_config=model_config(like, model, pools),
            device=model.device.type,
            gpu_id=model.device.index or 0,
            dtype=model.dtype,
            kv_cache_dtype=pools.dtype,
            kv_cache_dtype_str=CACHE_DTYPES[like.cache_dtype],
            page_size=pools.page_size,
            max_running_requests=pools.requests.size,
            req_to_token_pool=pools.requests,
            token_to_kv_pool=pools.tokens,
            token_to_kv_pool_allocator=pools.allocator,
            sliding_window_size=pools.window - 1 if pools.window else None,
            is_hybrid_swa=pools.has_window_pool,
            attention_chunk_size=None,
            use_mla_backend=like.latent,
            prefill_attention_backend_str=name,
            decode_attention_backend_str=name,
            spec_algorithm=self.algorithm,
            is_draft_worker=False,
            init_new_workspace=False,
        )
        self.translator = private.slot_translator(runner)
        private.stay_only_rank()
        self.backend = private.ATTENTION_BACKENDS[name](runner)
        self.translator.bind_and_verify_backends([self.backend])
        self.mode = (
            private.ForwardMode.TARGET_VERIFY if drafts.tokens else private.ForwardMode.DECODE
        )
        self.buffers: Any = None

    def activate(self) -> Any:
        return use_arguments(self.name, self.model, self.pools.layers[0], self.drafts)

    def verify_input(self, mask: Tensor, positions: Tensor | None = None) -> Any:
        """A capture has no positions."""
        unused = ("draft_token", "seq_lens_sum", "seq_lens_cpu", "retrieve_index")
        unused += ("retrieve_next_token", "retrieve_next_sibling", "retrieve_cum_len")  # type: ignore[assignment]
        return private.EagleVerifyInput(
            **dict.fromkeys(unused),
            custom_mask=mask,
            positions=positions,
            spec_steps=self.drafts.tokens - 1,
            topk=self.drafts.top_k,
            draft_token_num=self.drafts.tokens,
            capture_hidden_mode=private.CaptureHiddenMode.FULL,
        )

    def capture(self, rows: int, most_rows: int) -> None:
        """Prepares the capture batch of a graph, as `DecodeCudaGraphRunner` does."""
        self.activate()
        width, device = self.drafts.tokens or 1, self.model.device
        if not self.buffers:
            self.backend.init_cuda_graph_state(most_rows, most_rows * width)
            self.padding_len = self.backend.get_cuda_graph_seq_len_fill_value()
            self.registry = private.build_decode_registry(
                device=device,
                max_bs=most_rows,
                max_num_token=most_rows * width,
                seq_len_fill_value=self.padding_len,
                cache_loc_dtype=torch.int64,
                register_global_num_tokens=False,
                share_pool=False,
            )
            slots = {name: self.registry.get_slot(name) for name in (*GRAPH_INPUTS, "seq_lens_cpu")}
            self.slots, buffers = slots, {name: slot.buffer for name, slot in slots.items()}
            self.buffers = SimpleNamespace(**buffers, mamba_track_indices=None)
            size = most_rows * (self.padding_len + width) * width
            self.capture_mask = torch.ones(size, dtype=torch.bool, device=device)
        self.batch = private.ForwardBatch(
            **{name: slot.slice_for(rows, rows * width) for name, slot in self.slots.items()},
            forward_mode=self.mode,
            batch_size=rows,
            spec_algorithm=self.algorithm,
            seq_lens_sum=rows * self.padding_len,
            spec_info=self.verify_input(self.capture_mask) if self.drafts.tokens else None,
        )
        self.translator.bind_runner_slots(self.batch)
        with self.running(is_capture=True):
            self.backend.init_forward_metadata_out_graph(self.batch, in_capture=True)

    def prepare(self, batch: Any, graph_rows: int | None) -> None:
        """`batch` is a `ForwardBatch` of live rows, which a graph pads to `graph_rows`."""
        self.batch, rows, width = batch, batch.batch_size, self.drafts.tokens or 1
        with self.running(is_capture=False):
            self.translator.own_plan(batch).bind(batch, self.translator)
            if not graph_rows:
                self.backend.init_forward_metadata(batch)
                return
            self.registry.fill_from(
                batch,
                raw_bs=rows,
                padded_bs=graph_rows,
                raw_num_tokens=rows * width,
                padded_num_tokens=graph_rows * width,
            )
            view = private.build_replay_fb_view(
                forward_batch=batch,
                buffers=self.buffers,
                bs=graph_rows,
                raw_bs=rows,
                num_tokens=graph_rows * width,
                global_num_tokens_cpu=None,
                seq_len_fill_value=self.padding_len,
                capture_forward_mode=self.mode,
                is_encoder_decoder=False,
            )
            self.backend.init_forward_metadata_out_graph(view)

    @contextmanager
    def running(self, is_capture: bool) -> Iterator[None]:
        self.activate()
        with (
            private.forward_context(private.ForwardContext(attn_backend=self.backend)),
            private.model_capture_mode() if is_capture else nullcontext(),
        ):
            try:
                yield
            except AssertionError as error:
                if NOT_TAKEN.search(str(error)):
                    raise Unsupported(f"SGLang says: {error}") from error
                raise

    def forward(
        self, module: Any, layer: Layer, qkv: Sequence[Tensor], is_capture: bool, **options: Tensor
    ) -> Tensor:
        q, k, v = qkv
        if layer.latent:
            q, k, v = (each.unflatten(1, (-1, layer.head_dim)) for each in (q, k, k))
            q, k, v = q.contiguous(), k.contiguous(), v[..., : layer.value_dim].contiguous()
            if self.name in private.FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
                rank = layer.value_dim
                options |= {"q_rope": q[..., rank:], "k_rope": k[..., rank:]}
                q, k = q[..., :rank].contiguous(), v
        with self.running(is_capture):
            if is_capture and not module.layer_id:
                self.backend.init_forward_metadata_in_graph(self.batch)
            result: Tensor = module(q, k, v, self.batch, **options)
        return result
