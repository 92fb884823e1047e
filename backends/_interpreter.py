"""What the vLLM and SGLang adapters need in order to run on a CPU, under Triton's interpreter."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

import torch
import triton

from pagefuzz import Layer, Supports, Unsupported
from pagefuzz.backends._common import to_fp8
from pagefuzz.backends._launch import launch

INTERPRETED = triton.knobs.runtime.interpret
MAX_INTERPRETED_HEADS = 12


def on_interpreter(on_gpu: Supports, max_q_len: int, max_kv_len: int) -> Supports:
    """It is slow. It is also wrong in a bfloat16 dot product, and with e5m2's subnormals."""
    return replace(
        on_gpu,
        devices=["cpu"],
        dtypes=["float16"],
        cache_dtypes=["float8_e4m3fn"],
        groups=(1, 2, 3, 4),
        max_rows=3,
        max_q_len=max_q_len,
        max_kv_len=max_kv_len,
        compiles_on=[],
    )


def prepare_interpreter(layers: list[Layer]) -> None:
    if INTERPRETED:
        if sum(layer.q_heads for layer in layers) > MAX_INTERPRETED_HEADS:
            raise Unsupported(f"over {MAX_INTERPRETED_HEADS} heads are too slow to interpret")
        make_launches_recordable()
        cast_to_e4m3_as_gpus_do()


@contextmanager
def without_torchvision() -> Iterator[None]:
    """SGLang imports it for images, and its wheels do not load beside a CPU build of torch."""
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.functional"]
    if importlib.util.find_spec(names[0]):
        yield
        return
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # It keeps this answer.
    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


@cache
def make_launches_recordable() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **kwargs: launch(run, *args, **kwargs)


@cache
def cast_to_e4m3_as_gpus_do() -> None:
    """The interpreter's cast does not saturate, and loses the carry when it rounds up."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def converted(numbers: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target != triton.language.float8e4nv or numbers.dtype.kind != "f":
            return convert(numbers, source, target, rounding)
        return to_fp8(torch.tensor(numbers), 1.0, torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = converted


@cache
def keep_flags_boolean() -> None:
    """The interpreter spreads a comparison of two scalars as integers, which no mask may be."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def spread(builder: Any, kind: Any, scalar: Any) -> Any:
        is_flag = scalar.data.dtype == bool
        flag = TensorHandle(scalar.data, triton.language.int1) if is_flag else scalar
        return splat(builder, kind, flag)

    InterpreterBuilder.create_splat = spread
