"""Rotary embeddings fused into the cache write, from the table to the repro script."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from building import eager, layer, pool, row, scenario
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write
from interpreting import needs_the_interpreter
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.llama.modeling_llama import rotate_half

from pagefuzz._data.rotary import cos_sin, table_key, turned_back
from pagefuzz._store.fixture import load_fixture
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.testing import step_tensors

FUSED_ROPE = Path(__file__).parent / "backends" / "fused_rope.py"
ADAPTER = """
import torch

from pagefuzz import Supports
from pagefuzz.backends.tiled import Tiled


class Fused(Tiled):
    supports = Supports(
        head_dims=[32], max_kv_len=200, max_rows=4, rotary=["neox"], scratch_page=True
    )

    def __init__(self, model, cache, limits):
        super().__init__(model, cache, limits)
        self.cos_sin = model.cos_sin

    def rotated(self, layer, x, shift):
        if not layer.rotary:
            return x
        rows = self.batch.rows
        positions = [max(0, r.kv_len - r.q_len + i + shift) for r in rows for i in range(r.q_len)]
        cos, sin = self.cos_sin[layer.id][positions, None].chunk(2, -1)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def write(self, layer, k, v):
        super().write(layer, self.rotated(layer, k, {k}), v)

    def attend(self, layer, q, out):
        return super().attend(layer, self.rotated(layer, q, {q}), out)
"""
BACKEND = "--backend=kernel.py:Fused"


def two_rows(**options):
    step = eager(row(0, 3, 20, [3, 1]), row(None, 1, 0, []), row(1, 1, 7, [2]))
    pools = [pool(page_size=16, pages=4)]
    return scenario(step, layers=[layer(head_dim=32, **options)], pools=pools, off_grid=True)


@pytest.mark.parametrize("kind", ["neox", "interleaved", "partial"])
def test_transformers_rotates_what_was_turned_back_to_the_same_bits(kind):
    rotary, positions = layer(head_dim=25, rotary=kind), torch.tensor([0, 1, 2, 77, 2**20 - 1])
    dim, vectors = table_key(rotary)[0], torch.randn(5, 3, 25).half()
    cos, sin = cos_sin(rotary, positions)[:, None].half().chunk(2, -1)
    given = turned_back(rotary, vectors, positions)
    x, rest = given[..., :dim], given[..., dim:]
    if kind == "interleaved":
        x = x * cos.repeat_interleave(2, -1) + rotate_every_two(x[None])[0] * sin.repeat_interleave(
            2, -1
        )
    else:
        x = x * cos.repeat(1, 1, 2) + rotate_half(x) * sin.repeat(1, 1, 2)
    assert not torch.equal(given, vectors)
    assert torch.equal(torch.cat([x, rest], -1), vectors)


def test_no_two_positions_turn_alike():
    table = cos_sin(layer(head_dim=64, rotary="neox"), torch.arange(2**15))
    assert len(table.unique(dim=0)) == 2**15


def test_another_layers_table_is_found(pagefuzz, tmp_path):  # noqa: F811
    code = ADAPTER.format(k=0, q=0).replace("cos_sin[layer.id]", "cos_sin[min(self.cos_sin)]")
    write(tmp_path, {"kernel.py": code})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=100", "-x")
    assert status == 1, output
    assert "several layers" in load_fixture(*saved(tmp_path)).needs


def test_a_calls_tensors_are_rotated_already():
    assert torch.equal(step_tensors(two_rows(rotary="neox"))["q"], step_tensors(two_rows())["q"])


@needs_the_interpreter
def test_sglangs_fused_kernel_agrees(monkeypatch):
    if find_spec("sglang") is None:
        pytest.skip("sglang is not installed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    fp8 = {"cache_dtype": "float8_e4m3fn", "k_scale": 0.75}
    cases = [two_rows(rotary="neox"), two_rows(rotary="interleaved", **fp8)]
    with Worker(Target(f"{FUSED_ROPE}:FusedRope", "cpu")) as worker:
        assert [(each.calls, each.failures) for each in map(worker.run, cases)] == [(1, ())] * 2


def test_a_right_adapter_is_clean(pagefuzz, tmp_path):  # noqa: F811
    write(tmp_path, {"kernel.py": ADAPTER.format(k=0, q=0)})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40")
    assert status == 0, output
    assert "rotary embeddings: " in output


@pytest.mark.parametrize(
    ("shifts", "check", "diagnosis"),
    [
        ({"k": -1, "q": 0}, "cache", "rotated the new key wrongly"),
        ({"k": 0, "q": -1}, "output", "rotated its query as for position 0, not 1"),
    ],
)
def test_a_wrong_position_is_found_and_scripted(pagefuzz, tmp_path, shifts, check, diagnosis):  # noqa: F811
    write(tmp_path, {"kernel.py": ADAPTER.format(**shifts)})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    fixture = load_fixture(path)
    assert (fixture.failure.check, fixture.needs) == (check, ("a rotary embedding",))
    assert diagnosis in output
    assert pagefuzz("repro", str(path), BACKEND, "--output=script.py")[0] == 0
    assert run([sys.executable, "script.py"], tmp_path)[0] != 0
    script = (tmp_path / "script.py").read_text()
    write(tmp_path, {"script.py": script.replace("i + shift", "i")})
    assert run([sys.executable, "script.py"], tmp_path) == (0, "passed\n")


def test_a_function_cannot_declare_it(pagefuzz, tmp_path):  # noqa: F811
    function = "import pagefuzz\n@pagefuzz.supports(rotary=['neox'])\ndef f(q, **rest): ...\n"
    write(tmp_path, {"kernel.py": function})
    status, output = pagefuzz("fuzz", "--backend=kernel.py:f")
    assert (status, "only a class adapter" in output) == (2, True), output
