"""What a script holds of an adapter's source."""

import sys
from textwrap import dedent

import pytest
from scripting import ONE_CALL, execute, writer_for

from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._verdict import Diagnosis, Failure

FAILURE = Failure(check="error", message="LookupError")


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Each adapter raises the value that it computed, so that a test can see it."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name="attention", failure=FAILURE, **files):
        for stem, text in files.items():
            (tmp_path / f"{stem}.py").write_bytes(dedent(text).encode())
        script = writer_for(f"{tmp_path}/mine.py:{name}", ONE_CALL, failure).script(ATTEMPTS[0])
        for stem in files:
            (tmp_path / f"{stem}.py").unlink()
            sys.modules.pop(stem, None)
        return script

    return write


def raised_by(script):
    return execute(script).output.splitlines()[-1]


def test_only_what_is_used_is_copied_from_neighbours(script_of):
    script = script_of(
        mine="""
            import json, helpers as h
            from helpers import twice as double

            def attention(q):
                from late import THREE
                raise LookupError(double(h.TILE) + THREE)  # stays a comment

            def test_unused():
                json.dumps(h.unused())

            if __name__ == "__main__":
                attention(None)
        """,
        helpers="TILE = 8\ndef twice(n): return 2 * n\ndef unused(): pass",
        late="THREE = 3",
    )
    assert raised_by(script) == "LookupError: 19"
    assert "# stays a comment" in script.text
    assert "unused" not in script.text
    assert "json" not in script.text
    assert [name.rpartition("/")[2] for name in script.copied_files] == [
        "helpers.py",
        "late.py",
        "mine.py",
    ]


def test_names_that_clash_with_each_other_or_the_driver_are_kept_apart(script_of):
    script = script_of(
        "run",
        mine="""
            import other
            from math import prod as product
            SIZE, DEVICE = 2, 5
            calls = 0

            def reference(SIZE):
                return [SIZE for DEVICE in "a"]

            class Box:
                SIZE = SIZE + 1

            def run(q):
                global calls
                calls += 1
                raise LookupError(SIZE, other.size(), reference(SIZE=7), Box.SIZE,
                                  product([DEVICE, 2]), calls, f"{SIZE}")
        """,
        other="SIZE = 30\ncalls = 9\ndef size(): return SIZE + calls",
    )
    assert raised_by(script) == "LookupError: (2, 39, [7], 3, 10, 1, '2')"


def test_declarations_go_and_set_up_stays(script_of, monkeypatch):
    monkeypatch.setenv("SET_UP", "no")
    script = script_of(
        "Mine",
        mine="""
            import os
            os.environ["SET_UP"] = "yes"
            import pagefuzz
            from pagefuzz import Layer, Supports, Unsupported
            SIZES = [4, 8]
            TABLE = {}
            for size in (1, 2):
                TABLE[size] = -size

            class Mine:
                # Only some sizes.
                supports = Supports(page_sizes=SIZES)

                def __init__(self, model: pagefuzz.Model, cache, limits) -> None: ...
                def plan(self, batch: pagefuzz.Batch): ...
                def attend(self, layer: Layer, q, out):
                    raise Unsupported(os.environ["SET_UP"], TABLE, layer.group)
        """,
    )
    monkeypatch.setenv("SET_UP", "no")
    assert raised_by(script) == "Unsupported: ('yes', {1: -1, 2: -2}, 2)"
    assert "SIZES" not in script.text
    assert "Only some sizes" not in script.text


def test_an_adapter_may_read_its_own_declaration(script_of):
    script = script_of(
        "Mine",
        mine="""
            import pagefuzz
            class Mine:
                supports = pagefuzz.Supports(max_rows=11)
                def __init__(self, model, cache, limits): ...
                def plan(self, batch): raise LookupError(self.supports.max_rows)
                def attend(self, layer, q, out): ...
        """,
    )
    assert raised_by(script) == "LookupError: 11"


def test_an_adapter_that_a_factory_made(script_of):
    script = script_of(
        mine="""
            import pagefuzz
            def make(tile):
                def attention(q):
                    raise LookupError(tile)
                return attention
            attention = pagefuzz.supports(max_rows=4)(make(64))
        """,
    )
    assert raised_by(script) == "LookupError: 64"


def test_a_file_with_a_byte_order_mark_and_crlf(script_of):
    text = "\ufeffÉ = 'é'; N = 4\r\ndef attention(q):\r\n    raise LookupError('é', N, É)\r\n"
    assert raised_by(script_of(mine=text)) == "LookupError: ('é', 4, 'é')"


def test_text_from_a_fixture_stays_text(script_of):
    text = "\"\"\"'''\\\nraise SystemExit('ran') $x %if # \x1b\r"
    failure = Failure(check="error", message=text, diagnosis=Diagnosis(kind=text, text=text))
    script = script_of(failure=failure, mine="def attention(q): raise LookupError(1)")
    assert raised_by(script) == "LookupError: 1"
    scope = {"__name__": "imported"}
    exec(script.text.replace("torch.set_deterministic_debug_mode", "str"), scope)
    assert scope["FOUND"][-1] == text
    assert "\x1b" not in script.text


@pytest.mark.parametrize("imported", ["from msgspec.structs import replace", "import msgspec"])
def test_an_adapter_may_copy_a_layer_and_name_our_types(imported, script_of):
    replace = "replace" if "replace" in imported else "msgspec.structs.replace"
    script = script_of(
        "Mine",
        mine=f"""
            {imported}
            from pagefuzz import Batch, Layer
            class Mine:
                def __init__(self, model, cache, limits): self.cache = cache
                def plan(self, batch: Batch | None): ...
                def attend(self, layer: Layer, q, out):
                    k, v = self.cache[layer.id].read()
                    raise LookupError({replace}(layer, window=2).window, layer.window, k.dim())
        """,
    )
    assert raised_by(script) == "LookupError: (2, None, 4)"
