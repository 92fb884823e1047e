"""SGLang's engine, in this process: its scheduler, radix cache, allocator, runner and backend."""

import json
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.update(
    # It would otherwise ask NVIDIA for kernels, and find its address outside.
    FLASHINFER_NO_DOWNLOAD="1",
    SGLANG_HOST_IP="127.0.0.1",
    # Its own store listens on every address.
    SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE="pagefuzz://",
    SGLANG_EXTERNAL_MODEL_PACKAGE="pagefuzz._engines.sglang_models",
)

import sglang
import torch
from msgspec.structs import replace

from pagefuzz._worker.messages import Unavailable

if torch.cuda.is_available():
    # Its imports do so too. The search sees this, and does not fork.
    torch.cuda.init()
elif os.environ.get("TRITON_INTERPRET") != "1":
    raise Unavailable("it sees no GPU")

from sglang.srt.managers import io_struct
from sglang.srt.managers.load_snapshot import shm_path_for
from sglang.srt.managers.scheduler import Scheduler, dispatch_event_loop
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_schedule, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from pagefuzz._engines import sglang_batches, sglang_flags
from pagefuzz._engines.probe import Probe
from pagefuzz._engines.protocol import Activity, Batch, Facts, ReadBatch, Setup
from pagefuzz._engines.sglang_models.probe_model import ProbeModel
from pagefuzz._errors import UsageError
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div

_USUAL_CONTEXT, _MAX_CONTEXT, _USUAL_ROWS = 4096, 16384, 256
# SGLang refuses a prompt that ends this close to its limit.
_MARGIN = 8
_EAGER = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")


def _config(setup: Setup, context: int) -> dict[str, Any]:
    first, layers = setup.layers[0], setup.layers
    # It takes a window of 1 for none, and does not start if the config says otherwise.
    windows = [each.window for each in layers if each.window and each.window > 1]
    if len(set(windows)) > 1 or len({(x.q_heads, x.kv_heads, x.head_dim) for x in layers}) > 1:
        raise UsageError("its layers must have the same heads, and at most one window")
    return Probe.config(layers, setup.dtype, context) | {
        "sliding_window": min(windows, default=None),
        "layer_types": [
            "sliding_attention" if x.window in windows else "full_attention" for x in layers
        ],
        "attn_logit_softcapping": first.softcap,
        "learnable_sink": any(each.sinks for each in layers),
        "eos_token_id": None,
    }


def _arguments(setup: Setup, folder: str) -> Any:
    """The flags, with a config in place of a checkpoint, and a cache for the largest workload."""
    given = sglang_flags.parsed(setup.flags, folder)
    given.context_length = given.context_length or _USUAL_CONTEXT
    given.max_running_requests = given.max_running_requests or _USUAL_ROWS
    Path(folder, "config.json").write_text(json.dumps(_config(setup, given.context_length)))
    given.load_format, given.skip_tokenizer_init, given.grammar_backend = "dummy", True, "none"
    given.max_total_tokens = given.context_length + Probe.capacity(setup.layers)
    given.swa_full_tokens_ratio, given.device = 1.0, "cuda" if torch.cuda.is_available() else "cpu"
    # The search has its own timeout, and this one would kill its parent.
    given.watchdog_timeout, given.random_seed = 1e9, 0
    return ServerArgs.from_cli_args(given)


def _as_built(layer: Layer, runner: Any) -> Layer:
    sinks = layer.sinks and tuple(torch.tensor(layer.sinks, dtype=runner.dtype).tolist())
    return replace(layer, cache_dtype=sglang_batches.cache_dtype_of(runner), sinks=sinks)


