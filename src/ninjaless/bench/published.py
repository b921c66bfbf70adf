"""The cases of docs/benchmarks.md: those that real models meet, with the worst of each kind."""

_ROWS = """
    sta-hunyuan na3d-strided na3d-sliding cosmos-strided cosmos-dilated weathermesh na2d-dinat na2d-hdit dinat-56
    large-d96 large-d192 sequence-1024 sta-hunyuan-train na2d-hdit-train dinat-14-train
    vsa-480p vsa-480p-train vsa-720p vsa-720p-train
    dense-long dense-long-backward dense-causal dense-causal-backward dense-short dense-short-backward
    packed-mixed packed-mixed-backward decode-1 decode-pages-16
    8bit-sta-hunyuan 8bit-vsa-720p 8bit-dense-long 8bit-dense-flux
    int4-8192x8192-m1 int4-8192x8192-m16 int4-8192x8192-m128 int4-8192x8192-m4096 int4-7168x9216-m4000
    int4-2880x2880-m512 int8-8192x8192-m1 int8-8192x8192-m4096 float8-4096x14336-m1 w8a8-8192x8192-m4096 int4-eager
    sparse-map sparse-conv64 sparse-conv256 sparse-conv64-train sparse-conv256-train minkunet minkunet-train
    hunyuan-block wan-block dinat-step llama-graph llama-eager flux-int8 flux-w8a8
    cuda-cold slang-cold cuda-cached slang-cached cuda-launch triton-launch
    first-attention first-decode first-prefill first-convolution first-minkunet
"""
NAMES = _ROWS.split()
