"""The backends that have names, and what each needs. Listing them imports no library."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from packaging.version import Version

ENTRY_POINT_GROUP = "pagefuzz.backends"
PLANTED_PREFIX = "planted/"


@dataclass(frozen=True)
class Entry:
    """A registered backend, and what must be there for it to run."""

    target: str
    distribution: str | None = None
    # The library's import name. If the library is not installed, the backend is skipped.
    package: str | None = None
    install: str | None = None
    gpu_only: bool = False
    architectures: tuple[str, ...] = ()
    least_sm: int = 0
    least_version: str | None = None
    # A compiled module that some builds of the library lack.
    extension: str | None = None


def _library(folder: str, distribution: str, package: str, **needs: Any) -> Callable[..., Entry]:
    """Makes entries for the adapters in one folder."""
    base = Entry("", distribution, package, f"pip install {distribution}", gpu_only=True)
    prefix = f"pagefuzz.backends.{folder}."
    return lambda target, **more: replace(base, target=prefix + target, **needs | more)


# flash-attn's setup.py imports torch and the rest, and declares none of them to pip.
_INSTALL_FA2 = (
    "pip install ninja psutil setuptools wheel && pip install --no-build-isolation flash-attn"
)
_torch = _library("torch", "torch", "torch")
_fa2 = _library("flash_attn", "flash-attn", "flash_attn", install=_INSTALL_FA2, least_sm=80)
_fa3 = _library("flash_attn", "vllm", "vllm", architectures=("sm90",))
_vllm_fa2 = _library("flash_attn", "vllm", "vllm", extension="vllm.vllm_flash_attn._vllm_fa2_C")
_fa3_upstream = _library(
    "flash_attn",
    "flash-attn-3",
    "flash_attn_interface",
    install="build hopper/ of the flash-attention repository",
)
# FlashAttention 2 has an early flash_attn.cute too, but not this module of it.
_fa4 = _library(
    "flash_attn",
    "flash-attn-4",
    "flash_attn.cute.paged_kv",
    install="pip install --pre flash-attn-4",
    least_version="4.0.0b43",
)
_flashinfer = _library("flashinfer", "flashinfer-python", "flashinfer", least_sm=75)
_vllm = _library("vllm", "vllm", "vllm")
_indexer = _library("vllm", "vllm", "vllm", least_version="0.35")
_sglang = _library("sglang", "sglang", "sglang")

_BLACKWELL = ("sm100", "sm103", "sm107")
_XQA = ("sm90", *_BLACKWELL, "sm120", "sm121")
_SHIPPED = {
    "tiled": Entry("pagefuzz.backends.tiled:Tiled", "pagefuzz"),
    "tiled-quantized": Entry("pagefuzz.backends.tiled:Quantized", "pagefuzz"),
    "flex": _torch("flex:Flex", gpu_only=False),
    "flex-compiled": _torch("flex_compiled:CompiledFlex"),
    "fa2-varlen": _fa2("fa2:Varlen"),
    "fa2-kvcache": _fa2("fa2:WithKVCache"),
    "vllm-fa2": _vllm_fa2("vllm_fa2:FlashAttention2", least_sm=80),
    "fa3": _fa3("fa3:FlashAttention3"),
    "fa3-fp8": _fa3("fa3:InFP8"),
    "fa3-chunked": _fa3("fa3_chunked:ChunkedPrefill"),
    "fa3-context-parallel": _fa3("fa3:ContextParallel"),
    "fa3-upstream": _fa3_upstream(
        "fa3_upstream:FlashAttention3", architectures=("sm80", "sm86", "sm89", "sm90")
    ),
    "fa3-upstream-fp8": _fa3_upstream("fa3_upstream:InFP8", architectures=("sm90",)),
    "fa4": _fa4("fa4:FlashAttention4", architectures=("sm90", *_BLACKWELL)),
    "fa4-mla": _fa4("fa4:Latent", architectures=_BLACKWELL),
    "flashmla": _fa3("flashmla:Dense", least_version="0.35"),
    "flashmla-sparse": _fa3("flashmla:Sparse", least_version="0.35"),
    "flashmla-fp8": _fa3("flashmla_fp8:SparseFP8", least_version="0.35"),
    "flashinfer-decode": _flashinfer("decode:Decode"),
    "flashinfer-decode-tc": _flashinfer("decode:TensorCoreDecode"),
    "flashinfer-verify": _flashinfer("decode:Verify", least_version="0.7"),
    "flashinfer-decode-auto": _flashinfer("decode:DecodeAuto"),
    "flashinfer-verify-auto": _flashinfer("decode:VerifyAuto", least_version="0.7"),
    "flashinfer-prefill-auto": _flashinfer("prefill:PrefillAuto"),
    "flashinfer-sparse": _flashinfer("sparse:BlockSparse"),
    "flashinfer-pod": _flashinfer("pod:BatchPOD"),
    "flashinfer-rope": _flashinfer("rope:RopeAppend"),
    "flashinfer-batch-attention": _flashinfer("batch:BatchAttention"),
    "flashinfer-cascade": _flashinfer("cascade:Cascade"),
    "flashinfer-chunked": _flashinfer("chunked:Chunked"),
    "flashinfer-prefill-fa2": _flashinfer("prefill:PrefillFA2"),
    "flashinfer-prefill-fa3": _flashinfer("prefill:PrefillFA3", architectures=("sm90",)),
    "flashinfer-mla-fa2": _flashinfer("mla:LatentFA2"),
    "flashinfer-mla-fa3": _flashinfer("mla:LatentFA3", architectures=("sm90",)),
    "flashinfer-xqa": _flashinfer("xqa:Decode", architectures=_XQA),
    "flashinfer-xqa-spec": _flashinfer("xqa:Speculative", architectures=_XQA, least_version="0.7"),
    "flashinfer-cudnn-decode": _flashinfer("cudnn_sdpa:Decode", least_sm=80),
    "flashinfer-cudnn-prefill": _flashinfer("cudnn_sdpa:Prefill", least_sm=80, least_version="0.7"),
    "vllm-indexer-topk": _indexer("indexer:TopK"),
    "vllm-indexer-topk-per-row": _indexer("indexer:TopKPerRow"),
}

_TRITON = {
    "vllm-triton": _vllm("triton_kernels:UnifiedAttention"),
    "vllm-triton-int4": _vllm("triton_int4:Int4", least_version="0.35"),
    "vllm-engine": _vllm("engine:Engine"),
    "vllm-indexer-triton": _indexer("indexer:TritonLogits", least_sm=89),
    "vllm-indexer-slots": _indexer("indexer:Slots"),
    "sglang-decode": _sglang("triton_kernels:Decode"),
    "sglang-extend": _sglang("triton_kernels:Extend"),
}


class _Engine(NamedTuple):
    entry: Entry
    releases: tuple[str, ...]


# `ENGINE/NAME` is the backend that the engine's own registry has under that name.
ENGINES = {
    "vllm": _Engine(_vllm("declared:adapter"), ("0.35", "0.36")),
    "sglang": _Engine(_sglang("declared:adapter"), ("0.5.23", "1.0")),
}
_ENGINE_BACKEND = re.compile(rf"({'|'.join(ENGINES)})/([\w-]+)")
# An engine takes long to import, and these are known to need a GPU without that.
_GPU_KERNELS = re.compile(r"(flash_attn|flashinfer|triton|triton_attn)(_mla)?|fa[34]|flashmla")
_INTERPRETABLE = ("vllm/triton_attn", "sglang/triton")
_FLASHINFER = ("flashinfer-decode-tc", "flashinfer-prefill-fa2", "flashinfer-mla-fa2")
_KERNELS_UNDER = {
    **dict.fromkeys(("vllm/flash_attn", "vllm/flash_attn_mla", "sglang/fa3"), ("fa3",)),
    **dict.fromkeys(("vllm/flashinfer", "sglang/flashinfer"), _FLASHINFER),
    **dict.fromkeys(("vllm/triton_attn", "vllm-engine"), ("vllm-triton",)),
    "sglang/triton": ("sglang-decode", "sglang-extend"),
}


def kernels_under(spec: str) -> tuple[str, ...]:
    """The adapters that call an engine backend's kernels without its glue."""
    return _KERNELS_UNDER.get(spec, ())


