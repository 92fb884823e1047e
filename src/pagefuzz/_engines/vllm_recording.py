"""Keeps the last batches of vLLM's model runner, and writes an incident for each kind of layer."""

import json
import logging
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from pagefuzz._engines.incident import incident_of
from pagefuzz._engines.protocol import Batch
from pagefuzz._engines.vllm_batches import backend_of, cache_dtype_of, watch
from pagefuzz._errors import UsageError
from pagefuzz._store.files import require_writable, write_atomically
from pagefuzz._store.model_keys import usual_values
from pagefuzz.scenario import Layer

_USUAL_STEPS = 32
_SECONDS_BETWEEN_LOOKS = 1.0


class Recording:
    def __init__(self, runner: Any) -> None:
        """Whatever can be refused is refused now, before the server takes requests."""
        self._folder = Path(os.environ.get("PAGEFUZZ_RECORD", "."))
        steps = os.environ.get("PAGEFUZZ_RECORD_STEPS", str(_USUAL_STEPS))
        if not steps.isdecimal() or not int(steps):
            raise UsageError(f"PAGEFUZZ_RECORD_STEPS: {steps!r} is not a count of steps")
        require_writable(self._folder)
        self._runner, self._batches = runner, deque[Batch](maxlen=int(steps))
        self._last_look, self._saves, self._is_saved = time.monotonic(), 0, True
        modules = runner.vllm_config.compilation_config.static_forward_context
        # The pool and the backend of the first layer of each kind.
        self._kinds: dict[Layer, tuple[int, str | None]] = {}
        for pool, group in enumerate(runner.kv_cache_config.kv_cache_groups):
            for module in map(modules.get, group.layer_names):
                if hasattr(module, "attn_backend") and not module.attn_backend.is_mla():
                    self._kinds.setdefault(_layer_of(module), (pool, backend_of(module)))
        if not self._kinds:
            raise UsageError(
                "pagefuzz records attention over K and V pages, which this model lacks"
            )
        watch(runner, self._add)

    def _add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self._is_saved = False
        if time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self._last_look = time.monotonic()
            with suppress(OSError):
                (self._folder / "save").unlink()
                self.save()

    def save(self) -> None:
        """A full disk must not stop a server, so a failure is logged."""
        if self._is_saved:
            return
        # After a fault on the device this raises, and the copies made before it still stand.
        with suppress(RuntimeError):
            torch.accelerator.synchronize()
        self._is_saved, self._saves = True, self._saves + 1
        stem = f"vllm-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{self._saves}"
        dtype = str(self._runner.dtype).removeprefix("torch.")
        for index, (layer, (pool, backend)) in enumerate(self._kinds.items()):
            size = self._runner.block_tables.block_sizes[pool]
            incident = incident_of(self._batches, layer, dtype, pool, size, backend)
            try:
                write_atomically(self._folder / f"{stem}-kind{index}.json", json.dumps(incident))
            except UsageError as error:
                logging.getLogger(__name__).error("the recording was not saved: %s", error)


def _layer_of(module: Any) -> Layer:
    slopes, heads = getattr(module.impl, "alibi_slopes", None), module.num_heads
    layer = Layer(
        id=0,
        q_heads=heads,
        kv_heads=module.num_kv_heads,
        head_dim=module.head_size,
        v_head_dim=None if module.head_size_v == module.head_size else module.head_size_v,
        scale=module.impl.scale,
        window=module.sliding_window,
        chunk=getattr(module, "attention_chunk_size", None),
        softcap=getattr(module.impl, "logits_soft_cap", None) or None,
        alibi=None if slopes is None else tuple(slopes.tolist()),
        cache_dtype=cache_dtype_of(module),
    )
    # The real ones are weights.
    return replace(layer, sinks=usual_values("sinks", heads, 0)) if module.has_sink else layer
