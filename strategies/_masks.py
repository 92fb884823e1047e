"""Draft trees, spans and other masks, laid over the rows of finished steps."""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from pagefuzz.scenario import Row, Scenario, Step
from pagefuzz.scenario._features import BY_FIELD, conflicts_of
from pagefuzz.scenario._geometry import buffer_tokens, cached_layers, context_limit, span_mask
from pagefuzz.strategies._costs import Budget
from pagefuzz.strategies._numbers import near_edge, spread

_MOST_MASKED_QUERIES = 300
_MOST_MASK_DIGITS = 2**17


def with_masks(scenario: Scenario, kind: str, seeds: Sequence[int], budget: Budget) -> Scenario:
    """Each step's masks are expanded from its seed. A seed of 0 leaves the step as it is."""
    if not any(seeds) or any(BY_FIELD[other].is_in(scenario) for other in conflicts_of("mask")):
        return scenario
    if kind == "span" and BY_FIELD["causal"].is_in(scenario):
        return scenario  # Spans are the exceptions in a causal prompt.
    room = budget.most_cached // 4 // len(scenario.steps) // len(cached_layers(scenario))
    most_tokens = room // context_limit(scenario)
    draw = {"tree": _tree, "span": _spans, "custom": _custom}[kind]

    def masked_row(rng: Random, row: Row) -> Row:
        if row.is_padding or row.q_len > _MOST_MASKED_QUERIES or rng.random() < 0.15:
            return row
        return replace(row, mask=draw(rng, row))

    def masked(step: Step, seed: int) -> Step:
        if not seed or buffer_tokens(step) > most_tokens:
            return step
        rng = Random(seed)
        return replace(step, rows=tuple(masked_row(rng, row) for row in step.rows))

    return replace(scenario, steps=tuple(map(masked, scenario.steps, seeds)))


def likely_mask_seed(rng: Random) -> int:
    return rng.getrandbits(32) if rng.random() < 0.85 else 0


def _tree(rng: Random, row: Row) -> tuple[str, ...]:
    """Parents come before their children. Parent -1 is the last token of the context."""
    size, shape, fan_out = row.q_len, rng.randrange(4), rng.randint(2, 4)
    lines: list[str] = []
    for node in range(size):
        parent = (
            rng.randint(-1, node - 1),
            (node - 1) // fan_out,
            max(-1, node - fan_out),
            node - 1 if rng.random() < 0.7 else rng.randint(-1, node - 1),
        )[shape]
        inherited = lines[parent][:node] if parent >= 0 else "0" * node
        lines.append(inherited + "1".ljust(size - node, "0"))
    return tuple(lines)


def _spans(rng: Random, row: Row) -> tuple[str, ...] | None:
    """Images among text. Some touch each other, or an end of the row's new tokens."""
    spans, start, longest = [], row.kv_len - row.q_len, rng.choice((4, row.q_len, row.q_len))
    while start < row.kv_len:
        start += rng.choice((0, 1, spread(rng, 1, row.q_len)))
        spans.append(range(start, start + near_edge(rng, 2, longest)))
        start = spans[-1].stop
    return span_mask(row, spans)


def _custom(rng: Random, row: Row) -> tuple[str, ...]:
    """Lines are built as integers, whose lowest bit is the row's last key."""
    q_len, most = row.q_len, min(row.kv_len, _MOST_MASK_DIGITS // row.q_len)
    width = rng.choice((q_len, most, max(q_len, near_edge(rng, q_len, most))))
    everything, block = (1 << width) - 1, spread(rng, 2, q_len + 1)
    start, end = sorted(rng.randint(0, width) for _ in range(2))
    hole, style = (1 << end) - (1 << start), rng.randrange(5)
    lines = []
    for later in reversed(range(q_len)):
        causal = everything >> later << later
        match style:
            case 0:  # blocks that see all of themselves, as image tokens do
                seen = everything >> later // block * block << later // block * block
            case 1:  # a run that no query sees, as when only the first and last keys are kept
                seen = causal & ~hole
            case 2:  # items packed into one row, which see the context and not each other
                item_start = min(q_len, (later // block + 1) * block)
                seen = causal & ~((1 << q_len) - (1 << item_start))
            case 3:
                seen = causal & rng.getrandbits(width)
            case _:
                seen = rng.getrandbits(width) if rng.random() < 0.8 else 0
        lines.append(format(seen | 1 << later, f"0{width}b"))
    return tuple(lines)
