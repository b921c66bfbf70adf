"""Each generation's reading of a call, as the programs that use it make it."""

import importlib
import importlib.util
import pickle
import re
import sys
import types

import numpy as np
import pytest
import torch

from ninjaless.attention import neighborhood_attention
from ninjaless.compat.catalog import NATTEN
from tests.attention import reference
from tests.attention.golden import golden_cases

assert_close = torch.testing.assert_close


def heads_last(*tensors):
    return [tensor.movedim(1, -2) for tensor in tensors]


def fused(q, k, v, kernel_size, **options):
    """What scores, a softmax and sums must come to, heads first."""
    return neighborhood_attention(*heads_last(q, k, v), kernel_size, scale=1.0, **options).movedim(-2, 1)


@pytest.mark.parametrize(("settings", "tensors"), golden_cases("unfused_0.17.5"))
def test_the_unfused_pair_matches_natten(natten_of, device, settings, tensors):
    functional = natten_of("0.17.5").functional
    inputs = {n: tensors[n].to(device).requires_grad_() for n in ("query", "key", "value", "rpb") if n in tensors}
    qk, av = (getattr(functional, f"na{inputs['query'].dim() - 3}d_{name}") for name in ("qk", "av"))
    scores = qk(inputs["query"], inputs["key"], rpb=inputs.get("rpb"), **settings)
    out = av(scores.softmax(-1), inputs["value"], **settings)
    grads = torch.autograd.grad(out, list(inputs.values()), tensors["grad_out"].to(device))
    results = {"scores": scores, "out": out} | {f"grad_{name}": grad for name, grad in zip(inputs, grads, strict=True)}
    assert_close(results, {name: tensors[name] for name in results}, rtol=1e-5, atol=1e-5, check_device=False)


@pytest.mark.parametrize(("settings", "tensors"), golden_cases("fused_0.21.7"))
def test_fused_attention_matches_natten(natten_of, settings, tensors):
    inputs = {name: tensor for name, tensor in tensors.items() if name not in ("out", "lse")}
    function = getattr(natten_of("0.21.7"), f"na{tensors['query'].dim() - 3}d")
    assert_close(function(**inputs, **settings, return_lse=True), (tensors["out"], tensors["lse"]))