def _with_interpreter(entry: Entry) -> Entry:
    """Triton's interpreter runs a kernel on a CPU, but so slowly that the user must ask for it."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return replace(entry, gpu_only=False)
    return replace(entry, install=f"{entry.install}; TRITON_INTERPRET=1 runs it without a GPU")


def why_unavailable(entry: Entry, architecture: str) -> str | None:
    """Why a backend is skipped here. Nothing is imported, so a failed import is never a skip."""
    if entry.gpu_only and architecture == "cpu":
        return f"it needs a CUDA GPU, and the library ({entry.install})"
    if entry.architectures and architecture not in entry.architectures:
        return f"it needs {' or '.join(entry.architectures)}, not {architecture}"
    if architecture.startswith("sm") and int(architecture[2:]) < entry.least_sm:
        return f"it needs sm{entry.least_sm} or later, not {architecture}"
    version = installed_version(entry)
    # A source checkout has no metadata.
    if entry.package and not version and not _is_module(entry.package):
        return f"{entry.distribution} is not installed ({entry.install})"
    if version and entry.least_version and Version(version) < Version(entry.least_version):
        return f"it needs version {entry.least_version} of its library, and {version} is here"
    if entry.extension and not _is_module(entry.extension):
        return f"this build of {entry.distribution} has no {entry.extension}"
    return None


def _is_module(name: str) -> bool:
    """Imports none of its parents. A folder without `__init__.py` does not count."""
    top, *parts = name.split(".")
    found = importlib.util.find_spec(top)
    for part in parts:
        found = found and PathFinder.find_spec(part, list(found.submodule_search_locations or ()))
    return bool(found and found.origin)


def installed_version(entry: Entry | None) -> str | None:
    if entry and entry.distribution:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(entry.distribution)
    return None


def registered() -> dict[str, Entry]:
    """Shipped backends, and those that installed packages offer through an entry point."""
    offered = {
        point.name: Entry(_target_of(point.value), point.dist.name if point.dist else None)
        for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    }
    shipped = _SHIPPED | {name: _with_interpreter(entry) for name, entry in _TRITON.items()}
    return shipped | {name: entry for name, entry in offered.items() if name not in shipped}


def _target_of(entry_point_value: str) -> str:
    """Packaging allows spaces and extras there, as in `module : object [extra]`."""
    return entry_point_value.partition("[")[0].replace(" ", "")


def entry_of(spec: str) -> Entry | None:
    if (entry := registered().get(spec)) or not (named := _ENGINE_BACKEND.fullmatch(spec)):
        return entry
    entry = replace(ENGINES[named[1]].entry, gpu_only=bool(_GPU_KERNELS.fullmatch(named[2])))
    return _with_interpreter(entry) if spec in _INTERPRETABLE else entry


def is_registered(spec: str) -> bool:
    return bool(entry_of(spec)) or (spec.startswith(PLANTED_PREFIX) and ":" not in spec)
