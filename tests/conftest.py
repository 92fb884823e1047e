import os

import pytest

from pagefuzz._worker.gpu_slots import gpus

# In-process tests run tiny tensors, often beside other workers, where threads only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module", autouse=True)
def hidden_gpus(request):
    """Only the backends' searches and replays use a GPU. Other tests run alike anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_backends.py":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        gpus.cache_clear()
        yield
