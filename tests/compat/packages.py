"""Packages as texts by path. Those of other people have only what our tests look at."""

import json

from tests.processes import ROOT

# What `provide` wrote, by release and SPEC.
PROVIDED = {
    file.parts[-3]: json.loads(file.read_bytes())
    for file in sorted(ROOT.glob("tests/data/released/*/provided/site-packages.json"))
}
RELEASED = PROVIDED["0.1.0"]
REAL_NATTEN = {
    "natten/__init__.py": "__version__ = 'real'",
    "natten-0.21.7.dist-info/METADATA": "Metadata-Version: 2.1\nName: natten\nVersion: 0.21.7\n",
}
FLASH_ATTN_4 = {  # its wheel has no flash_attn/__init__.py
    "flash_attn/cute/__init__.py": "from flash_attn.cute.interface import NAME",
    "flash_attn/cute/interface.py": "NAME = 'four'",
    "flash_attn_4-4.0.0b43.dist-info/METADATA": "Metadata-Version: 2.1\nName: flash-attn-4\nVersion: 4.0.0b43\n",
}
KERNELS = {
    "kernels/__init__.py": (
        "def get_kernel(repo_id, **options): return 'downloaded', repo_id, options\n"
        "def has_kernel(repo_id): return False\n"
        "get_locked_kernel = get_kernel\n"
    )
}


def fastvideo_kernel(version):
    """Like the real one, it asks for a C compiler as it is imported, unless CC is set."""
    ops = (
        "from .triton_kernels.st_attn_triton import sliding_tile_attention_triton\n"
        "from .block_sparse_attn import block_sparse_attn\n"
        "def sliding_tile_attention(): pass\ndef video_sparse_attn(): pass\n"
    )
    return {
        "fastvideo_kernel/__init__.py": (
            "from .ops import sliding_tile_attention, video_sparse_attn\ndef moba_attn_varlen(): return 'theirs'"
        ),
        "fastvideo_kernel/ops.py": ops,
        "fastvideo_kernel/block_sparse_attn.py": "def block_sparse_attn(): pass",
        "fastvideo_kernel/triton_kernels/sla_triton.py": "class _attention: pass",
        "fastvideo_kernel/triton_kernels/st_attn_triton.py": (
            "import os\nif not os.environ.get('CC'): raise RuntimeError('Failed to find C compiler')\n"
            "def sliding_tile_attention_triton(x): return 'theirs', x"
        ),
        f"fastvideo_kernel-{version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: fastvideo-kernel\nVersion: {version}\n"
        ),
    }


FASTVIDEO = fastvideo_kernel("0.3.2")
