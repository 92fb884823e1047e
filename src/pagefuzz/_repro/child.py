"""Writes scripts in a process of its own, since that means importing the backend."""

import sys
from pathlib import Path

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._repro.needs import ATTEMPTS
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.script import Writer

# Exact tensors past this many elements would not fit in a bug report.
_MOST_EXACT_ELEMENTS = 2**22


def scripts_for(order: Order) -> list[Script]:
    """Candidates, from the most readable to the most faithful."""
    writer = Writer(order)
    is_small = sum(case.exact_elements() for case in writer.cases) <= _MOST_EXACT_ELEMENTS
    return [writer.script(attempt) for attempt in ATTEMPTS if is_small or not attempt.exact]


def main(exchange: Path) -> None:
    answer: list[Script] | str
    try:
        answer = scripts_for(msgspec.json.decode(exchange.read_bytes(), type=Order))
    except UsageError as error:
        answer = str(error)
    exchange.write_bytes(msgspec.json.encode(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
