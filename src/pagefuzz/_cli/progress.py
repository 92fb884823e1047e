"""A live line on a terminal, and an occasional plain one in a log."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pagefuzz._report.text import printable

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self) -> None:
        console = Console(stderr=True)
        # With FORCE_COLOR, which CI jobs often set, rich takes a log for a terminal.
        self._redraws = sys.stderr.isatty() and console.is_interactive
        self._live = Live(
            console=console, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._redraws:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def show(self, line: str) -> None:
        if self._redraws:
            self._live.update(Text(printable(line), no_wrap=True, overflow="ellipsis"))
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(printable(line), file=sys.stderr, flush=True)

    def print(self, text: str) -> None:
        was_live = self._live.is_started
        self._live.stop()
        print(text, flush=True)
        if was_live:
            self._live.start()