@pytest.mark.parametrize("version", NATTEN.releases)
def test_every_release_trains_a_layer(natten_of, version):
    natten = natten_of(version)
    layer = natten.NeighborhoodAttention2D(8, num_heads=2, kernel_size=3, dilation=2)
    layer(torch.randn(1, 7, 8, 8)).sum().backward()
    assert natten.__version__ == version
    assert ("rpb" in layer.state_dict()) == (version < "0.17")
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(("version", "fifth"), [("0.17.3", "dilation"), ("0.17.5", "dilation"), ("0.20.0", "stride")])
def test_the_fifth_argument(natten_of, version, fifth):
    q, k, v = torch.randn(3, 1, 8, 8, 2, 12)
    assert torch.equal(
        natten_of(version).functional.na2d(q, k, v, 3, 2), neighborhood_attention(q, k, v, 3, **{fifth: 2})
    )


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.14.4", {"kernel_size": 3, "num_heads": 5, "dilation": 1}),
        ("0.14.6", {"kernel_size": 5, "num_heads": 3, "dilation": 2}),
        ("0.17.4", {"kernel_size": (5, 5), "num_heads": 3, "dilation": (2, 2), "rpb": None}),
        ("0.21.0", {"kernel_size": (5, 5), "num_heads": 3, "stride": (2, 2), "embed_dim": 30}),
    ],
)
def test_positional_constructor_arguments(natten_of, version, expected):
    layer = natten_of(version).NeighborhoodAttention2D(30, 3, 5, 2)
    assert {name: getattr(layer, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("version", "qk", "av"),
    [
        ("0.14.4", lambda f, q, k, b: f.natten2dqkrpb(q, k, b, 2), lambda f, a, v: f.natten2dav(a, v, 2)),
        (
            "0.14.6",
            lambda f, q, k, b: f.NATTEN2DQKRPBFunction.apply(q, k, b, 3, 2),
            lambda f, a, v: f.NATTEN2DAVFunction.apply(a, v, 3, 2),
        ),
        ("0.14.5", lambda f, q, k, b: f.natten2dqkrpb(q, k, b, 3, 2), lambda f, a, v: f.natten2dav(a, v, 2)),
        ("0.17.4", lambda f, q, k, b: f.natten2dqkrpb(q, k, b, 3, 2), lambda f, a, v: f.natten2dav(a, v, 3, 2)),
        ("0.15.1", lambda f, q, k, b: f.na2d_qk_with_bias(q, k, b, 3, 2), lambda f, a, v: f.na2d_av(a, v, 3, 2)),
        (
            "0.17.0",
            lambda f, q, k, b: f.na2d_qk(q, k, 3, 2, rpb=b),
            lambda f, a, v: f.na2d_av(a, v, kernel_size=3, dilation=2),
        ),
    ],
)
def test_each_spelling_of_the_pair(natten_of, version, qk, av):
    functional, (q, k, v), rpb = natten_of(version).functional, torch.randn(3, 1, 2, 7, 8, 12), torch.randn(2, 5, 5)
    assert_close(av(functional, qk(functional, q, k, rpb).softmax(-1), v), fused(q, k, v, 3, dilation=2, bias=rpb))


def test_three_axes_with_the_depth_apart(natten_of):
    natten, (q, k, v), rpb = natten_of("0.15.1"), torch.randn(3, 1, 2, 5, 6, 7, 4), torch.randn(2, 9, 5, 5)
    weights = natten.functional.natten3dqkrpb(q, k, rpb, 5, 3, 1, 2).softmax(-1)
    assert_close(
        natten.functional.na3d_av(weights, v, 5, 3, 1, 2), fused(q, k, v, (5, 3, 3), dilation=(1, 2, 2), bias=rpb)
    )
    layer = natten.NeighborhoodAttention3D(8, 2, 3, 5, 2, 1)
    assert (layer.rpb.shape, layer(torch.randn(1, 5, 6, 7, 8)).shape) == (rpb.shape, (1, 5, 6, 7, 8))


def test_additional_keys_score_last(natten_of):
    functional, (q, k, v), (keys, values) = (
        natten_of("0.17.4").functional,
        torch.randn(3, 2, 2, 9, 4),
        torch.randn(2, 2, 2, 6, 4),
    )
    weights = functional.na1d_qk(q, k, 3, additional_keys=keys, is_causal=True).softmax(-1)
    more = dict(zip(["additional_keys", "additional_values"], heads_last(keys, values), strict=True))
    assert_close(functional.na1d_av(weights, v, 3, 1, values, True), fused(q, k, v, 3, is_causal=True, **more))


def test_nested_tensors(natten_of):
    functional, items = natten_of("0.17.4").functional, [torch.randn(2, length, 4) for length in (5, 8)]
    nested = torch.nested.nested_tensor(items)
    for out, item in zip(
        functional.na1d_av(functional.na1d_qk(nested, nested, 3), nested, 3).unbind(), items, strict=True
    ):
        assert_close(out, functional.na1d_av(functional.na1d_qk(item[None], item[None], 3), item[None], 3)[0])


def test_nested_tensors_of_whole_batches(natten_of, device):
    functional, shapes = natten_of("0.17.4").functional, [(1, 2, 7, 16), (2, 3, 9, 16)]
    items = [torch.randn(shape, device=device) for shape in shapes]
    x, more = torch.nested.nested_tensor(items), torch.nested.nested_tensor([item[:, :, :2] for item in items])
    scores = functional.na1d_qk(x, x, 3, 2, more)
    for item, score, out in zip(
        items, scores.unbind(), functional.na1d_av(scores, x, 3, 2, more).unbind(), strict=True
    ):
        assert_close(score, functional.na1d_qk(item, item, 3, 2, item[:, :, :2]))
        assert_close(out, functional.na1d_av(score, item, 3, 2, item[:, :, :2]))
    with pytest.raises(ValueError, match="query is not nested, key has 2 items; nest all"):
        functional.na1d_qk(items[0], x, 3)


@pytest.mark.parametrize("version", ["0.14.4", "0.14.6", "0.15.1", "0.17.3", "0.17.4", "0.17.5", "0.21.7"])
def test_windows_that_the_release_refuses(natten_of, version):
    natten, x = natten_of(version), torch.randn(1, 8, 8, 4)

    def calls(size, dilation):
        functional = natten.functional
        yield "layer", lambda: natten.NeighborhoodAttention1D(4, num_heads=1, kernel_size=size, dilation=dilation)
        if "0.15" < version < "0.20":
            yield "unfused", lambda: functional.na1d_qk(x, x, size, dilation)
            yield "unfused", lambda: functional.na1d_av(x[..., :size], x, size, dilation)
        if version > "0.17":
            yield "fused", lambda: functional.na1d(x, x, x, size, dilation=dilation)
        if "0.17" < version < "0.20":
            yield "biased", lambda: functional.na1d(x, x, x, size, dilation, rpb=torch.zeros(8, 2 * size - 1))

    for _, call in calls(3, 0):
        with pytest.raises(ValueError, match="dilation is 0"):
            call()
    for kind, call in calls(4, 1):
        if version >= "0.17.5" and kind in ("layer", "fused"):
            call()
        else:
            with pytest.raises(ValueError, match="give odd sizes"):
                call()


def test_heads_in_the_wrong_place_are_not_taken_for_a_short_axis(natten_of):
    x = torch.randn(1, 14, 14, 2, 8).transpose(1, 2)  # as transformers 5's DiNAT has it
    with pytest.raises(ValueError, match=r"rpb has 2 heads; give query as .* up to 4\.53\.3"):
        natten_of("0.17.4").functional.natten2dqkrpb(x, x, torch.zeros(2, 13, 13), 7, 1)


def test_a_stride_of_zero_is_refused(natten_of):
    with pytest.raises(ValueError, match="stride is 0"):
        natten_of("0.21.7").NeighborhoodAttention1D(4, 1, 3, stride=0)


@pytest.mark.parametrize("version", ["0.17.4", "0.21.7"])
def test_numpy_arguments(natten_of, device, version):
    natten, x = natten_of(version), torch.randn(1, 6, 6, 6, 16, device=device)
    usual = {"kernel_size": (3, 3), "dilation": 2, "is_causal": (True, False)}
    numpy = {"kernel_size": np.array([3, 3]), "dilation": np.int32(2), "is_causal": (np.True_, np.False_)}
    assert torch.equal(*(natten.functional.na2d(x, x, x, **window) for window in (numpy, usual)))
    if version == "0.17.4":
        scores = [natten.functional.na2d_qk(x, x, **window).softmax(-1) for window in (numpy, usual)]
        assert torch.equal(*scores)
        assert torch.equal(*(natten.functional.na2d_av(scores[0], x, **window) for window in (numpy, usual)))
    layer = natten.NeighborhoodAttention2D(np.int64(16), np.int64(1), **numpy).to(device)
    assert layer(x[0]).shape == x[0].shape
    assert {type(each) for each in (layer.embed_dim, layer.head_dim, *layer.kernel_size, *layer.dilation)} == {int}


def test_old_layers_pad_a_small_input(natten_of):
    layer, x = natten_of("0.14.6").NeighborhoodAttention2D(8, 2, 3, dilation=2), torch.randn(1, 4, 7, 8)
    assert_close(layer(x), layer(torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 2)))[:, :4])


