"""Memory: the oracle's as the context grows, and a search's as its scenarios go by.

python benchmarks/memory.py oracle
python benchmarks/memory.py search --backend benchmarks/small.py:Small
"""

import multiprocessing
import re
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from pagefuzz._search.job import Job
from pagefuzz._search.report import BackendReport
from pagefuzz._search.search import Search
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import load_ledger
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker

_LEDGER = Path(__file__).parents[1] / "regressions"
# Llama 3 8B
_Q_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16


def mebibytes(process: object, field: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 2**10


def gpu_mebibytes(process: int) -> str:
    """As the driver counts them, so with the context, its graphs and what torch has cached."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    return dict(line.split(", ") for line in lines).get(str(process), "?")


def oracle(arguments: Namespace) -> None:
    import torch

    from pagefuzz.oracle import reference

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    print(f"{'context':>8}  {'queries':>7}  MiB beyond the cache, on {device}")
    for context in (2**14, 2**15, 2**16, 2**17):
        pages = context // _PAGE_SIZE
        shape = (2, pages, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        k, v = torch.randn(shape, dtype=torch.bfloat16, device=device)
        table = torch.randperm(pages, device=device)[None]
        for queries in arguments.queries:
            q = k.new_ones(queries, _Q_HEADS, _HEAD_DIM)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            else:
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = torch.cuda.memory_allocated() / 2**20 if on_gpu else mebibytes("self", "VmRSS")
            reference(q, k, v, table, torch.tensor([context]), torch.tensor([0, queries]), 0.1)
            peak = (
                torch.cuda.max_memory_allocated() / 2**20 if on_gpu else mebibytes("self", "VmHWM")
            )
            print(f"{context:8}  {queries:7}  {peak - before:.0f}")


def search(arguments: Namespace) -> None:
    report, every = BackendReport(backend=arguments.backend), max(1, arguments.scenarios // 20)
    # The producer has ended by the time that the last scenario is counted.
    marks = [*range(every, arguments.scenarios, every), arguments.scenarios - 1]
    print(f"{'scenarios':>9}  {'search':>7}  {'drawing':>7}  {'backend':>7}  {'GPU':>7}  (MiB)")
    with Worker(Target(arguments.backend)) as worker, tempfile.TemporaryDirectory() as folder:

        def show() -> None:
            backend = worker._child._process._process
            (producer,) = set(multiprocessing.active_children()) - {backend}
            sizes = (
                f"{mebibytes(pid, 'VmRSS'):7.0f}" for pid in ("self", producer.pid, backend.pid)
            )
            on_gpu = f"{gpu_mebibytes(backend.pid):7}" if worker.info.device == "cuda" else ""
            print(f"{report.scenarios:9}", *sizes, on_gpu, sep="  ", flush=True)

        sizes = None if arguments.serving else "small"
        settings = Settings(seed=1, examples=arguments.scenarios, sizes=sizes, regressions=folder)
        job = Job(target=worker.target, settings=settings, huge_pools=False)
        for event in Search(worker, job, load_ledger(_LEDGER)):
            report = report.after(event)
            if marks and report.scenarios >= marks[0]:
                del marks[0]
                show()
    print(f"{len(report.findings)} findings")
    for finding in report.findings:
        print(msgspec.json.encode(finding.fixture).decode())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["oracle", "search"])
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--backend", default="tiled")
    parser.add_argument("--scenarios", type=int, default=100_000)
    parser.add_argument("--serving", action="store_true", help="with serving sizes, which are slow")
    arguments = parser.parse_args()
    (oracle if arguments.what == "oracle" else search)(arguments)


if __name__ == "__main__":
    main()
