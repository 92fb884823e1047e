"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

import importlib.util
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import make_dataclass
from functools import cache, partial
from importlib.machinery import ModuleSpec
from itertools import accumulate, count, product
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

struct_type = cache(partial(make_dataclass, "struct", frozen=True))


class struct:
    def __new__(cls, **fields):
        return struct_type(tuple(sorted(fields)))(**fields)


Batch = Bucket = Layer = Limits = Model = Pool = Row = struct


FOUND = [
    'sglang/triton 1.0.1: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130',
    'What it did: row 0, head 0 did not see position 0, the first of page 1.',
    'It passes without a window.',
]
CASE = struct(
    dtype=torch.float16, device=torch.device('cuda'), seed=0, check='output',
    knobs={'drafts': 0, 'window_pool': 0}, limits=struct(max_rows=1, max_kv_len=2, buckets=()),
    pools=[struct(page_size=16, pages=2, scratch_page=0, pages_per_block=1)],
    layers=[struct(id=0, q_heads=1, kv_heads=1, head_dim=64, scale=0.125, pool=0, v_head_dim=None,
                   window=2, topk=None, softcap=None, sinks=None, alibi=None, cache_dtype=None,
                   k_scale=1.0, v_scale=1.0, latent=False, shares_cache=None, value_dim=64,
                   group=1)],
    steps=[struct(number=0, buffers='step 0', tokens=1, q_lens=[1], kv_lens=[2], requests=[0],
                  page_tables=[[[1]]], new_slots=[[17]], row_masks={}, masks={},
                  aims={0: {(0, 0): {16: 4.7, 17: 4.7}}},
                  host={'bucket': None, 'max_q_len': 1, 'max_kv_len': 2, 'is_capture': False})],
    logit_error=0.00390625,
)


# The code under test
class Unsupported(Exception):
    """Raise it, with the reason, to refuse a scenario. Refusals are counted and shown."""


def attention_layers(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.kv_heads]