def test_the_oldest_layers_can_choose_their_dilation(natten_of):
    natten, x = natten_of("0.14.4"), torch.randn(1, 7, 10, 8)
    adaptive, fixed = (natten.NeighborhoodAttention(8, 3, 2, dilation=dilation) for dilation in ("auto", 2))
    fixed.load_state_dict(adaptive.state_dict())
    assert torch.equal(adaptive(x), fixed(x))


def test_the_fused_switch_turns_off_dropout(natten_of):
    natten, x = natten_of("0.17.4"), torch.randn(1, 9, 8)
    layer = natten.NeighborhoodAttention1D(8, 2, 3, attn_drop=0.5)
    assert not torch.equal(layer(x), layer(x))
    natten.use_fused_na(True)
    assert torch.equal(layer(x), layer(x))


@pytest.mark.parametrize("version", ["0.14.6", "0.17.4", "0.21.7"])
def test_layers_pickle_and_compile(natten_of, version):
    torch.compiler.reset()
    layer, x = natten_of(version).NeighborhoodAttention2D(8, 2, 3), torch.randn(1, 5, 6, 8)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_functions_compile(natten_of):
    functional, q = natten_of("0.17.4").functional, torch.randn(1, 5, 5, 5, 4)

    def program(q):
        return functional.na2d(q, q, q, (3, 5), scale=1.0) + functional.natten2dav(
            functional.na2d_qk(q, q, 3), q, [3, 3], 1
        )

    assert_close(torch.compile(program, fullgraph=True, backend="aot_eager")(q), program(q))


