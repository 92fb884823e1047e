"""Records the last steps of a real vLLM, with its real model, as incidents.

PAGEFUZZ_RECORD=FOLDER vllm serve MODEL --worker-cls pagefuzz.recorder.VllmWorker
"""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from pagefuzz._engines.vllm_recording import Recording

__all__ = ["VllmWorker"]


class VllmWorker(Worker):  # type: ignore[misc]
    _recording: Recording | None = None

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        # Every tensor-parallel rank has the same batches.
        if self.rank == 0:
            self._recording = Recording(self.model_runner)
        return times

    def execute_model(self, *arguments: Any, **named: Any) -> Any:
        try:
            return super().execute_model(*arguments, **named)
        except Exception:
            if self._recording:
                self._recording.save()
            raise

    def shutdown(self) -> None:
        if self._recording:
            self._recording.save()
        super().shutdown()
