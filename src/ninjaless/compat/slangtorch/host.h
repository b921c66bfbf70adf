// In place of the CUDA runtime, in the C++ that Slang writes for a [TorchEntryPoint]. Its launches go back to host.py,
// so it builds with no CUDA toolkit and runs the very kernels that Python launches.

#include <torch/extension.h>

struct dim3 { uint32_t x, y, z; };

static void ninjaless_dispatch(const char* kernel, dim3 grid, dim3 block, const void* arguments) {
    auto sizes = [](dim3 extent) { return std::make_tuple(extent.x, extent.y, extent.z); };
    pybind11::module_::import("ninjaless.compat.slangtorch.host")
        .attr("dispatch")(kernel, sizes(grid), sizes(block), reinterpret_cast<uintptr_t>(arguments));
}

#define AT_CUDA_CHECK(call) call
#define cudaLaunchKernel(kernel, grid, block, arguments, ...) ninjaless_dispatch(#kernel, grid, block, arguments)
