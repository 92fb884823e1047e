"""Writes scripts in a process of its own, since that means importing the backend."""

import pickle
import sys
from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._repro.order import ATTEMPTS, Order, Script
from pagefuzz._repro.script import Writer

# Exact tensors past this many elements would not fit in a bug report.
_MOST_EXACT_ELEMENTS = 2**22


def scripts_for(order: Order) -> list[Script]:
    """Candidates, from the most readable to the most faithful."""
    writer = Writer(order)
    is_small = sum(each.exact_elements() for each in writer.builders) <= _MOST_EXACT_ELEMENTS
    return [writer.script(attempt) for attempt in ATTEMPTS if is_small or not attempt.exact]


def main(exchange: Path) -> None:
    answer: list[Script] | str
    try:
        answer = scripts_for(pickle.loads(exchange.read_bytes()))
    except UsageError as error:
        answer = str(error)
    exchange.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
