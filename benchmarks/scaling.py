"""Time and peak memory of one decode history, and at ten times its steps, rows and layers.

python benchmarks/scaling.py tenfold --backend benchmarks/small.py:Small --tiny
python benchmarks/scaling.py tenfold --backend fa3
python benchmarks/scaling.py busy --backend fa3
"""

import multiprocessing
import random
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from memory import mebibytes

from pagefuzz.scenario import Bucket, Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._geometry import ceil_div, padding_row

_PAGE_SIZE = 16


class Size(NamedTuple):
    steps: int
    rows: int
    layers: int
    # Contexts are spread evenly up to this length.
    keys: int


# An 8B model at an ordinary load.
BUSY = Size(steps=200, rows=120, layers=1, keys=8000)
BASE = Size(steps=50, rows=12, layers=2, keys=2000)


def decoding(size: Size, is_tiny: bool, graphs: bool) -> Scenario:
    """With `is_tiny`, heads and contexts are small enough for a CPU."""
    q_heads, kv_heads, dim = (4, 1, 16) if is_tiny else (32, 8, 128)
    layers = tuple(
        Layer(id=id, q_heads=q_heads, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5)
        for id in range(size.layers)
    )
    rng, longest = random.Random(0), size.keys // (16 if is_tiny else 1)
    contexts = [rng.randint(longest // 16, longest) for _ in range(size.rows)]
    counts = [ceil_div(context + size.steps, _PAGE_SIZE) for context in contexts]
    pools = (Pool(page_size=_PAGE_SIZE, pages=sum(counts) + 8),)
    free = iter(rng.sample(range(1, pools[0].pages), sum(counts)))
    tables = [tuple(islice(free, count)) for count in counts]
    padded = ceil_div(size.rows, 16) * 16 if graphs else size.rows
    bucket = Bucket(rows=padded, tokens=padded, max_q_len=1) if graphs else None
    padding = [padding_row(1, 1, pools)] * (padded - size.rows)

    def row(request: int, kv_len: int) -> Row:
        pages = tables[request][: ceil_div(kv_len, _PAGE_SIZE)]
        return Row(request=request, q_len=1, kv_len=kv_len, pages=(pages,))

    steps = tuple(
        Step(rows=(*(row(n, c + step) for n, c in enumerate(contexts)), *padding), bucket=bucket)
        for step in range(1, size.steps + 1)
    )
    return Scenario(dtype="bfloat16", layers=layers, pools=pools, steps=steps)


def measure(arguments: Namespace, size: Size) -> str:
    """In a process of its own, after a short history has loaded the kernels."""
    import torch

    from pagefuzz._worker.host import Host
    from pagefuzz._worker.messages import Target

    torch.set_num_threads(1)
    host = Host(Target(arguments.backend))
    graphs, on_gpu = host.info.supports.graphs, host.device.type != "cpu"
    host.run(decoding(Size(2, 2, 1, size.keys), arguments.tiny, graphs))
    scenario = decoding(size, arguments.tiny, graphs)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, started = mebibytes("self", "VmRSS"), time.monotonic()
    verdict = host.run(scenario)
    seconds, resident = time.monotonic() - started, mebibytes("self", "VmHWM") - resident
    if not verdict.checked or verdict.failures:
        raise SystemExit(f"{size} was not judged right: {verdict}")
    on_device = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else 0
    return (
        f"{size.steps:5}  {size.rows:4}  {size.layers:6}  {seconds:7.2f}  "
        f"{verdict.backend_seconds:7.2f}  {resident:8.0f}  {on_device:7.0f}"
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tenfold", "busy"])
    parser.add_argument("--backend", default="fa3")
    parser.add_argument("--tiny", action="store_true", help="small heads and contexts, for a CPU")
    arguments = parser.parse_args()
    larger = (BASE._replace(**{axis: 10 * getattr(BASE, axis)}) for axis in Size._fields[:3])
    print("steps  rows  layers  seconds  playing  host MiB  GPU MiB")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for size in [BUSY] if arguments.what == "busy" else [BASE, *larger]:
            print(pool.submit(measure, arguments, size).result(), flush=True)


if __name__ == "__main__":
    main()
