"""What passes between the command and the process that writes its scripts."""

import msgspec

from pagefuzz._store.fixture import Fixture


class Order(msgspec.Struct, kw_only=True):
    """`fixture` holds the failure as it was just seen, and where."""

    spec: str
    fixture: Fixture
    device: str
    timeout: float
    runs: int


class Script(msgspec.Struct, kw_only=True):
    text: str
    # How its tensors are made, in words.
    data: str
    copied_files: list[str]
    # Folders that hold libraries which it imports, but which are not installed.
    python_path: list[str]
