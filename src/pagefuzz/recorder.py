"""Records the last steps of a real vLLM, with its real model, as incidents.

PAGEFUZZ_RECORD=FOLDER vllm serve MODEL --worker-cls pagefuzz.recorder.VllmWorker
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from pagefuzz._engines.recording import Recording
from pagefuzz._engines.vllm_recording import attach

__all__ = ["VllmWorker"]


class VllmWorker(Worker):  # type: ignore[misc]
    _recording: Recording | None = None

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self._recording = Recording("vllm", partial(attach, self))
        return times

    def execute_model(self, *arguments: Any, **named: Any) -> Any:
        with self._recording.saving_on_error() if self._recording else nullcontext():
            return super().execute_model(*arguments, **named)

    def shutdown(self) -> None:
        if self._recording:
            self._recording.finish()
        super().shutdown()
