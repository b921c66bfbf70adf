"""A templated CUDA C++ kernel, for three dtypes, against PyTorch."""

import torch

from ninjaless import jit

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T, int WARPS>
__global__ void rms_norm(const T* x, const T* weight, T* out, int width, float epsilon) {
    __shared__ float sums[WARPS];
    x += size_t(blockIdx.x) * width;
    out += size_t(blockIdx.x) * width;

    float sum = 0;
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) sum += float(x[i]) * float(x[i]);
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();

    sum = 0;
    for (float part : sums) sum += part;
    float scale = rsqrtf(sum / width + epsilon);
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) out[i] = T(float(x[i]) * scale * float(weight[i]));
}
"""
TYPES = {torch.float32: "float", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
module = jit.cuda(SOURCE)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    module[f"rms_norm<{TYPES[x.dtype]}, 8>"][len(x), 32 * 8](x, weight, out, x.shape[1], 1e-6)
    return out


if __name__ == "__main__":
    for dtype in TYPES:
        x, weight = torch.randn(512, 3000, dtype=dtype, device="cuda"), torch.rand(3000, dtype=dtype, device="cuda")
        expected = torch.nn.functional.rms_norm(x.double(), [3000], weight.double(), 1e-6)
        torch.testing.assert_close(rms_norm(x, weight), expected.to(dtype))
        print(f"{dtype} matches PyTorch")
