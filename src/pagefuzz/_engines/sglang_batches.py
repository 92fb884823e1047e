"""Reads SGLang's layers, and its runner's batches without changing or waiting for them."""

from typing import Any

from torch import float8_e4m3fn, float8_e5m2

from pagefuzz._engines.protocol import Batch, OnBatch, to_host
from pagefuzz._errors import UsageError
from pagefuzz.scenario._types import CacheDType


def attention_modules(runner: Any) -> list[tuple[Any, Any]]:
    """Each with the module that owns it."""
    # Plug-ins are loaded too early to import this.
    from sglang.srt.layers.radix_attention import RadixAttention

    pairs = ((owner, each) for owner in runner.model.modules() for each in owner.children())
    return [(owner, each) for owner, each in pairs if isinstance(each, RadixAttention)]


def cache_dtype_of(runner: Any) -> CacheDType | None:
    names: dict[Any, CacheDType | None] = {
        runner.dtype: None,
        float8_e4m3fn: "float8_e4m3fn",
        float8_e5m2: "float8_e5m2",
    }
    if runner.kv_cache_dtype not in names:
        cause = f"a cache of {runner.kv_cache_dtype} in a model of {runner.dtype}"
        raise UsageError(f"pagefuzz has no oracle for {cause}")
    return names[runner.kv_cache_dtype]


def backend_of(runner: Any) -> str | None:
    """The registered backend that runs these attention layers without the engine."""
    name = runner.decode_attention_backend_str
    return f"sglang/{name}" if name == runner.prefill_attention_backend_str else None


def pool_of(runner: Any, module: Any) -> int:
    """Sliding layers may have a pool of their own, with slots that those of the first map to."""
    return int(runner.is_hybrid_swa and module.sliding_window_size > 0)


def watch(runner: Any, on_batch: OnBatch) -> None:
    """Calls `on_batch` on the forward stream, before the scheduler may change the table again."""
    forward = runner.forward

    def watched(*arguments: Any, **named: Any) -> Any:
        on_batch(lambda: _copied(runner, *arguments[:1]))
        return forward(*arguments, **named)

    runner.forward = watched


def _copied(runner: Any, batch: Any) -> Batch | None:
    mode, rows, size = batch.forward_mode, batch.batch_size, runner.page_size
    if mode.is_idle() or not batch.rids:
        return None
    if batch.seq_lens_cpu is None:
        raise UsageError("with this drafter, only the device knows how long the requests are")
    # The lengths of a batch that verifies drafts leave out its queries.
    verified = batch.spec_info.draft_token_num if mode.is_target_verify() else 0
    is_uniform = verified or mode.is_decode()
    q_lens = [verified or 1] * rows if is_uniform else list(batch.extend_seq_lens_cpu)
    longest = int(batch.seq_lens_cpu.max()) + verified
    # Its table has a slot for each token, and that of a page's first token names the page.
    firsts = [runner.req_to_token_pool.req_to_token[:, :longest:size][batch.req_pool_indices]]
    slots = [batch.out_cache_loc]
    if runner.is_hybrid_swa:
        for each in (firsts, slots):
            each.append(runner.token_to_kv_pool.translate_loc_from_full_to_swa(each[0]))
    graphs, graph = runner.decode_cuda_graph_runner, None
    if mode.is_cuda_graph() and graphs and graphs.can_run_graph(batch):
        height = min(each for each in graphs.capture_bs if each >= rows)
        graph = height, height * q_lens[0]
    return Batch(
        names=list(batch.rids),
        q_lens=q_lens,
        drafts=[max(0, verified - 1)] * rows,
        kv_lens=to_host(batch.seq_lens + verified if verified else batch.seq_lens),
        tables=[to_host(each // size if size > 1 else each) for each in firsts],
        slots=list(map(to_host, slots)),
        graph=graph,
    )
