"""Parsers for option values, shared by the command line and the pytest plug-in."""

import math
from argparse import ArgumentTypeError
from typing import Literal, get_args

DTYPE_NAMES = {"float16": "float16", "fp16": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}
OptInCompile = Literal["softcap", "sinks", "alibi", "fp8", "masks", "page_size", "group"]
OPT_IN_COMPILES = get_args(OptInCompile)
# As in the scenario types, which `--help` has no time to import.
OPT_IN_CHECKS = ("repeat", "batch-invariance", "invalid")
DEFAULT_SECONDS = 60.0
DEFAULT_TIMEOUT = 60.0


def seconds(text: str) -> float:
    value = float(text)
    if not (0 < value < math.inf):
        raise ArgumentTypeError(f"{text} is not a positive number of seconds")
    return value


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def head_dim(text: str) -> int:
    if positive(text) > 576:
        raise ArgumentTypeError(f"{text} is past the largest head size, 576")
    return int(text)


def dtype(text: str) -> str:
    if text not in DTYPE_NAMES:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(DTYPE_NAMES)}")
    return DTYPE_NAMES[text]


def shard(text: str) -> str:
    """The shard's number, which names its stream of scenarios."""
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return str(int(number))
