"""Keeps a server's last batches, checks cheap rules on them, and saves them as incidents."""

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from pagefuzz._engines.incident import Table, incident_of
from pagefuzz._engines.protocol import Batch, OnBatch, ReadBatch
from pagefuzz._errors import UsageError
from pagefuzz._store.files import require_writable, write_atomically
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._validate import MAX_STEPS

_USUAL_STEPS, _MOST_STEPS = 32, MAX_STEPS // 4
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_FOR_LAST_COPIES = 2.0
# More steps than a stream can queue.
_MOST_IN_FLIGHT = 4096
_log = logging.getLogger("pagefuzz.recorder")


class Kind(NamedTuple):
    """Layers that one incident stands for."""

    layer: Layer
    dtype: str
    pool: int
    page_size: int
    backend: str | None


class Source(NamedTuple):
    kinds: Sequence[Kind]
    device: torch.device


class Recording:
    """Nothing here raises into the server, and no step waits for the device."""

    def __init__(self, engine: str, attach: Callable[[OnBatch], Source | None]) -> None:
        """`attach` has the engine call its argument at each step. None leaves this rank out."""
        self._engine, self._is_on, self._saves = engine, False, 0
        # Batches are counted from the start: those added, checked, and in the last save.
        self._added = self._checked = self._saved = 0
        self._last_look, self._given_reasons = time.monotonic(), set[str]()
        with self._guarded():
            # First, since the signal would kill a process that records nothing.
            self._handle_signal()
            if source := attach(self._add):
                self._start(source)

    def _handle_signal(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        earlier = signal.getsignal(signal.SIGUSR2)

        def handle(*arguments: object) -> None:
            if self._is_on:
                with self._guarded():
                    self._save("on a signal")
            if callable(earlier):
                earlier(*arguments)  # type: ignore[arg-type]

        signal.signal(signal.SIGUSR2, handle)

    def _start(self, source: Source) -> None:
        self._folder = Path(os.environ.get("PAGEFUZZ_RECORD", "."))
        steps = os.environ.get("PAGEFUZZ_RECORD_STEPS", str(_USUAL_STEPS))
        if not (steps.isdecimal() and 0 < int(steps) <= _MOST_STEPS):
            raise UsageError(f"PAGEFUZZ_RECORD_STEPS: give 1 to {_MOST_STEPS}, not {steps!r}")
        if not source.kinds:
            raise UsageError("this model has no attention over K and V pages")
        require_writable(self._folder)
        self._kinds, self._steps = source.kinds, int(steps)
        self._page_sizes = {kind.pool: kind.page_size for kind in source.kinds}
        self._ring, self._copies = deque[tuple[int, Batch]](), Copies(source.device)
        self._is_on = True
        _log.warning("pagefuzz: process %d records to %s", os.getpid(), self._folder)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_on, self._ring = False, deque()
            # A signal's save may fail in the middle of a step, which then fails too.
            if "off" not in self._given_reasons:
                self._given_reasons.add("off")
                is_plain = isinstance(error, UsageError)
                _log.error("pagefuzz: recording is off: %s", error, exc_info=not is_plain)

    def _add(self, read: ReadBatch) -> None:
        if not self._is_on:
            return
        with self._guarded():
            self._check()
            if time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS:
                self._look()
            try:
                if not (batch := read()):
                    return
                self._copies.mark()
            except torch.AcceleratorError:
                # An earlier kernel's fault surfaces at any later call, and will end the server.
                self._save("on a device error")
                raise
            self._added += 1
            self._ring.append((self._added, batch))
            while self._ring[0][0] <= self._checked - self._steps:
                self._ring.popleft()

    def _check(self) -> None:
        """Those batches whose copies have arrived since the last step."""
        arrived = self._copies.arrived()
        while self._checked < arrived:
            _, batch = self._ring[self._checked - self._added]
            self._checked += 1
            for pool, size in self._page_sizes.items():
                if breach := breach_of(batch, pool, size):
                    self._save_once(f"because {breach.rule}", self._checked)

    def _look(self) -> None:
        self._last_look, request = time.monotonic(), self._folder / "save"
        if request.exists():
            # Another worker may have seen it too.
            request.unlink(missing_ok=True)
            self._save("on request")

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.finish("on an exception")
            raise

    def finish(self, reason: str = "at shutdown") -> None:
        if not self._is_on or reason in self._given_reasons:
            return
        with self._guarded():
            # A device that has failed or hangs never sends the rest.
            deadline = time.monotonic() + _SECONDS_FOR_LAST_COPIES
            while self._copies.arrived() < self._added and time.monotonic() < deadline:
                time.sleep(0.01)
            self._save_once(reason)

    def _save_once(self, reason: str, last: int | None = None) -> None:
        """So that a fault at every step cannot fill the disk."""
        if reason not in self._given_reasons:
            self._given_reasons.add(reason)
            self._save(reason, last)

    def _save(self, reason: str, last: int | None = None) -> None:
        last = last or self._copies.arrived()
        batches = [batch for number, batch in list(self._ring) if number <= last][-self._steps :]
        if not batches or last == self._saved:
            return
        self._saved, self._saves = last, self._saves + 1
        stem = f"{self._engine}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{self._saves}"
        for index, kind in enumerate(self._kinds):
            text = msgspec.json.encode(_incident(batches, kind, f"Saved {reason}.")).decode()
            write_atomically(self._folder / f"{stem}-kind{index}.json", text)
        _log.warning("pagefuzz: saved %s-*.json %s", self._folder / stem, reason)


class Copies:
    """Counts the batches that have reached the host. An event cannot be asked after a fault."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            # Ready-made, since a kernel between two copies would hold the stream up.
            self._numbers = torch.arange(_MOST_IN_FLIGHT, device=device).split(1)
            is_far = device.type != "cpu"
            self._on_host = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=is_far)
        self._last_number, self._marks = self._on_host.numpy(), 0

    def mark(self) -> None:
        """A stream copies in order, so this one arrives after the batch's."""
        self._marks += 1
        self._on_host.copy_(self._numbers[self._marks % _MOST_IN_FLIGHT], non_blocking=True)

    def arrived(self) -> int:
        return self._marks - (self._marks - int(self._last_number[0])) % _MOST_IN_FLIGHT


class Breach(NamedTuple):
    rule: str
    # The row, position and slot of each token at fault. Empty if the lengths show it alone.
    tokens: Sequence[tuple[int, int, int]] = ()
    padding: Sequence[int] = ()


def breach_of(batch: Batch, pool: int, page_size: int) -> Breach | None:
    on_host = batch.tables[pool], batch.slots[pool]
    table, slots = (each.numpy() for each in on_host if each is not None)
    q_lens = np.array(batch.q_lens)
    kv_lens = batch.kv_lens.numpy()[: len(q_lens)]
    rows = np.arange(len(q_lens)).repeat(q_lens)
    positions = np.arange(len(rows)) + (kv_lens - q_lens.cumsum())[rows]
    if positions.min() < 0 or positions.max() >= table.shape[1] * page_size:
        return Breach("a length does not fit its row")
    entries, offsets = np.divmod(positions, page_size)
    pages = table[rows, entries]
    live, padding = slots[: len(rows)], slots[len(rows) :]

    def tokens(indices: np.ndarray) -> list[tuple[int, int, int]]:
        return [(int(rows[n]), int(positions[n]), int(live[n])) for n in indices]

    if len(wrong := (live != pages * page_size + offsets).nonzero()[0]):
        return Breach("a slot disagrees with the table", tokens(wrong[:1]))
    # A row's first token in each page that it writes.
    firsts = ((offsets == 0) | (positions == (kv_lens - q_lens)[rows])).nonzero()[0]
    ordered = np.sort(pages[firsts])
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        return Breach("a page has two writers", tokens(firsts[pages[firsts] == repeats[0]][:2]))
    # Engines send padding to no slot, or to page 0.
    if len(stray := padding[padding >= page_size]):
        is_held = np.arange(table.shape[1]) * page_size < kv_lens[:, None]
        for row, entry in np.argwhere(is_held & np.isin(table, stray // page_size))[:1]:
            slot = int(stray[stray // page_size == table[row, entry]][0])
            last = (rows == row).nonzero()[0][-1:]
            return Breach("padding is written to a live page", tokens(last), [slot])
    return None


def _incident(batches: Sequence[Batch], kind: Kind, note: str) -> Table:
    """It ends at the first batch that breaks a rule, since all after that may follow from it."""
    for count, batch in enumerate(batches, 1):
        if breach := breach_of(batch, kind.pool, kind.page_size):
            incident = incident_of(batches[:count], *kind)
            note += f" It ends where {breach.rule}."
            if step := _at_fault(batch, breach, kind):
                incident["steps"].append(step)
                note += " The last step repeats the tokens at fault alone, with their slots."
            return {"note": note} | incident
    return {"note": note} | incident_of(batches, *kind)


def _at_fault(batch: Batch, breach: Breach, kind: Kind) -> Table | None:
    """The batch itself may have been split into steps that each look sound."""
    table, size = batch.tables[kind.pool], kind.page_size
    # A row that has one page twice shows that by itself.
    if table is None or not 0 < len(breach.tokens) == len({row for row, _, _ in breach.tokens}):
        return None
    return {
        "kv_lens": [position + 1 for _, position, _ in breach.tokens],
        "page_table": [table[n, : ceil_div(p + 1, size)].tolist() for n, p, _ in breach.tokens],
        "slot_mapping": [*(slot for _, _, slot in breach.tokens), *breach.padding],
    }
