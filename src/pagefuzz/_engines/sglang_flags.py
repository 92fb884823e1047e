"""Which of an operator's flags for `sglang serve` reach the engine that serves the probe."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

from sglang.srt.server_args import ServerArgs

from pagefuzz._engines.flags import NGRAM_NOTE, FlagNames
from pagefuzz._errors import UsageError

_NAMES = """
    dtype context-length attention-backend prefill-attention-backend decode-attention-backend
    kv-cache-dtype page-size triton-attention-num-kv-splits triton-attention-split-tile-size
    enable-lean-attention enable-deterministic-inference disable-flashinfer-autotune
    max-running-requests chunked-prefill-size max-prefill-tokens prefill-max-requests
    prefill-decode-interval enable-mixed-chunk schedule-policy schedule-conservativeness
    retraction-policy disable-overlap-schedule disable-radix-cache radix-eviction-policy
    disable-hybrid-swa-memory stream-interval cuda-graph-config cuda-graph-backend-decode
    cuda-graph-backend-prefill cuda-graph-max-bs cuda-graph-max-bs-decode cuda-graph-max-bs-prefill
    cuda-graph-bs cuda-graph-bs-decode cuda-graph-bs-prefill disable-cuda-graph
    disable-decode-cuda-graph disable-prefill-cuda-graph disable-cuda-graph-padding
    speculative-attention-mode
"""
_DRAFTS = ("speculative-algorithm", "speculative-num-draft-tokens")
# A row's tokens when only its drafter's config says how many.
_USUAL_DRAFT_ROW = 4


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"sglang: {message}")


def _parser() -> ArgumentParser:
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    return parser


def parsed(flags: Sequence[str], model: str = "") -> Namespace:
    return _parser().parse_args([*flags, "--model-path", model])


def drafting(row: int) -> str:
    """A chain, of one draft fewer than the row has tokens."""
    options = {"algorithm": "NGRAM", "num-draft-tokens": row, "ngram-max-bfs-breadth": 1}
    return " ".join(f"--speculative-{key}={value}" for key, value in options.items())


def sort_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    known = [option.lstrip("-") for option in _parser()._option_string_actions]
    # Its parser takes any start of a flag that no other has, as in --speculative-algo.
    starts = Counter(name[:end] for name in known for end in range(1, len(name) + 1))
    kept = [*_NAMES.split(), *_DRAFTS]
    short = {x[:end]: x for x in kept for end in range(1, len(x)) if starts[x[:end]] == 1}
    short = {start: name for start, name in short.items() if start not in known}
    applied, drafts, notes = FlagNames("sglang", _NAMES.split(), _DRAFTS, known, short).split(flags)
    if (given := parsed(drafts)).speculative_algorithm:
        applied += drafting(given.speculative_num_draft_tokens or _USUAL_DRAFT_ROW).split()
        notes.append(NGRAM_NOTE)
    parsed(applied)
    return applied, notes
