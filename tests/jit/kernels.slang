[PyExport("Settings")]
struct Options
{
    float2 offset;
    int counts[2];
    bool enabled;
    TensorView<uint> tally;
}

enum Mode : uint8_t { Off, On }

struct Both
{
    DiffTensorView input;
    DiffTensorView output;
}

uint index()
{
    return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
}

[AutoPyBindCUDA]
[CUDAKernel]
void echo(bool flag, Options options, float3 point, float2x3 transform, double precise, TensorView<float3> out, Mode mode)
{
    options.tally[0] = options.counts[1] + int(mode);
    out[0] = point + float3(options.offset, precise);
    out[1] = flag && options.enabled ? transform[1] : float3(0);
}

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void square(DiffTensorView input, no_diff float factor, DiffTensorView output)
{
    if (index() < input.size(0))
        output[index()] = factor * input[index()] * input[index()];
}

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void squareDouble(DiffTensorView<double> input, DiffTensorView<double> output)
{
    if (index() < input.size(0))
        output[index()] = input[index()] * input[index()];
}

namespace halves
{
    [CudaKernel]
    void squareHalf(TensorView<half> values)
    {
        if (index() < values.size(0))
            values[index()] = values[index()] * values[index()];
    }
}

[AutoPyBindCUDA]
[CUDAKernel]
void copyWithin(Both both)
{
    both.output[index()] = both.input[index()];
}

[TorchEntryPoint]
TorchTensor<float> onTheHost(TorchTensor<float> values)
{
    return values;
}