def to_fp8(tokens: Tensor, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    """For a library whose append takes tokens that are already in the cache's dtype."""
    largest = torch.finfo(dtype).max
    return (tokens.float() / scale).clamp_(-largest, largest).to(dtype)


def per_head(
    model: Model, field: Literal["sinks", "alibi"], dtype: torch.dtype = torch.float32
) -> dict[int, Tensor]:
    """By layer id, for the layers that have it."""
    return {
        layer.id: torch.tensor(values, dtype=dtype, device=model.device)
        for layer in attention_layers(model)
        if (values := getattr(layer, field))
    }


_KERNELS: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
_LIBRARY = torch.library.Library("recordable", "FRAGMENT")
_LIBRARY.define("launch(Tensor(a!) handle) -> ()")
_LIBRARY.impl("launch", lambda handle: _KERNELS[handle.untyped_storage()](), "CPU")


def launch(kernel: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """As on a GPU, the kernel may read its tensors, and a replay gets the capture's arguments."""
    handle = torch.zeros(1)
    _KERNELS[handle.untyped_storage()] = lambda: kernel(*args, **kwargs)
    torch.ops.recordable.launch(handle)


INTERPRETED = triton.knobs.runtime.interpret
MAX_INTERPRETED_HEADS = 12


def prepare_interpreter(layers: list[Layer]) -> None:
    if INTERPRETED:
        if sum(layer.q_heads for layer in layers) > MAX_INTERPRETED_HEADS:
            raise Unsupported(f"over {MAX_INTERPRETED_HEADS} heads are too slow to interpret")
        make_launches_recordable()
        cast_to_e4m3_as_gpus_do()


@contextmanager
def without_torchvision() -> Iterator[None]:
    """SGLang imports it for images, and its wheels do not load beside a CPU build of torch."""
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.functional"]
    if importlib.util.find_spec(names[0]):
        yield
        return
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # It keeps this answer.
    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


@cache
def make_launches_recordable() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **kwargs: launch(run, *args, **kwargs)


@cache
def cast_to_e4m3_as_gpus_do() -> None:
    """The interpreter's cast does not saturate, and loses the carry when it rounds up."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def converted(numbers: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target != triton.language.float8e4nv or numbers.dtype.kind != "f":
            return convert(numbers, source, target, rounding)
        return to_fp8(torch.tensor(numbers), 1.0, torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = converted


MAX_DRAFT_ROW = 16


def draft_row_in_graphs(limits: Limits) -> int | None:
    """The tokens a row of the graphs that can serve to verify drafts."""
    lengths = (each.max_q_len for each in limits.buckets if each.tokens >= 2 * each.rows)
    return min((length for length in lengths if length <= MAX_DRAFT_ROW), default=None)


class TokenOrder(NamedTuple):
    # For each of the engine's tokens, the step's token; and the other way round.
    gather: Tensor
    scatter: Tensor


class Runner:
    # The scheduler runs no further ahead, and the engine's pinned buffers rely on that.
    STEPS_IN_FLIGHT = 1

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.device = model, limits, model.device
        self.layers = attention_layers(model)
        prepare_interpreter(self.layers)
        self.orders: dict[Bucket | None, TokenOrder] = {}
        # For the buckets whose attention the engine keeps out of its graphs, by layer.
        self.piecewise_inputs: dict[Bucket, dict[int, tuple[Tensor, ...]]] = {}
        self.piecewise_outputs: dict[Bucket, dict[int, Tensor]] = {}
        # Each request's row in the engine's tables.
        self.request_rows: dict[int | None, int] = {}
        self.in_flight: deque[torch.Event] = deque()
        # Set by `prepare` if the step's attention reads new tokens before they are cached.
        self.reads_new_tokens = False

    def capture(self, batch: Batch) -> int | None:
        """Prepares the engine's own capture batch and returns its tokens, if it has the graph."""
        raise NotImplementedError

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        raise NotImplementedError

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        """Builds the metadata for these live rows. Returns the tokens, with the padding."""
        raise NotImplementedError

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        """Each tensor is `[tokens, channels]`. A layer that shares a cache gets no K and V."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> None:
        self.batch, bucket = batch, batch.bucket
        if batch.is_capture:
            assert bucket
            self._plan_capture(batch, bucket)
            return
        self._wait_for_old_steps()
        rows = self.ordered([row for row in batch.rows if not row.is_padding])
        self._assign_request_rows(rows)
        order = self._token_order(batch, rows, self.prepare(batch, rows))
        if bucket and bucket not in self.piecewise_inputs:
            for static, new in zip(self.orders[bucket], order, strict=True):
                static.copy_(new)
        else:
            self.orders[bucket] = order
        if bucket in self.piecewise_inputs:
            # Attention runs eagerly, and the graph that follows only hands over its output.
            for layer in self.layers:
                inputs = self.piecewise_inputs[bucket][layer.id]
                self._attend(layer, inputs, self.piecewise_outputs[bucket][layer.id])

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_kv = k, v

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        inputs = (q, *self.new_kv) if layer.shares_cache is None else (q,)
        if (bucket := self.batch.bucket) in self.piecewise_inputs:
            self.piecewise_inputs[bucket][layer.id] = inputs
            return self.piecewise_outputs[bucket][layer.id]
        return self._attend(layer, inputs, out)

    def upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def _plan_capture(self, batch: Batch, bucket: Bucket) -> None:
        if tokens := self.capture(batch):
            self.orders[bucket] = TokenOrder(
                *(self.upload([0] * n) for n in (tokens, bucket.tokens))
            )
            return
        self.piecewise_inputs[bucket] = {}
        self.piecewise_outputs[bucket] = {
            layer.id: torch.empty(
                (bucket.tokens, layer.q_heads, layer.value_dim),
                dtype=self.model.dtype,
                device=self.device,
            )
            for layer in self.layers
        }

    def _wait_for_old_steps(self) -> None:
        if self.device.type == "cuda":
            # This event follows the last step's work.
            self.in_flight.append(torch.Event(self.device))
            self.in_flight[-1].record()
            if len(self.in_flight) == self.STEPS_IN_FLIGHT:
                self.in_flight.popleft().synchronize()

    def _assign_request_rows(self, rows: Sequence[Row]) -> None:
        """A request that stays keeps its row, and a new one gets a row that another has left."""
        self.staying = self.request_rows.keys() & {row.request for row in rows}
        self.request_rows = {request: self.request_rows[request] for request in self.staying}
        taken = set(self.request_rows.values())
        free = (index for index in count() if index not in taken)
        self.request_rows |= {
            row.request: next(free) for row in rows if row.request not in self.staying
        }

    def _token_order(self, batch: Batch, rows: Sequence[Row], tokens: int) -> TokenOrder:
        starts = accumulate((row.q_len for row in batch.rows), initial=0)
        start_of = {row.request: start for row, start in zip(batch.rows, starts, strict=False)}
        live = np.concatenate([start_of[row.request] + np.arange(row.q_len) for row in rows])
        scatter = np.full(len(batch.slots[0]), -1)
        scatter[live] = np.arange(len(live))
        # The engine's padding gets the junk of the step's own padding, if there is any.
        junk = np.flatnonzero(scatter < 0) if len(live) < len(scatter) else live
        gather = np.concatenate([live, np.resize(junk, tokens - len(live))])
        return TokenOrder(self.upload(gather), self.upload(scatter.clip(min=0)))

    def _attend(self, layer: Layer, inputs: Sequence[Tensor], out: Tensor) -> Tensor:
        order, (q, *new_kv) = self.orders[self.batch.bucket], inputs
        if layer.cache_dtype and self.reads_new_tokens:
            # Otherwise a token would have two right values: as it came, and as it was cached.
            fp8, scales = getattr(torch, layer.cache_dtype), (layer.k_scale, layer.v_scale)
            new_kv = [
                (to_fp8(tokens, scale, fp8).float() * scale).to(q.dtype)
                for tokens, scale in zip(new_kv, scales, strict=False)
            ]
        flat = [each.flatten(1) for each in (q, *new_kv)]
        if q.is_contiguous():
            flat = [each.index_select(0, order.gather) for each in flat]
        else:
            fused = torch.cat(flat, 1).index_select(0, order.gather)
            flat = list(fused.split([each.shape[1] for each in flat], 1))
        result = self.forward(layer, *flat).view(-1, *out.shape[1:])
        return torch.index_select(result, 0, order.scatter, out=out)


with without_torchvision():
    from sglang.srt.arg_groups.overrides import _mla_backend_page_constraints as page_constraints
    from sglang.srt.configs.model_config import AttentionArch
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    from sglang.srt.model_executor.cuda_graph_buffer_registry import build_decode_registry
    from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
    from sglang.srt.model_executor.forward_batch_info import (
        CaptureHiddenMode,
        ForwardBatch,
        ForwardMode,
    )
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import build_replay_fb_view
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.speculative.eagle_info import EagleVerifyInput
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def slot_translator(runner: Any) -> Any:
    """Gives the runner what turns a batch's slots into those of each pool."""
    if hasattr(runner, "init_kv_index_translator"):  # 0.5.23
        runner.init_kv_index_translator()
        return runner.kv_index_translator
    runner.init_runner_ids()
    return runner.runner_ids


@cache
def stay_only_rank() -> ExitStack:
    """Stands in for the process groups. It is slow to enter, so it is never left."""
    stack = ExitStack()
    stack.enter_context(get_parallel().override(attn_dcp_rank=0))
    return stack


class BlockIds:
    """The engine's ids for a pool's blocks. The scratch block and block 0 trade places."""

    def __init__(self, pool: Pool, device: torch.device, spacing: int = 1) -> None:
        """With a `spacing` of 2, the odd ids are left for other uses."""
        self.pool, self.span, self.spacing = pool, pool.pages_per_block, spacing
        self.size, self.count = pool.page_size * self.span, pool.pages // self.span * spacing
        self.scratch = pool.scratch_page // self.span
        ids = torch.arange(pool.pages // self.span)
        ids[0], ids[self.scratch] = self.scratch, 0
        self.ids = (ids * spacing).to(device)

    def of_pages(self, pages: Sequence[int]) -> list[int]:
        traded = {0: self.scratch, self.scratch: 0}
        blocks = (page // self.span for page in pages[:: self.span])
        return [traded.get(block, block) * self.spacing for block in blocks]

    def of_slots(self, slots: Tensor) -> Tensor:
        return self.ids[slots // self.size] * self.size + slots % self.size


class EngineCache:
    """A `CacheStorage`. It is empty until the engine has started, and `bind` is called."""

    def bind(self, ids: BlockIds, k: Tensor, v: Tensor) -> None:
        """Each is a `[blocks, slots, heads, dim]` view, whose blocks may be a kernel's own."""
        self.ids, self.halves, self.size = ids, (k, v), k.shape[1]
        starts = torch.arange(0, ids.pool.pages * ids.pool.page_size, self.size, device=k.device)
        self.order = ids.of_slots(starts) // self.size

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        places = self.ids.of_slots(pages * self.ids.pool.page_size + slots)
        for half, tokens in zip(self.halves, (k, v), strict=True):
            put(half, (places // self.size, places % self.size), tokens)

    def read(self) -> tuple[Tensor, Tensor]:
        shape = (self.ids.pool.pages, self.ids.pool.page_size)
        k, v = (half[self.order].reshape(*shape, *half.shape[2:]) for half in self.halves)
        return k, v


def put(cache: Tensor, places: tuple[Tensor, ...], values: Tensor) -> None:
    # In the mode that backends run in, a GPU would sort the places and copy the whole cache.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    cache.index_put_(places, values)
    torch.set_deterministic_debug_mode(mode)


def empty_caches(model: Model, kind: type[EngineCache]) -> dict[int, EngineCache]:
    return {layer.id: kind() for layer in attention_layers(model) if layer.shares_cache is None}


def servable(model: Model) -> list[list[Layer]]:
    """An SGLang model has one shape of layer and one window, so a scenario may be several."""
    alike: dict[tuple[object, int, int | None], list[Layer]] = {}
    for each in attention_layers(model):
        if each.window == 1:
            raise Unsupported("SGLang reads a window of one key as none")
        sizes = (each.q_heads, each.kv_heads, each.head_dim, each.value_dim, each.latent)
        options = (each.cache_dtype, each.softcap, each.latent and each.scale)
        shape = (sizes, options, model.pools[each.pool].page_size)
        alike.setdefault((shape, each.pool, each.window), []).append(each)
    for kind, pool, window in [key for key in alike if key[2]]:
        pools = [pool, *range(len(model.pools) * model.knobs["window_pool"])]
        if full := next((key for other in pools if (key := (kind, other, None)) in alike), None):
            alike[kind, pool, window] += alike.pop(full)
    return [sorted(layers, key=lambda layer: layer.id) for layers in alike.values()]


class Pools:
    """For the layers of one model, which SGLang numbers from 0."""

    def __init__(self, model: Model, limits: Limits, layers: Sequence[Layer]) -> None:
        self.device, self.layers, like = model.device, layers, layers[0]
        self.window = max(layer.window or 0 for layer in layers)
        full = [layer for layer in layers if not layer.window]
        local = [layer for layer in layers if layer.window]
        self.full_pool, self.window_pool = (full or local)[0].pool, (local or full)[0].pool
        self.has_window_pool = self.full_pool != self.window_pool or bool(
            model.knobs["window_pool"] and not full
        )
        self.has_full_layers = bool(full)
        self.ids = {each.pool: BlockIds(model.pools[each.pool], self.device) for each in layers}
        self.page_size = model.pools[like.pool].page_size
        self.dtype = getattr(torch, like.cache_dtype) if like.cache_dtype else model.dtype
        # It has room for drafts too. Triton compiles for each width, so there are few.
        width = next(4**n for n in count(4) if 4**n >= limits.max_kv_len + MAX_DRAFT_ROW)
        rows = limits.max_rows + len(limits.buckets)
        self.requests = ReqToTokenPool(rows, width, self.device.type, False)
        self.tokens, self.allocator = self._allocate(like)

    def _allocate(self, like: Layer) -> tuple[Any, Any]:
        def size_of(pool: int) -> int:
            """SGLang adds page 0."""
            return (self.ids[pool].pool.pages - 1) * self.page_size

        sizes = {"size": size_of(self.full_pool), "page_size": self.page_size}
        common = sizes | {"dtype": self.dtype, "device": self.device.type}
        heads = {"head_num": like.kv_heads, "head_dim": like.head_dim, "v_head_dim": like.value_dim}
        plain = {"layer_num": len(self.layers), "enable_memory_saver": False}
        allocator = PagedTokenToKVPoolAllocator
        if like.latent:
            ranks = {
                "kv_lora_rank": like.value_dim,
                "qk_rope_head_dim": like.head_dim - like.value_dim,
            }
            pool = MLATokenToKVPool(**common, **ranks, **plain)
        elif self.has_window_pool:
            common["size_swa"] = size_of(self.window_pool)
            allocator = SWATokenToKVPoolAllocator
            pool = SWAKVPool(
                **common,
                **heads,
                swa_attention_layer_ids=[n for n, each in enumerate(self.layers) if each.window],
                full_attention_layer_ids=[n for n, e in enumerate(self.layers) if not e.window],
            )
        else:
            pool = MHATokenToKVPool(**common, **heads, **plain)
        return pool, allocator(**common, kvcache=pool, need_sort=False)

    def bind(self, caches: Mapping[int, EngineCache]) -> None:
        for number, layer in enumerate(self.layers):
            halves = self.tokens.get_kv_buffer(number)
            if halves[0].ndim != 3:
                raise Unsupported("its pool is not laid out as [slots, heads, dim]")
            paged = (half.unflatten(0, (-1, self.page_size)) for half in halves)
            caches[layer.id].bind(self.ids[layer.pool], *paged)

    def assign(
        self, batch: Batch, places: Tensor, requests: Tensor, prefixes: Tensor, lengths: Tensor
    ) -> None:
        """Gives `requests` the slots of the step's rows at `places`. The rest stays stale."""
        longest = max(row.kv_len for row in batch.rows if not row.is_padding)
        positions = torch.arange(longest, device=self.device)
        is_held = positions < lengths[:, None]

        def slots_in(pool: int) -> Tensor:
            pages = batch.page_tables[pool][places][:, positions // self.page_size].long()
            return self.ids[pool].of_slots(pages * self.page_size + positions % self.page_size)

        full = slots_in(self.full_pool)
        if self.has_window_pool:
            local = slots_in(self.window_pool)
            if not self.has_full_layers:
                # The full pool has no layer, but its slots are still not the window pool's.
                pages = self.ids[self.full_pool].pool.pages
                full = (-(full // self.page_size) % pages) * self.page_size + full % self.page_size
            first_page = (prefixes[:, None] - self.window + 1) // self.page_size
            is_kept = is_held & (positions // self.page_size >= first_page)
            self._map_to_window_pool(full[is_kept], local[is_kept])
        table = self.requests.req_to_token[:, :longest]
        table[requests] = torch.where(is_held, full.int(), table[requests])

    def _map_to_window_pool(self, full: Tensor, local: Tensor) -> None:
        """An evicted slot maps to slot 0."""
        self.allocator.full_to_swa_index_mapping[:-1] = 0
        self.allocator.set_full_to_swa_mapping(full, local)
        if not torch.equal(self.allocator.full_to_swa_index_mapping[full], local):
            raise Unsupported("rows that share a full page have different window pages")


CACHE_DTYPES = {None: "auto", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
GRAPH_INPUTS = ("input_ids", "positions", "out_cache_loc", "req_pool_indices", "seq_lens")
NOT_TAKEN = re.compile(
    r"doesn't support|page_size must be a power of two|page_size=\d+ must divide"
)


class Drafts(NamedTuple):
    """EAGLE's tokens a row and its top-k, which is 1 for a chain. Both are 0 without drafts."""

    tokens: int = 0
    top_k: int = 0


@cache
def server_arguments(backend: str, page_size: int, cache_dtype: str, drafts: Drafts) -> Any:
    graphs = CudaGraphConfig(
        decode=PhaseConfig(backend=Backend.FULL),
        prefill=PhaseConfig(backend=Backend.DISABLED),
    )
    override = get_context().override_server_args(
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
    page_size, context = model.pools[like.pool].page_size, get_context()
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
        attention_arch=AttentionArch.MLA if like.latent else AttentionArch.MHA,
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
    module = RadixAttention(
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
        loader = BaseKVCacheMethod(None)
        loader.create_weights(module)
        module.k_scale.fill_(layer.k_scale)
        module.v_scale.fill_(layer.v_scale)
        loader.process_weights_after_loading(module)
    return module


class Server:
    def __init__(self, name: str, model: Model, pools: Pools, drafts: Drafts) -> None:
        self.name, self.model, self.pools, self.drafts = name, model, pools, drafts
        like, algorithms = pools.layers[0], SpeculativeAlgorithm
        if name == "flashinfer" and like.latent and drafts.top_k > 1:
            # Its backend for the draft model raises, so such a server never starts.
            raise Unsupported("SGLang's FlashInfer MLA takes no tree of drafts")
        self.algorithm = algorithms.EAGLE if drafts.tokens else algorithms.NONE
        # Its constructor loads a checkpoint, and starts the distributed runtime.
        runner = object.__new__(ModelRunner)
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
        self.translator = slot_translator(runner)
        stay_only_rank()
        self.backend = ATTENTION_BACKENDS[name](runner)
        self.translator.bind_and_verify_backends([self.backend])
        self.mode = (
            ForwardMode.TARGET_VERIFY if drafts.tokens else ForwardMode.DECODE
        )
        self.buffers: Any = None

    def activate(self) -> Any:
        return use_arguments(self.name, self.model, self.pools.layers[0], self.drafts)

    def verify_input(self, mask: Tensor, positions: Tensor | None = None) -> Any:
        """A capture has no positions."""
        unused = ("draft_token", "seq_lens_sum", "seq_lens_cpu", "retrieve_index")
        unused += ("retrieve_next_token", "retrieve_next_sibling", "retrieve_cum_len")  # type: ignore[assignment]
        return EagleVerifyInput(
            **dict.fromkeys(unused),
            custom_mask=mask,
            positions=positions,
            spec_steps=self.drafts.tokens - 1,
            topk=self.drafts.top_k,
            draft_token_num=self.drafts.tokens,
            capture_hidden_mode=CaptureHiddenMode.FULL,
        )

    def capture(self, rows: int, most_rows: int) -> None:
        """Prepares the capture batch of a graph, as `DecodeCudaGraphRunner` does."""
        self.activate()
        width, device = self.drafts.tokens or 1, self.model.device
        if not self.buffers:
            self.backend.init_cuda_graph_state(most_rows, most_rows * width)
            self.padding_len = self.backend.get_cuda_graph_seq_len_fill_value()
            self.registry = build_decode_registry(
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
        self.batch = ForwardBatch(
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
            view = build_replay_fb_view(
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
            forward_context(ForwardContext(attn_backend=self.backend)),
            model_capture_mode() if is_capture else nullcontext(),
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
            if self.name in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
                rank = layer.value_dim
                options |= {"q_rope": q[..., rank:], "k_rope": k[..., rank:]}
                q, k = q[..., :rank].contiguous(), v
        with self.running(is_capture):
            if is_capture and not module.layer_id:
                self.backend.init_forward_metadata_in_graph(self.batch)
            result: Tensor = module(q, k, v, self.batch, **options)
        return result


TREE_TOP_K = 4


def tree_of(row: Row) -> NDArray[np.bool_]:
    """Which of the row's new tokens each one sees."""
    if not row.mask:
        return np.tri(row.q_len, dtype=np.bool_)
    return np.array([[flag == "1" for flag in line] for line in row.mask])


class SGLangRunner(Runner):
    """A subclass has the name of its backend in SGLang's registry."""

    @staticmethod
    def allocate_caches(model: Model) -> dict[int, EngineCache]:
        return empty_caches(model, EngineCache)

    def __init__(self, model: Model, cache: Mapping[int, EngineCache], limits: Limits) -> None:
        super().__init__(model, limits)
        load_plugins()
        self.name, self.sinks = type(self).__name__, per_head(model, "sinks", model.dtype)
        self.pools: list[Pools] = []
        # By layer id: its module, and which of the models has it.
        self.modules: dict[int, tuple[Any, int]] = {}
        for index, layers in enumerate(servable(model)):
            use_arguments(self.name, model, layers[0], Drafts())
            self.pools.append(Pools(model, limits, layers))
            self.pools[-1].bind(cache)
            with self.device:
                for number, layer in enumerate(layers):
                    self.modules[layer.id] = attention_module(layer, number), index
        # One server for each model. Prefills go to those that ran last.
        self.by_drafts: dict[Drafts, list[Server]] = {}
        self.drafts = Drafts()
        self.graphs: dict[Bucket | None, tuple[Drafts, int]] = {}

    def servers(self) -> list[Server]:
        if self.drafts not in self.by_drafts:
            self.by_drafts[self.drafts] = [
                Server(self.name, self.model, pools, self.drafts) for pools in self.pools
            ]
        return self.by_drafts[self.drafts]

    def capture(self, batch: Batch) -> int | None:
        bucket = batch.bucket
        assert bucket
        verifies = self.model.knobs["drafts"] and draft_row_in_graphs(self.limits)
        if bucket.max_q_len not in (1, verifies):
            return None
        top_k = TREE_TOP_K if batch.masks else 1
        self.drafts = Drafts(bucket.max_q_len, top_k) if bucket.max_q_len > 1 else Drafts()
        self.reads_new_tokens, rows = bool(self.drafts.tokens), bucket.rows
        while (self.drafts, rows) in self.graphs.values():
            rows += 1  # A backend keeps one graph's metadata for each number of rows.
        self.graphs[bucket] = self.drafts, rows
        for server in self.servers():
            server.capture(rows, server.pools.requests.size)
        return rows * bucket.max_q_len

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        """In a mixed batch, the running requests follow the new ones."""
        return sorted(rows, key=lambda row: row.q_len == 1)

    def forward_mode(self, batch: Batch, rows: Sequence[Row]) -> Any:
        """Also picks the servers."""
        modes, lengths = ForwardMode, {row.q_len for row in rows}
        longest, is_uniform = max(lengths), len(lengths) == 1
        can_verify = is_uniform and all(row.kv_len > row.q_len for row in rows)
        has_tree = any(row.mask and not tree_of(row)[-1].all() for row in rows)
        if batch.bucket in self.graphs:
            self.drafts = self.graphs[batch.bucket][0]
            if self.drafts.tokens and not (can_verify and longest == self.drafts.tokens):
                raise Unsupported(
                    "a graph that verifies drafts has a row that is not one of drafts"
                )
        elif longest == 1:
            self.drafts = Drafts()
        elif has_tree and not can_verify:
            raise Unsupported("SGLang verifies trees only in rows of one length, after a context")
        elif has_tree or (self.model.knobs["drafts"] and can_verify and longest <= MAX_DRAFT_ROW):
            self.drafts = Drafts(longest, TREE_TOP_K if has_tree else 1)
        else:
            return modes.MIXED if 1 in lengths else modes.EXTEND
        return modes.TARGET_VERIFY if self.drafts.tokens else modes.DECODE

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        mode = self.forward_mode(batch, rows)
        self.reads_new_tokens = not mode.is_decode()
        place_of = {row.request: place for place, row in enumerate(batch.rows)}
        prefixes, lengths = [row.kv_len - row.q_len for row in rows], [row.kv_len for row in rows]
        places = [place_of[row.request] for row in rows]
        requests = [1 + self.request_rows[row.request] for row in rows]
        by_row = self.upload([places, requests, prefixes, lengths])
        owners = np.repeat(requests, [row.q_len for row in rows])
        positions = np.concatenate(
            [np.arange(*span) for span in zip(prefixes, lengths, strict=True)]
        )
        tokens = tuple(self.upload(np.stack([owners, positions])))
        # While drafts are verified, a row's length leaves them out.
        seq_lens = prefixes if mode.is_target_verify() else lengths
        fields = {
            "forward_mode": mode,
            "batch_size": len(rows),
            "input_ids": torch.zeros_like(tokens[1]),
            "positions": tokens[1],
            "req_pool_indices": by_row[1].clone(),
            "seq_lens": self.upload(seq_lens),
            "seq_lens_cpu": torch.tensor(seq_lens),
            "seq_lens_sum": sum(seq_lens),
        }
        if mode.is_target_verify():
            tree = self.tree_mask(rows)
            fields["positions"] = tree[1]
        elif not mode.is_decode():
            fields |= self.extend_fields(prefixes, [row.q_len for row in rows])
        _, graph_rows = self.graphs.get(batch.bucket, (None, None))
        for server in self.servers():
            server.pools.assign(batch, *by_row)
            forward_batch = ForwardBatch(
                **fields,
                spec_algorithm=server.algorithm,
                out_cache_loc=server.pools.requests.req_to_token[tokens].long(),
                spec_info=server.verify_input(*tree) if mode.is_target_verify() else None,
            )
            server.prepare(forward_batch, graph_rows)
        return graph_rows * rows[0].q_len if graph_rows else len(positions)

    def tree_mask(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Each row's `[drafts, keys]` end to end, and each draft's position, which is its depth."""
        masks, positions = [], []
        for row in rows:
            tree, prefix = tree_of(row), row.kv_len - row.q_len
            masks.append(np.pad(tree, ((0, 0), (prefix, 0)), constant_values=True).ravel())
            positions.append(prefix + tree.sum(1) - 1)
        return self.upload(np.concatenate(masks), torch.bool), self.upload(
            np.concatenate(positions)
        )

    def extend_fields(self, prefixes: list[int], q_lens: list[int]) -> dict[str, Any]:
        return {
            "extend_num_tokens": sum(q_lens),
            "extend_prefix_lens": self.upload(prefixes, torch.int32),
            "extend_prefix_lens_cpu": prefixes,
            "extend_seq_lens": self.upload(q_lens, torch.int32),
            "extend_seq_lens_cpu": q_lens,
            "extend_start_loc": self.upload([0, *accumulate(q_lens[:-1])], torch.int32),
        }

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        module, index = self.modules[layer.id]
        options = {"sinks": self.sinks[layer.id]} if layer.sinks else {}
        server = self.servers()[index]
        return server.forward(module, layer, (q, *new_kv), self.batch.is_capture, **options)


# The driver
FLOAT32_ROUNDING = 2.0**-24


def batch_inputs(case, step):
    """The tensors that all layers share."""
    ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
    shared = {"q_indptr": ints([0, *accumulate(step.q_lens)])}
    shared |= {"kv_lens": ints(step.kv_lens), "page_tables": tuple(map(ints, step.page_tables))}
    shared["slots"] = tuple(map(ints, step.new_slots))
    return shared


def reference(case, step, layer, head, tokens, q, k, v):
    """The output and LSE of one head of one row in float64, and the error allowed in each."""
    q, k, v, kv_len = q[tokens, head].cpu().double(), k.cpu().double(), v.cpu().double(), len(k)
    queries, keys = torch.arange(kv_len - len(q), kv_len)[:, None], torch.arange(kv_len)
    first, last = 0 * queries, 0 * queries + kv_len - 1
    last = queries
    first = first.clip(min=queries + 1 - layer.window)
    seen = (first <= keys) & (keys <= last)
    logits, magnitudes, hidden = layer.scale * q @ k.T, layer.scale * q.abs() @ k.abs().T, ~seen
    largest = magnitudes.masked_fill_(hidden, 0).amax(-1, keepdim=True)
    delta = largest * float((2 * layer.head_dim**0.5 + layer.head_dim / 2) * FLOAT32_ROUNDING)
    delta += case.logit_error * largest
    logits.masked_fill_(hidden, -torch.inf)
    lse = logits.logsumexp(-1, keepdim=True)
    weights, counts = (logits - lse).exp(), seen.sum(-1, keepdim=True).double()
    unit = max(torch.finfo(case.dtype).eps / 2, 2**-20)  # in float32, for an approximate exp
    underflow = unit * torch.finfo(case.dtype).tiny
    out, magnitude = weights @ v, v.abs()
    rounding = torch.add(4 * unit, counts, alpha=FLOAT32_ROUNDING) * weights
    rounding.add_(weights.clamp(max=underflow), alpha=2)
    out_bound = rounding @ magnitude
    spread = (weights @ magnitude.square_()).addcmul_(out, out, value=2**-48 - 1).clamp_(min=0)
    out_bound.addcmul_(delta.clamp(max=600).sinh_(), spread.sqrt_())  # sinh overflows at 710
    out_bound.add_(torch.as_tensor(1.0, dtype=out.dtype).clamp(min=1), alpha=4 * underflow)
    out_bound.addcmul_(lse.abs(), out.abs(), value=16 * FLOAT32_ROUNDING)  # merging splits
    lse_bound = 2 * delta + 0.002
    return (out, lse, out_bound, lse_bound)


@torch.no_grad()
def main(case, adapter, earlier=()):
    torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
    generator = torch.Generator(case.device).manual_seed(case.seed)
    prepared = prepare(case, generator)
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    fields = {"layers": layers, "pools": pools, "knobs": knobs}
    model = Model(dtype=case.dtype, device=case.device, **fields)
    caches = dict(adapter.allocate_caches(model))
    for layer in case.layers:
        pass
    adapter = adapter(model, caches, case.limits)
    for step, drawn, inputs, contents in prepared:
        for layer in case.layers:
            load(case, layer, caches[layer.id], contents[layer.id])
        given = deepcopy(inputs)
        shared = given['batch']
        masks = {}
        rows = []
        for number, (request, kv_len) in enumerate(zip(step.requests, step.kv_lens, strict=True)):
            row = {"request": request, "q_len": step.q_lens[number], "kv_len": kv_len}
            tables = zip(step.page_tables, case.pools, strict=True)
            row["pages"] = tuple(tuple(t[number][: -(-kv_len // p.page_size)]) for t, p in tables)
            row["mask"] = step.row_masks.get(number)
            rows.append(struct(is_padding=request is None, **row))
        rows = tuple(rows)
        batch = Batch(rows=rows, masks=masks, **shared, **step.host)
        adapter.plan(batch)
        results = forward(case, step, adapter, caches, given)
        torch.cuda.synchronize()
        check_step(case, step, drawn, inputs, given, caches, results)
    print("passed")


def prepare(case, generator):
    drawn = {}
    for step in case.steps:
        for layer in case.layers:
            pool = case.pools[layer.pool]
            randn = partial(torch.randn, generator=generator, dtype=case.dtype, device=case.device)
            q = randn(step.tokens, layer.q_heads, layer.head_dim)
            k = randn(pool.pages * pool.page_size, layer.kv_heads, layer.head_dim)  # by slot
            v = randn(pool.pages * pool.page_size, layer.kv_heads, layer.value_dim)
            for (token, head), logits in step.aims.get(layer.id, {}).items():  # {slot: logit}
                aimed = list(logits), head // layer.group  # a random query would hide a lost key
                k[aimed] = 4 * k[aimed].sign()  # so that other keys weigh little
                wanted = torch.tensor(list(logits.values())).double() / layer.scale
                q[token, head] = k[aimed].cpu().double().pinverse() @ wanted
            drawn[layer.id] = q, k, v
        given = {'batch': batch_inputs(case, step)}
        contents = {}  # of the caches, before the step
        for layer in case.layers:
            q, k, v = drawn[layer.id]
            inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
            new_slots = torch.tensor(step.new_slots[layer.pool], device=case.device)
            inputs["k"], inputs["v"] = k[new_slots], v[new_slots]
            given[layer.id] = inputs
            # Until the adapter writes them, the new tokens' slots are wrong.
            new = k.new_tensor([n for n in step.new_slots[layer.pool] if n >= 0], dtype=torch.long)
            contents[layer.id] = [half.index_put((new,), -half[new]) for half in (k, v)]
        yield step, dict(drawn), given, contents


def load(case, layer, cache, contents):
    size = case.pools[layer.pool].page_size
    slots = torch.arange(len(contents[0]), device=case.device)
    dtype = case.dtype
    cache.load(slots // size, slots % size, *(x.to(dtype, copy=True) for x in contents))


def forward(case, step, adapter, caches, given):
    results = {}
    for layer in case.layers:
        inputs = given[layer.id]
        adapter.write(layer, inputs["k"], inputs["v"])
        result = adapter.attend(layer, inputs["q"], inputs["out"])
        result = result[0] if isinstance(result, tuple | list) else result
        result = inputs["out"] if result is None else result
        results[layer.id] = result.clone()  # the next layer may reuse it
    return results


def check_step(case, step, drawn, inputs, given, caches, results):
    for layer in case.layers:
        pool, (q, k, v), result = case.pools[layer.pool], drawn[layer.id], results.get(layer.id)
        for row, head in product(range(len(step.q_lens)), range(layer.q_heads)):
            pages, size, kv = step.page_tables[layer.pool][row], pool.page_size, head // layer.group
            keys = [page * size + n for page in pages for n in range(size)][: step.kv_lens[row]], kv
            tokens = slice(sum(step.q_lens[:row]), sum(step.q_lens[: row + 1]))
            right, _, bound, _ = reference(case, step, layer, head, tokens, q, k[keys], v[keys])
            found = result[tokens, head].cpu().reshape(right.shape)
            excess = ((found - right).abs() / bound).nan_to_num(nan=torch.inf)
            if excess[at := torch.unravel_index(excess.argmax(), excess.shape)] > 1:
                text = f"{found[at]:.6g}, not {right[at]:.6g} +- {bound[at]:.2g}"
                text += f", in step {step.number}, layer {layer.id}"
                raise SystemExit(f"FAILED {case.check}: row {row}, query {at[-2]}, head {head}: {text}")


if __name__ == "__main__":
    main(CASE, type('triton', (SGLangRunner, Runner), {}))
