"""Which of an operator's flags for `vllm serve` reach the engine that serves the probe."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pagefuzz._engines.flags import NGRAM_NOTE, FlagNames
from pagefuzz._errors import UsageError

_NAMES = """
    dtype max-model-len enforce-eager optimization-level performance-mode compilation-config
    cudagraph-capture-sizes max-cudagraph-capture-size kernel-config enable-flashinfer-autotune
    attention-backend attention-config block-size kv-cache-dtype kv-cache-dtype-skip-layers
    enable-prefix-caching prefix-caching-hash-algo prefix-cache-retention-interval
    prefix-match-unit disable-hybrid-kv-cache-manager max-num-batched-tokens
    max-num-scheduled-tokens max-num-seqs max-num-active-seqs enable-chunked-prefill
    long-prefill-token-threshold long-prefill-token-threshold-adaptive scheduling-policy
    scheduler-reserve-full-isl watermark cache-aware-admission-window
    cache-aware-admission-threshold async-scheduling async-scheduling-depth stream-interval
"""
_DRAFTS = ("speculative-config", "spec-tokens")
_SHORT = {"cc": "compilation-config", "ac": "attention-config", "sc": "speculative-config"}
_SHORT |= dict.fromkeys(("O", "O0", "O1", "O2", "O3"), "optimization-level")


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"vllm: {message}")


def _parser() -> Any:
    return EngineArgs.add_cli_args(_Parser(add_help=False))


def parsed(flags: Sequence[str]) -> Namespace:
    arguments: Namespace = _parser().parse_args(list(flags))
    return arguments


def drafting(tokens: int) -> str:
    options = {"method": "ngram", "num_speculative_tokens": tokens, "prompt_lookup_max": 2}
    return " ".join(f"-sc.{key}={value}" for key, value in options.items())


def sort_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    known = [name.replace("_", "-") for name in vars(parsed([]))]
    applied, drafts, notes = FlagNames("vllm", _NAMES.split(), _DRAFTS, known, _SHORT).split(flags)
    if drafts:
        given = parsed(drafts)
        tokens = given.spec_tokens or given.speculative_config.get("num_speculative_tokens")
        if not isinstance(tokens, int):
            raise UsageError("vllm: give num_speculative_tokens, since no draft model is read")
        applied += drafting(tokens).split()
        notes.append(NGRAM_NOTE)
    parsed(applied)
    return applied, notes