class Sglang:
    choices: Sequence[Sequence[str]] = (
        (
            "--attention-backend fa3",
            "--attention-backend fa3 --kv-cache-dtype fp8_e4m3",
            "--attention-backend triton",
            "--attention-backend triton --kv-cache-dtype fp8_e4m3",
            "--attention-backend flashinfer",
        ),
        ("--page-size 1", "--page-size 1", "--page-size 16", "--page-size 64"),
        ("", "", _EAGER[1], " ".join(_EAGER)),
        tuple(f"--chunked-prefill-size {count}" for count in (128, 320, 2048, 8192)),
        ("", "", "--enable-mixed-chunk"),
        tuple(f"--max-running-requests {count}" for count in (7, 32, 128)),
        ("", "", "", "--disable-radix-cache"),
        ("", "", "--disable-overlap-schedule"),
        ("", "", sglang_flags.drafting(2), sglang_flags.drafting(4)),
    )
    head_dims = (128,)
    features = ("window", "softcap", "sinks")
    workloads_per_start = 50
    sort_flags = staticmethod(sglang_flags.sort_flags)

    def __init__(self, setup: Setup) -> None:
        load_plugins()
        distributed: Any = torch.distributed
        group = [(distributed.HashStore(), 0, 1)]
        distributed.register_rendezvous_handler("pagefuzz", lambda *_, **__: iter(group))
        with tempfile.TemporaryDirectory() as folder:
            arguments = _arguments(setup, folder)
            arguments.resolve_once()
            arguments.check_server_args()
            publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
            ProbeModel.wanted, ProbeModel.batch_tokens = setup.layers, _batch_tokens(arguments)
            ports = _no_ports()
            try:
                self._scheduler = scheduler = Scheduler(arguments, ports)
            finally:
                # A file in shared memory, which a killed engine would leave behind.
                Path(shm_path_for(ports.instance_id)).unlink(missing_ok=True)
        self._runner = runner = scheduler.tp_worker.model_runner
        self.probe: Probe = runner.model.probe
        if self.probe.dtype.itemsize != 2:
            raise UsageError(f"pagefuzz judges float16 and bfloat16, not {self.probe.dtype}")
        self.probe.layers = tuple(_as_built(layer, runner) for layer in setup.layers)
        self._whole_cache = scheduler.max_total_num_tokens
        self.facts = self._facts()
        self._inputs, self._outputs = list[Any](), list[Any]()
        self._answers = defaultdict[str, list[int]](list)
        for sender in (
            scheduler.ipc_channels.send_to_tokenizer,
            scheduler.ipc_channels.send_to_detokenizer,
        ):
            sender.send_output = lambda output, *_: self._outputs.append(output)
        self._ingest, scheduler.ingest_requests = scheduler.ingest_requests, self._ingest_once
        # Sets the loop up, and returns before its first turn.
        scheduler.gracefully_exit = True
        scheduler.run_event_loop()
        sglang_batches.watch(runner, self._begin)
        self._forward, runner.forward = runner.forward, self._judged_forward

    def _facts(self) -> Facts:
        scheduler, runner, layers = self._scheduler, self._runner, self.probe.layers
        budget = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        longest = min(scheduler.max_req_len - _MARGIN, _MAX_CONTEXT, self.probe.blank)
        tokens = min(self.probe.blank, max(longest, 32 * budget))
        is_on: dict[Activity, object] = {
            "prefix hits": not scheduler.disable_radix_cache,
            "prompt chunks": scheduler.chunked_prefill_size and 2 * budget < tokens,
            "graph replays": runner.decode_cuda_graph_runner,
            "accepted drafts": scheduler.draft_worker,
            "rejected drafts": scheduler.draft_worker,
        }
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        # Without groups, its Triton decode rounds each product in q.k.
        rounds = "triton" in backends and layers[0].group == 1
        modules = sglang_batches.attention_modules(runner)
        return Facts(
            name="sglang",
            version=sglang.__version__,
            pools=tuple(sglang_batches.pool_of(runner, each) for _, each in modules),
            page_sizes=(runner.page_size,) * (1 + runner.is_hybrid_swa),
            max_context=longest,
            max_tokens=tokens,
            off=frozenset(activity for activity, on in is_on.items() if not on),
            without={
                "graph replays": _EAGER,
                "prefix hits": ("--disable-radix-cache",),
            },
            backend=sglang_batches.backend_of(runner),
            logit_error=rounds * torch.finfo(self.probe.dtype).eps / 2,
            tanh_error=2**-11,  # the hardware's tanh.approx
            computes_in_fp8=not backends <= {"flashinfer", "torch_native"},
            drafts_branch=True,
        )

    def _begin(self, read: ReadBatch) -> None:
        batch = read()
        assert batch is not None
        self._batch: Batch = batch._replace(names=list(map(_sequence, batch.names)))
        self.probe.begin(self._batch.names, batch.q_lens)

    def _judged_forward(self, *arguments: Any, **named: Any) -> Any:
        output = self._forward(*arguments, **named)
        batch = self._batch._replace(replayed=output.can_run_graph)
        self.probe.end(batch, output.logits_output.hidden_states)
        return output

    def _ingest_once(self) -> Any:
        """Makes this turn of SGLang's own loop its last. The loop keeps no state of its own."""
        inputs, self._inputs = self._inputs, []
        self._scheduler.process_input_requests(inputs)
        self._scheduler.gracefully_exit = True
        return self._ingest()

    def reset(self, longest: int, spare: int) -> None:
        """Sizes the allocator as `--max-total-tokens` would, beside the same runner."""
        scheduler, size = self._scheduler, self._runner.page_size
        # It admits a request only with a page to spare, after a prompt of whole pages.
        reach = longest + _MARGIN + 2 * (scheduler.server_args.speculative_num_draft_tokens or 0)
        tokens = (ceil_div(reach, size) + 2 + spare // size) * size
        tokens = min(tokens, self._whole_cache)
        # This stream is not the loop's.
        self._synchronize()
        if not scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("SGLang is not idle")
        sizes = ("max_total_num_tokens", "full_max_total_num_tokens", "swa_max_total_num_tokens")
        scheduler.token_to_kv_pool_allocator.resize(SimpleNamespace(**dict.fromkeys(sizes, tokens)))
        scheduler.max_total_num_tokens = tokens
        if scheduler.is_hybrid_swa:
            scheduler.full_tokens_per_layer = scheduler.swa_tokens_per_layer = tokens
        # Its check for leaks takes the new size from this.
        scheduler._observed_storage()
        # As after minutes of load, when it admits the most. Otherwise it would hardly preempt.
        admission = scheduler.new_token_ratio_tracker
        admission.init = admission.current = admission.min
        # As after its start. An earlier run may have left the right keys in the right slots.
        with torch.inference_mode():
            scheduler.req_to_token_pool.req_to_token.zero_()
            for index in range(len(self.probe.layers)):
                for half in self._runner.token_to_kv_pool.get_kv_buffer(index):
                    half.zero_()
        self._answers.clear()
        self._synchronize()

    def _synchronize(self) -> None:
        self._scheduler.device_module.synchronize()

    def add(self, sequences: range, prompt: list[int], answer: int) -> None:
        """Its front end makes a request of each fork, and they meet in the radix cache."""
        for sequence in sequences:
            sampling = SamplingParams(max_new_tokens=answer, temperature=0)
            sampling.normalize(None)
            unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids")
            request = io_struct.TokenizedGenerateReqInput(
                **dict.fromkeys((*unused, "token_ids_logprob")),
                rid=_request_id(sequence),
                input_ids=array("q", prompt),
                sampling_params=sampling,
                return_logprob=False,
                logprob_start_len=-1,
                top_logprobs_num=0,
                stream=True,
            )
            self._inputs.append(request)

    def abort(self, sequences: range) -> None:
        self._inputs += [io_struct.AbortReq(rid=_request_id(each)) for each in sequences]

    def is_busy(self) -> bool:
        return bool(self._inputs) or not self._scheduler.is_fully_idle()

    def step(self) -> Iterator[tuple[int, Sequence[int]]]:
        scheduler = self._scheduler
        scheduler.gracefully_exit = False
        with scheduler.device_module.StreamContext(scheduler.schedule_stream):
            dispatch_event_loop(scheduler)
        # The judge reads on this stream.
        scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)
        outputs, self._outputs = self._outputs, []
        for output in outputs:
            if isinstance(output, io_struct.BatchTokenIDOutput):
                for row, name in enumerate(output.rids):
                    self._answers[name] += io_struct.row_output_ids(output, row)
                    yield _sequence(name), self._answers[name]


def _batch_tokens(arguments: Any) -> int:
    """More than any batch has, with a graph's padding."""
    schedule, graphs = get_schedule(), get_exec().graph.cuda_graph_config
    prefill = max(schedule.max_prefill_tokens, schedule.chunked_prefill_size or 0)
    rows = max(schedule.max_running_requests, graphs.decode.max_bs or 0)
    decode = rows * (arguments.speculative_num_draft_tokens or 1)
    return int(arguments.context_length + max(prefill, graphs.prefill.max_bs or 0) + decode)


def _no_ports() -> Any:
    """Requests and answers are handed over in this process, so that a run repeats."""
    names = ("tokenizer", "scheduler_input", "detokenizer", "metrics")
    return PortArgs(
        **{f"{name}_ipc_name": f"inproc://{name}" for name in names},
        nccl_port=0,
        tokenizer_worker_ipc_name=None,
        decoupled_spec_ipc_config=None,
        instance_id=f"pagefuzz{os.getpid()}",
    )


def _request_id(sequence: int) -> str:
    """An abort takes every request whose id starts with its own."""
    return f"{sequence}."


def _sequence(request_id: str) -> int:
    return int(request_id[:-1])
