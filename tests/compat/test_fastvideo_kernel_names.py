"""Which names fastvideo-kernel has, as a stand-in and as a patched installation."""

import importlib.metadata
import importlib.util
import site
import sys
from types import ModuleType

import pytest

from ninjaless.compat import catalog, files, installation
from ninjaless.compat.fastvideo_kernel import calls
from tests.compat.packages import RELEASED, fastvideo_kernel
from tests.processes import run_python

EVERY_RELEASE = """
from fastvideo_kernel import sliding_tile_attention, video_sparse_attn
from fastvideo_kernel import moba_attn_varlen, process_moba_input, process_moba_output
from fastvideo_kernel.triton_kernels.sla_triton import _attention
from fastvideo_kernel.triton_kernels.index import map_to_index
from fastvideo_kernel.version import __version__
"""
FROM_0_3 = """
from fastvideo_kernel import video_sparse_attn_bshd
from fastvideo_kernel.block_sparse_attn import block_sparse_attn
from fastvideo_kernel.block_sparse_attn_256 import block_sparse_attn_256_bshd
"""


@pytest.fixture
def installed(site_packages, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    return lambda version: files.write(site_packages, fastvideo_kernel(version))


@pytest.mark.parametrize("version", catalog.FASTVIDEO_KERNEL.releases)
def test_each_release_has_what_fastvideo_imports(fastvideo_kernel_of, version):
    kernel, names = fastvideo_kernel_of(version), {}
    exec(EVERY_RELEASE + FROM_0_3 * (version >= "0.3"), names)
    assert names["__version__"] == kernel.__version__ == importlib.metadata.version("fastvideo-kernel") == version
    assert importlib.util.find_spec("fastvideo_kernel.ops")  # how FastVideo asks for VSA
    assert callable(getattr(kernel, "block_sparse_attn", None)) == (version >= "0.3")


def test_the_stand_ins_import_no_triton():
    program = """
        import sys, ninjaless.compat
        ninjaless.compat.enable("fastvideo-kernel", "vsa")
        import fastvideo_kernel, vsa.index
        print(vsa.BLOCK_M, vsa.block_sparse_attn is fastvideo_kernel.block_sparse_attn, "triton" in sys.modules)
    """
    assert run_python(program, PATH="") == "64 True False"


def test_other_backends_name_the_remedy(fastvideo_kernel_of):
    kernel, remedy = fastvideo_kernel_of("0.3.5"), "install the real fastvideo-kernel.*FASTVIDEO_ATTENTION_BACKEND"
    with pytest.raises(NotImplementedError, match=f"moba_attn_varlen is for VMoBA.*{remedy}"):
        kernel.moba_attn_varlen()
    for statement in (
        "from fastvideo_kernel import Int8Linear",
        "import fastvideo_kernel.triton_kernels.attn_qat_train",
    ):
        with pytest.raises(ImportError, match=remedy):
            exec(statement)
    assert not kernel.comm_ops.is_available()


def test_a_later_name_lists_its_releases(fastvideo_kernel_of):
    fastvideo_kernel_of("0.2.6")
    with pytest.raises(ImportError, match=r"has no fastvideo_kernel.video_sparse_attn_bshd.*\n.*==0\.3\.5"):
        exec("from fastvideo_kernel import video_sparse_attn_bshd")


@pytest.mark.parametrize(
    ("version", "expected"), [("0.2.2", calls.early_video_sparse_attn), ("0.2.6", calls.video_sparse_attn)]
)
def test_an_installation_is_patched_with_no_compiler(installed, fastvideo_kernel_of, version, expected):
    installed(version)
    kernel = fastvideo_kernel_of(version)
    assert kernel.video_sparse_attn is kernel.ops.video_sparse_attn is expected
    assert kernel.triton_kernels.sla_triton._attention is calls.SparseLinearAttention
    assert isinstance(kernel.block_sparse_attn, ModuleType)
    assert kernel.block_sparse_attn.block_sparse_attn is calls.block_sparse_attn
    assert kernel.moba_attn_varlen() == "theirs"


def test_its_own_triton_kernels_load_when_they_are_called(installed, fastvideo_kernel_of, monkeypatch):
    installed("0.3.2")
    theirs = fastvideo_kernel_of("0.3.2").ops.sliding_tile_attention_triton
    with pytest.raises(RuntimeError, match="Failed to find C compiler"):
        theirs(1)
    monkeypatch.setenv("CC", "cc")
    assert theirs(1) == ("theirs", 1)


def test_another_release_than_the_installed_one_is_a_stand_in(installed, fastvideo_kernel_of):
    installed("0.3.2")
    assert fastvideo_kernel_of("0.2.2").__ninjaless__ == "0.2.2"
    sys.path.pop(0)
    with pytest.raises(ValueError, match=r"a real fastvideo-kernel 0\.3\.2 is installed"):
        installation.provide([catalog.resolve("fastvideo-kernel==0.2.2")])


@pytest.mark.parametrize("version", ["0.3.2", "9.0"])
def test_the_patch_that_0_1_0_provided(installed, site_packages, version):
    installed(version)
    files.write(site_packages, RELEASED["fastvideo-kernel"])
    site.addsitedir(str(site_packages))
    kernel = importlib.import_module("fastvideo_kernel")
    assert kernel.sliding_tile_attention is calls.sliding_tile_attention
    assert (kernel.video_sparse_attn is calls.video_sparse_attn) == (version != "9.0")


def test_that_patch_leaves_the_stand_in_alone(site_packages, fastvideo_kernel_of):
    files.write(site_packages, RELEASED["fastvideo-kernel"])
    site.addsitedir(str(site_packages))
    assert fastvideo_kernel_of("0.2.2").video_sparse_attn is calls.early_video_sparse_attn


def test_providing_again_does_not_take_the_stand_in_for_an_installation(site_packages):
    files.write(site_packages, RELEASED["fastvideo-kernel"])
    for spec in ("fastvideo-kernel==0.2.2", "fastvideo-kernel"):
        importlib.invalidate_caches()
        installation.provide([catalog.resolve(spec)])
    assert {path.name for path in site_packages.iterdir()} == {"fastvideo_kernel", "fastvideo_kernel-0.3.5.dist-info"}
    assert installation.undo(catalog.FASTVIDEO_KERNEL)
    assert not list(site_packages.iterdir())
