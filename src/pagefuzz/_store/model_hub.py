"""Finds a model's config.json on disk, or fetches that one file from the Hugging Face Hub."""

import re
from pathlib import Path

from pagefuzz._errors import UsageError
from pagefuzz._worker.process import call

_HUB = "hf://"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def anchored_model(name: str, folder: Path) -> str:
    """A path from `folder`, or a hub id. What could be a mistyped path is never sent to the hub."""
    if name.startswith(_HUB):
        return name
    is_local = name.lower().endswith(".json") or (folder / name.partition("/")[0]).exists()
    return _HUB + name if _HUB_ID.fullmatch(name) and not is_local else str(folder / name)


def config_of(model: str) -> tuple[Path, tuple[str, ...]]:
    """With a note of which revision it is, since a branch moves."""
    if not model.startswith(_HUB):
        if not Path(model).exists():
            raise UsageError(f"{model}: no such file or folder; for a hub id, write {_HUB}ID")
        return Path(model), ()
    path = Path(call("reach the hub", f"{__name__}:_download", name := model.removeprefix(_HUB)))
    return path, (f"the model is {name.partition('@')[0]}@{path.parent.name}",)


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return str(hf_hub_download(repository, "config.json", revision=revision or None))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(
            f"{name}: it is no file, and the hub gave no config.json: {cause}"
        ) from None
