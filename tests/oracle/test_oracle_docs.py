import re
from pathlib import Path
from typing import get_args

import torch

from pagefuzz._verdict import Check
from pagefuzz.scenario._supports import JUNK_LEVELS
from pagefuzz.scenario._types import PaddingKind

CONTRACT = (Path(__file__).parents[2] / "docs" / "contract.md").read_text(encoding="utf-8")


def test_the_example_runs_and_passes():
    (example,) = re.findall(r"```python\n(.*?)```", CONTRACT, re.DOTALL)
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(example, names)
    assert names["out"].shape == names["exact"].out.shape


def test_every_check_junk_level_and_kind_of_padding_has_a_row():
    rows = set(re.findall(r"^\| `([\w-]+)` \|", CONTRACT, re.MULTILINE))
    assert {*get_args(Check), *JUNK_LEVELS, *get_args(PaddingKind)} - rows == set()
