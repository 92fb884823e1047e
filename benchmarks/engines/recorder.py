"""The host's time in the recorder, for each step and for a save.

python benchmarks/engines/recorder.py [--device cuda]
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from pagefuzz._engines.protocol import Batch, to_host
from pagefuzz._engines.recording import Kind, Recording, Source
from pagefuzz.scenario import Layer

LAYER = Layer(id=0, q_heads=32, kv_heads=8, head_dim=128, scale=128**-0.5)
STEPS = 500
# Rows, queries a row, context and page size.
SHAPES = [(1, 1, 1024, 16), (64, 1, 4096, 16), (256, 1, 8192, 16), (4, 2048, 8192, 16)]
SHAPES += [(64, 1, 4096, 1)]


def measure(device: torch.device, rows: int, q_len: int, context: int, size: int) -> str:
    table = 1 + torch.arange(rows * context // size, dtype=torch.int32, device=device)
    table, positions = table.view(rows, -1), torch.arange(context - q_len, context, device=device)
    slots = (table[:, positions // size] * size + positions % size).flatten()
    kv_lens, names = torch.full((rows,), context, device=device), list(map(str, range(rows)))

    def read() -> Batch:
        copies = to_host(kv_lens), [to_host(table)], [to_host(slots)]
        return Batch(list(names), [q_len] * rows, [0] * rows, *copies)

    hooks, seconds = [], []
    source = Source([Kind(LAYER, "bfloat16", 0, size, None)], device)
    recording = Recording("benchmark", lambda on_batch: hooks.append(on_batch) or source)
    for _ in range(STEPS):
        started = time.perf_counter()
        hooks[0](read)
        seconds.append(time.perf_counter() - started)
        # A real step outlasts its copies.
        torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    recording.finish()
    save, step = time.perf_counter() - started, statistics.median(seconds)
    return f"{rows:>5} {q_len:>7} {context:>7} {size:>4} {step * 1e6:>8.0f} {save:>7.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print(" rows queries context page  step µs  save s")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PAGEFUZZ_RECORD"] = folder
            line = measure(device, *shape)
            if len(list(Path(folder).iterdir())) != 1:
                raise SystemExit("the recorder did not save just once")
        print(line, flush=True)


if __name__ == "__main__":
    main()
