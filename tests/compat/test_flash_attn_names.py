"""What the stand-in for flash-attn has and lacks, and how it shares a folder with flash-attn-4."""

import importlib.metadata
import importlib.util
import inspect
import pickle
import sys
import types

import pytest

from ninjaless.compat import catalog, files, installation
from tests.compat.packages import FLASH_ATTN_4
from tests.processes import run_python


def parameters(function):
    return " ".join(inspect.getfullargspec(function).args)  # as ring-flash-attention reads them


def test_libraries_can_detect_it(flash_attn_of):
    flash_attn = flash_attn_of("2.7.4.post1+cu12torch2.6")
    assert (flash_attn.__version__, importlib.metadata.version("flash_attn")) == (
        "2.7.4.post1",
        "2.7.4.post1+cu12torch2.6",
    )
    assert importlib.metadata.distribution("flash-attn").read_text("top_level.txt") == "flash_attn\n"
    assert parameters(flash_attn.flash_attn_varlen_func) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size softcap "
        "alibi_slopes deterministic return_attn_probs block_table"
    )
    assert pickle.loads(pickle.dumps(flash_attn.flash_attn_func)) is flash_attn.flash_attn_interface.flash_attn_func


@pytest.mark.parametrize(
    ("version", "ending"),
    [
        ("2.6.3", "causal window_size softcap alibi_slopes deterministic rng_state"),
        ("2.7.2", "causal window_size_left window_size_right softcap alibi_slopes deterministic rng_state"),
        ("2.7.3", "window_size_right softcap alibi_slopes deterministic rng_state zero_tensors"),
    ],
)
def test_the_private_passes_follow_the_release(flash_attn_of, version, ending):
    assert parameters(flash_attn_of(version).flash_attn_interface._flash_attn_varlen_backward).endswith(ending)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import flash_attn.ops.rms_norm", r"ninjaless's stand-in for flash_attn 2.6.3 has no flash_attn.ops.rms_norm"),
        ("from flash_attn.modules.mha import MHA", r"has no flash_attn.modules. Its modules are .*bert_padding"),
        ("from flash_attn import losses", "has no flash_attn.losses"),
        ("import flash_attn.cute", "has no flash_attn.cute"),
        ("from flash_attn.flash_attn_interface import flash_attn_unpadded_func", "has no .*unpadded_func"),
        ("from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward", r"(?s)SPECs that have it.*==2.8.3"),
        ("import flash_attn_interface", "No module named"),
        ("import flash_attn_3", "No module named"),
    ],
)
def test_what_it_lacks_is_an_import_error(flash_attn_of, caplog, statement, message):
    flash_attn = flash_attn_of("2.6.3")
    with pytest.raises(ImportError, match=message):
        exec(statement, {})
    assert importlib.util.find_spec("flash_attn.ops.rms_norm") is None
    assert not hasattr(flash_attn, "modules")
    assert not caplog.records


def test_einops_is_fetched_when_asked_for(flash_attn, monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", None)
    with pytest.raises(ImportError, match="pip install einops"):
        from flash_attn.bert_padding import rearrange
    monkeypatch.setitem(sys.modules, "einops", types.SimpleNamespace(rearrange="theirs"))
    from flash_attn.bert_padding import rearrange

    assert rearrange == "theirs"


def test_it_runs_without_einops_or_triton(enable):
    enable("flash-attn")
    program = """
        import sys
        sys.modules.update(einops=None, triton=None)
        import flash_attn.bert_padding, flash_attn.ops.triton.rotary, torch
        print(flash_attn.__version__, flash_attn.flash_attn_func(*torch.ones(3, 1, 1, 1, 1)).item())
    """
    assert run_python(program) == "2.8.3 1.0"


def assert_both_import(version):
    importlib.invalidate_caches()
    from flash_attn import __version__, cute

    assert (__version__, cute.NAME) == (version, "four")


def test_enable_hides_a_real_flash_attn_but_not_flash_attn_4(enable, site_packages):
    files.write(site_packages, FLASH_ATTN_4 | {"flash_attn/__init__.py": "", "flash_attn/losses/__init__.py": ""})
    enable("flash-attn")
    assert_both_import("2.8.3")
    assert importlib.util.find_spec("flash_attn.losses") is None
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module("flash_attn.cute.absent")


@pytest.mark.parametrize("theirs_first", [False, True])
def test_provide_shares_the_folder_with_flash_attn_4(site_packages, monkeypatch, theirs_first):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    files.write(site_packages, FLASH_ATTN_4 if theirs_first else {})
    installation.provide([catalog.resolve("flash-attn==2.8.3")])
    files.write(site_packages, {} if theirs_first else FLASH_ATTN_4)
    installation.provide([served := catalog.resolve("flash-attn==2.6.3")])
    assert_both_import("2.6.3")
    assert installation.undo(served.package)
    assert {path: (site_packages / path).read_text() for path in FLASH_ATTN_4} == FLASH_ATTN_4
    assert [path.name for path in (site_packages / "flash_attn").iterdir()] == ["cute"]
    assert not installation.undo(served.package)
    assert len(list(site_packages.iterdir())) == 2


def test_provide_alone_goes_whole_and_takes_no_strangers_folder(site_packages):
    installation.provide([served := catalog.resolve("flash-attn")])
    assert installation.undo(served.package)
    assert not list(site_packages.iterdir())
    files.write(site_packages, FLASH_ATTN_4 | {"flash_attn/__init__.py": ""})
    with pytest.raises(ValueError, match="exists and is not ninjaless's"):
        installation.provide([served])