def test_weathermesh(natten_of):
    natten, (q, k, v) = natten_of("0.17.3"), torch.randn(3, 1, 5, 7, 8, 1, 8)
    natten.use_fused_na(True)
    natten.use_kv_parallelism_in_fused_na(True)
    natten.set_memory_usage_preference("unrestricted")
    window = importlib.import_module("natten.utils").check_all_args(3, (5, 7, 7), 1, False)
    out = natten.functional.FusedNeighborhoodAttention3D.apply(
        q, k, v, None, *window, 0.2, ((8, 2, 2), (8, 2, 2)), None
    )
    assert torch.equal(out, neighborhood_attention(q, k, v, (5, 7, 7), scale=0.2))
    assert isinstance((1, 1, 1), natten.types.Dimension3DTypeOrDed.__args__[1].__origin__)
    assert (natten.is_memory_usage_unrestricted(), natten.is_memory_usage_default()) == (True, False)


def test_cosmos(natten_of):
    natten, (q, k, v) = natten_of("0.21.0"), torch.randn(3, 1, 3, 8, 10, 2, 8)
    natten.use_kv_parallelism_in_fused_na(True)
    window = {"kernel_size": (3, 4, 4), "stride": (1, 4, 1), "dilation": (1, 1, 2), "is_causal": False}
    tuning = {
        "backend": "hopper-fna",
        "q_tile_shape": (4, 4, 8),
        "kv_tile_shape": (4, 4, 8),
        "backward_use_pt_reduction": False,
    }
    out = natten.functional.neighborhood_attention_generic(query=q, key=k, value=v, **window, **tuning)
    assert torch.equal(out.view(1, -1), neighborhood_attention(q, k, v, **window).view(1, -1))


def test_switches_are_remembered(natten_of):
    natten = natten_of("0.17.4")
    natten.use_autotuner(True)
    assert not natten.is_autotuner_enabled()  # as in natten, while torch is deterministic
    torch.use_deterministic_algorithms(False)
    assert natten.has_fused_na()
    assert not natten.is_kv_parallelism_in_fused_na_enabled()
    assert (natten.is_fna_enabled(), natten.is_autotuner_enabled(), natten.is_gemm_na_enabled()) == (False, False, True)
    natten.use_fna()
    natten.use_autotuner(True)
    natten.context.disable_gemm_na()
    assert (natten.is_fna_enabled(), natten.is_autotuner_enabled(), natten.is_gemm_na_enabled()) == (True, True, False)
    assert not natten.is_autotuner_enabled_for_backward()
    with pytest.raises(ValueError, match="pref is 'all'"):
        natten.set_memory_usage_preference("all")
    assert natten.get_memory_usage_preference() == natten.context.MemoryUsagePreference.Default == "default"
    assert natten.is_kv_parallelism_in_fused_na_enabled()
    natten.context.NattenContext.reset()
    assert (natten.is_fna_enabled(), natten.is_kv_parallelism_in_fused_na_enabled()) == (False, False)
    natten.use_deterministic_algorithms()
    with pytest.raises(RuntimeError, match="deterministic mode excludes the autotuner"):
        natten.use_autotuner(True)


