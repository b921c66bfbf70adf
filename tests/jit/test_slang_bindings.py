"""Reading parameters from text in the form that Slang 2024.1.20 writes."""

from ninjaless.jit.slang_bindings import declarations

CUDA = """
struct _VectorStorage_float2_0
{
    FixedArray<float, 2>  data_0;
};
struct _MatrixStorage_float2x3_ColMajor_0
{
    FixedArray<float, 6>  data_1;
};
struct U_StructStorage_Scene_0
{
    _VectorStorage_float2_0 offset_0;
    DiffTensorView_0 points_2;
};
__global__ void __kernel__k(U_StructStorage_Scene_0 s_0, _MatrixStorage_float2x3_ColMajor_0 m_0, \
FixedArray<TensorView, 2>  a_b_0, TensorView out_1, longlong n_0)
"""
BINDINGS = """
void k(std::tuple<uint32_t, uint32_t> _blockSize_0, std::tuple<uint32_t, uint32_t> _gridSize_0, \
std::tuple<std::tuple<float, float>, std::tuple<torch::Tensor, std::tuple<torch::Tensor>>> s_0, \
std::tuple<std::tuple<float>> m_0, std::tuple<torch::Tensor, torch::Tensor> a_b_0, torch::Tensor out_0, int64_t n_0)
{
    TensorView _S1 = make_tensor_view(out_0, "out", torch::kFloat32, true);
    std::tuple<torch::Tensor, std::tuple<torch::Tensor>> _S2 = std::get<int(1)>(s_0);
    TensorView _S3 = make_tensor_view(std::get<int(0)>(std::get<int(1)>(_S2)), "_S4", torch::kFloat32, false);
    TensorView _S5 = make_tensor_view(std::get<int(0)>(_S2), "_S6", torch::kFloat64, false);
    TensorView _S7 = make_tensor_view(std::get<int(0)>(a_b_0), "_S8", torch::kUInt8, false);
}
static auto __funcinfo__k()
{
    return std::make_tuple(std::make_tuple("__blockSize", "__gridSize", "s", "m", "a__b", "out", "n"), "Scene", "");
}
"""


def test_layouts_come_from_the_kernel_and_names_and_dtypes_from_its_binding():
    found = dict(declarations(CUDA, BINDINGS)["__kernel__k"])
    assert list(found) == ["s", "m", "a__b", "out", "n"]
    assert [found[name]["name"] for name in ("s", "m", "out", "n")] == [
        "Scene",
        "matrix<float,2,3>",
        "TensorView<vector<float,0>>",
        "int64_t",
    ]
    assert (found["a__b"]["length"], found["a__b"]["of"]) == (2, {"name": "TensorView<uint8_t>"})
    fields = dict(found["s"]["fields"])
    assert (fields["offset"]["length"], fields["offset"]["of"]) == (2, {"name": "float"})
    assert fields["points"] == {"name": "DiffTensorView<double, AtomicAdd>"}
