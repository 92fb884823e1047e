"""An incident on other data and with its pages elsewhere, since one run can hide a fault."""

from collections.abc import Iterator
from random import Random
from typing import Any

from msgspec.structs import replace

from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._edits import move_blocks, named_blocks
from pagefuzz.scenario._logits import within_logits

# In words; the changes to its data; and where its pages go. A given table may be what matters, so
# every kind of data is also tried with it.
_VARIANTS: tuple[tuple[str, dict[str, Any], str | None], ...] = (
    ("values that count the keys seen", {"queries": "comb", "values": "spiky"}, None),
    ("sharp, random queries", {"queries": "plain", "gain": 8.0}, None),
    ("other data", {"recipe": 2}, None),
    ("its pages in rising order", {}, "rising"),
    ("its pages shuffled", {}, "shuffled"),
)


def variants(scenario: Scenario, supports: Supports) -> Iterator[tuple[str, Scenario]]:
    """Lengths, layers and the sizes of pools stay, so none needs another compile."""
    for number, (what, changes, order) in enumerate(_VARIANTS, 1):
        seed = (scenario.data.seed + number) % 2**32
        other = replace(scenario, data=replace(scenario.data, seed=seed, **changes))
        for index, pool in enumerate(scenario.pools if order else ()):
            used, blocks = named_blocks(scenario, index), pool.pages // pool.pages_per_block
            places = range(blocks)
            chosen = places if order == "rising" else Random(seed).sample(places, len(used))
            other = move_blocks(other, index, dict(zip(used, chosen, strict=False)), blocks)
        yield what, within_logits(other, supports.max_logit)
