"""Which of an operator's flags for `vllm serve` reach the engine that serves the probe."""

import re
from argparse import Namespace
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pagefuzz._errors import UsageError

# Only these: others need weights, more GPUs or the network, or hold secrets, and fixtures store
# the flags.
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
_APPLIED = _NAMES.split()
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
    applied, drafts, left_out, group = list[str](), list[str](), list[str](), list[str]()
    for word in flags:
        if match := re.match(r"--?(?:no[-_])?([A-Za-z][\w-]*)", word):
            name = match[1].replace("_", "-")
            name = _SHORT.get(name, name)
            group = applied if name in _APPLIED else drafts if name in _DRAFTS else []
            if group is not applied and group is not drafts:
                _require_harmless(name)
                left_out.append(match[0])
        group.append(word)
    notes = [f"these flags were left out: {', '.join(left_out)}"] * bool(left_out)
    if drafts:
        given = parsed(drafts)
        tokens = given.spec_tokens or given.speculative_config.get("num_speculative_tokens")
        if not isinstance(tokens, int):
            raise UsageError("vllm: give num_speculative_tokens, since no draft model is read")
        applied += drafting(tokens).split()
        notes.append("drafts come from n-gram lookup, whatever the method; no drafter is tested")
    parsed(applied)
    return applied, notes


def _require_harmless(name: str) -> None:
    """Leaving these out would test other settings than the operator meant."""
    if name == "config":
        raise UsageError("vllm: --config is not read; give the file's keys as flags")
    # Flags of the server alone are unknown here too, so only a near miss is taken for a typo.
    close = get_close_matches(name, [*_APPLIED, *_DRAFTS], 1, 0.88)
    if close and name.replace("-", "_") not in vars(parsed([])):
        raise UsageError(f"vllm: there is no flag --{name}; did you mean --{close[0]}?")
