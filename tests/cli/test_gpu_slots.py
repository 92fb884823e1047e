"""With a mocked list of GPUs."""

import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pagefuzz._worker import gpu_slots, worker
from pagefuzz._worker.messages import Gpu, Target

GIB = 2**30
GPUS = [Gpu("large", 13 * GIB), Gpu("tiny", 2 * GIB), Gpu("middle", 8 * GIB)]


@pytest.fixture(autouse=True)
def _slots_of_our_own(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_gpu_has_a_slot_for_every_4_gib_and_at_least_one():
    assert Counter(index for index, _ in gpu_slots.slots(GPUS)) == {0: 3, 1: 1, 2: 2}


def test_workers_fill_the_gpus_evenly_and_one_too_many_waits(monkeypatch):
    monkeypatch.setattr(worker, "gpus", lambda: GPUS)
    monkeypatch.setattr(worker, "Child", lambda target: SimpleNamespace(info=None, close=list))
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        holding = [stack.enter_context(worker.Worker(Target("tiled"))) for _ in range(6)]
        assert [each.target.gpu for each in holding] == [0, 1, 2, 0, 2, 0]
        worker.Worker(Target("tiled", "cpu")).close()
        late = pool.submit(worker.Worker, Target("tiled"))
        assert wait([late], timeout=0.5).not_done
        holding[4].close()
        assert stack.enter_context(late.result(timeout=60)).target.gpu == 2


def test_a_slot_holds_across_processes_until_its_holder_is_killed():
    holding = """
from pagefuzz._worker.messages import Gpu
from pagefuzz._worker.gpu_slots import take_slot
with take_slot([Gpu("tiny", 1)]):
    input("holding\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding], **pipes) as holder:
        assert holder.stdout.readline() == b"holding\n"
        # This process numbers the GPUs in another way, as with CUDA_VISIBLE_DEVICES.
        with gpu_slots.take_slot(GPUS[1:]) as index:
            assert index == 1
        holder.send_signal(signal.SIGKILL)
    with gpu_slots.take_slot(GPUS[1:]) as index:
        assert index == 0