def test_tile_configurations_unpack_and_are_accepted(natten_of):
    natten, x = natten_of("0.21.7"), torch.randn(1, 5, 5, 1, 8)
    (q_tile, kv_tile), schedule = natten.get_configs_for_cutlass_hopper_fna(x, x, x)[0]
    assert (len(q_tile), len(kv_tile), type(schedule)) == (2, 2, natten.types.KernelSchedule)
    assert natten.get_configs_for_cutlass_fna(x, x, x)[0] == (q_tile, kv_tile)
    assert list(map(type, natten.get_bwd_configs_for_cutlass_hopper_fmha(*[x[0]] * 3)[0])) == [int, int]
    tuned = natten.na2d(x, x, x, 3, q_tile_shape=q_tile, kv_tile_shape=kv_tile, kernel_schedule=schedule)
    assert torch.equal(tuned, natten.na2d(x, x, x, 3))
    assert pickle.loads(b"cninjaless.compat.natten.table\nKernelSchedule\n(I0\ntR.") is schedule  # as 0.1.0 stored it
    assert importlib.import_module("natten.version").__version__ == "0.21.7"


def test_flops_by_formula_and_by_fvcore(natten_of, monkeypatch):
    flops, shape = natten_of("0.17.4").flops, (2, 6, 7, 3, 8)
    assert flops.fna_flop_count(shape, shape, shape, (3, 5), 1, False, True) == 2 * 2 * 2016 * 15
    assert flops.na_av_flop_count((2, 6, 7, 3, 9), shape, 3, 1, False, False, return_macs=True) == 2016 * 9

    class Analysis:
        def __init__(self, *program):
            self.seen = [program]

        def set_op_handle(self, **handles):
            self.seen.append(len(handles))
            return self

        def unsupported_ops_warnings(self, enabled):
            self.seen.append(enabled)
            return self

        def total(self):
            return self.seen

    monkeypatch.setitem(sys.modules, "fvcore.nn", types.SimpleNamespace(FlopCountAnalysis=Analysis))
    assert flops.get_flops("model", "input", disable_warnings=True) == [("model", "input"), 3, False]


def test_the_flop_counter_knows_our_ops(natten_of):
    natten, handles = natten_of("0.17.4"), {}
    natten.flops.add_natten_handle(type("Counter", (), {"set_op_handle": lambda _, **new: handles.update(new)})())

    def program(q):
        return natten.functional.na1d(q, q, q, 3), natten.functional.na1d_av(natten.functional.na1d_qk(q, q, 5), q, 5)

    with pytest.warns(torch.jit.TracerWarning):
        nodes = [
            node for node in torch.jit.trace(program, torch.randn(2, 6, 6, 4)).graph.nodes() if node.kind() in handles
        ]
    assert [handles[node.kind()](list(node.inputs()), list(node.outputs())) for node in nodes] == [
        288 * 6,
        288 * 5,
        288 * 5,
    ]


def specs_in(message):
    return re.findall(r"==([\d.]+\d)", str(message))


def test_a_name_from_another_generation_gets_every_spec(natten_of, caplog):
    natten = natten_of("0.21.7")
    with pytest.raises(
        ImportError, match=r"(?s)no natten.functional.natten2dav.*0.14.4 \(or 0.14.1, 0.14.2\): layers"
    ) as error:
        from natten.functional import natten2dav  # noqa: F401
    assert specs_in(error.value) == ["0.14.4", "0.14.5", "0.14.6", "0.15.1", "0.17.3", "0.17.4"]
    with pytest.raises(AttributeError, match=r"no natten.use_fused_na") as error:
        natten.use_fused_na()
    assert specs_in(error.value) == ["0.17.3", "0.17.4", "0.17.5"]
    with pytest.raises(ModuleNotFoundError, match=r"natten.flops"):
        import natten.flops
    assert not hasattr(natten, "has_fused_na")
    assert importlib.util.find_spec("natten.flops") is None
    (message,) = caplog.messages
    assert ("no natten.flops" in message, specs_in(message)[-1]) == (True, "0.17.5")


