"""How `vllm/NAME` and `sglang/NAME` are looked up, with stand-ins for the engines."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from absent_libraries import stand_ins  # noqa: F401

from pagefuzz._cli.main import main
from pagefuzz._errors import UsageError
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz.backends._loading import load
from pagefuzz.backends._registry import registered

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("stand_ins")


class Narrow:
    """A backend of vLLM's, as far as it declares itself."""

    is_mla = staticmethod(lambda: False)

    @staticmethod
    def validate_configuration(head_size, block_size, kv_cache_dtype, has_sink, **others):
        fits = head_size in (64, 96) and (block_size or 32) % 32 == 0
        return [] if fits and kv_cache_dtype != "fp8_e5m2" and not has_sink else ["no"]


class Elsewhere(Narrow):
    validate_configuration = staticmethod(lambda **options: ["compute capability not supported"])


@pytest.fixture
def vllm_registry(stand_ins, monkeypatch):  # noqa: F811
    from pagefuzz.backends.vllm.declared import private

    members = {each.__name__.upper(): mock.Mock(get_class=each) for each in (Narrow, Elsewhere)}
    monkeypatch.setattr(private, "AttentionBackendEnum", SimpleNamespace(__members__=members))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)


@pytest.mark.usefixtures("vllm_registry")
def test_a_backend_takes_what_its_engine_says():
    taken = load(checked_spec("vllm/narrow")).supports
    assert (taken.head_dims, taken.page_sizes[:2]) == ((64, 96), (32, 64))
    assert (taken.cache_dtypes, taken.sinks, taken.window) == (("float8_e4m3fn",), False, True)
    assert "vllm/narrow" not in registered()


@pytest.mark.parametrize(
    ("name", "versions", "alibi"),
    [("flash_attn", {2, 3}, True), ("flash_attn", {3}, False), ("narrow", {3}, True)],
)
def test_vllms_flash_attention_takes_alibi_only_with_fa2(monkeypatch, name, versions, alibi):
    from pagefuzz.backends.vllm.declared import declared, private

    monkeypatch.setattr(private, "is_fa_version_supported", versions.__contains__)
    assert declared(Narrow, name).alibi is alibi


@pytest.mark.usefixtures("vllm_registry")
def test_one_that_does_not_fit_is_skipped_with_the_engines_reason():
    with pytest.raises(Unavailable, match="vLLM says: compute capability not supported"):
        Host(Target("vllm/elsewhere", "cpu"))


@pytest.mark.usefixtures("vllm_registry")
def test_an_unknown_name_lists_the_engines_own():
    with pytest.raises(UsageError, match="no backend 'narow'; it has elsewhere, narrow"):
        Host(Target("vllm/narow", "cpu"))


@pytest.mark.parametrize(
    ("version", "message"),
    [("0.30.1", r"drives vllm 0\.35 and 0\.36, .* 0\.30\.1"), ("0.36.2", "could not be imported")],
)
def test_a_release_whose_names_are_missing_is_an_error(monkeypatch, version, message):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu.attn_utils", None)
    with pytest.raises(UsageError, match=message):
        Host(Target("vllm/narrow", "cpu"))


@pytest.mark.parametrize("spec", ["vllm/flash_attn", "vllm/triton_mla", "sglang/triton"])
def test_a_gpu_kernel_is_skipped_without_importing_its_engine(monkeypatch, spec):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Unavailable, match="needs a CUDA GPU"):
        Host(Target(spec, "cpu"))


@pytest.mark.parametrize(
    ("kernels", "advice"),
    [
        (["fa3", "tiled"], "It passes on the bare kernel, tiled, so look at the engine's glue."),
        (["planted/atom-1412-lengths"], "planted/atom-1412-lengths, too, so look at the kernel."),
        (["flex"], "No bare kernel could replay it (flex: the backend does not take"),
    ],
)
def test_a_finding_says_whose_fault_it_is(monkeypatch, tmp_path, capsys, kernels, advice):
    monkeypatch.setattr("pagefuzz._search.jobs.kernels_under", lambda spec: kernels)
    options = ["--seed=1", "--examples=200", "-x", "-j1", f"--regressions={tmp_path}"]
    assert main(["fuzz", "--backend=planted/atom-1412-lengths", *options]) == 1
    assert advice in capsys.readouterr().out
