#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

__global__ void twice(float* x) { x[threadIdx.x] *= 2; }

torch::Tensor doubled(torch::Tensor x) {
  auto y = x.clone();
  if (y.is_cuda()) twice<<<1, y.numel(), 0, at::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>());
  return y.is_cuda() ? y : y * 2;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("doubled", &doubled); }