def test_torchsparse_names_both_older_specs(torchsparse_of):
    with pytest.raises(AttributeError, match="sparse_quantize shifts") as error:
        torchsparse_of("2.1.0").PointTensor()
    assert specs_in(error.value) == ["1.4.0", "2.0.0"]


def test_old_releases_have_no_context(natten_of):
    assert not hasattr(natten_of("0.14.6"), "context")  # NAT's models choose a keyword by this


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [4, 7, 9])
def test_dense_attention(natten_of, device, keys, causal):
    natten = natten_of("0.21.7")
    q, (k, v) = torch.randn(2, 7, 4, 8, device=device), torch.randn(2, 2, keys, 2, 8, device=device)
    mask = torch.ones(7, keys, dtype=torch.bool).tril(0 if causal else keys)
    out, lse = (t.transpose(1, 2) for t in reference.attention(*(t.transpose(1, 2) for t in (q, k, v)), mask))
    assert_close(natten.attention(q, k, v, causal), out)
    assert_close(natten.attention(q, k, v, causal, return_lse=True), (out, lse))


def test_packed_sequences(natten_of):
    natten, (q, k, v) = natten_of("0.21.7"), torch.randn(3, 1, 9, 2, 8)
    expected = torch.cat(
        [natten.attention(q[:, :3], k[:, :5], v[:, :5]), natten.attention(q[:, 3:], k[:, 5:], v[:, 5:])], 1
    )
    assert_close(natten.attention(q, k, v, seqlens_Q=torch.tensor([3, 6]), seqlens_KV=torch.tensor([5, 4])), expected)
    ends = {"cumulative_seqlen_Q": torch.tensor([0, 3, 9]), "cumulative_seqlen_KV": torch.tensor([0, 5, 9])}
    assert_close(natten.attention(q, k, v, **ends, max_seqlen_Q=6, max_seqlen_KV=5, return_lse=True)[0], expected)
    generate = natten.utils.varlen.generate_varlen_parameters
    made = generate(q, k, v, torch.tensor([3, 6]), np.array([5, 4]))
    assert_close(made, (*(each.int() for each in ends.values()), 6, 5))
    assert generate(q, k, v) == (None, None, 0, 0)
    with pytest.raises(ValueError, match="seqlens_KV is None; give both"):
        generate(q, k, v, torch.tensor([3, 6]))


def test_merging_parts_with_no_keys(natten_of, device):
    natten, (q, k, v) = natten_of("0.21.7"), torch.randn(3, 1, 4, 2, 8, device=device)
    nothing, something = (natten.attention(q, k[:, :keys], v[:, :keys], return_lse=True) for keys in (0, 4))
    assert_close(natten.attention(q, k[:, :0], v[:, :0]), nothing[0])
    for other in (nothing, something):
        outputs = [torch.full_like(q, torch.nan).requires_grad_(), other[0].clone().requires_grad_()]
        lses = [lse.clone().requires_grad_() for _, lse in (nothing, other)]
        merged = natten.merge_attentions(outputs, lses)
        assert_close(merged, other)
        grads = torch.autograd.grad(merged[0].sum() + merged[1].exp().sum(), outputs + lses)
        assert all(grad.isfinite().all() for grad in grads)


def test_merging_is_one_softmax(natten_of):
    natten, inputs = natten_of("0.21.7"), torch.randn(3, 1, 9, 2, 8, requires_grad=True)
    q, k, v = inputs
    parts = [
        natten.attention(q, k[:, part], v[:, part], return_lse=True) for part in (slice(2), slice(2, 6), slice(6, 9))
    ]
    merged, whole = natten.merge_attentions(*zip(*parts, strict=True)), natten.attention(q, k, v, return_lse=True)
    assert_close(merged, whole)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out, _ in (merged, whole)))
