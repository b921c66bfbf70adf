"""Every name of natten that we serve: its releases, its modules, its signature there, and what it does.

In a module or a name, `#` stands for the number of token axes. "." is the package itself.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ninjaless.compat.namespace import Export, function
from ninjaless.compat.natten import arguments, calls, configs, dense, flops, switches
from ninjaless.compat.natten.configs import KernelSchedule  # older pickles look for it here
from ninjaless.compat.natten.modules import Layer, PaddingLayer, initialize
from ninjaless.compat.natten.switches import getter, setter

_Make = Callable[[str, str, dict[str, Any]], Any]  # from the signature, the home module and the rank, to the value


def _rows(releases: str, modules: str, signatures: str, make: _Make, ranks: str = "123") -> Iterator[Export]:
    """`signatures` may start with several names, as in "a|b(x, y)"."""
    since, _, until = releases.partition(" to ")
    names, bracket, parameters = signatures.partition("(")
    for name in names.split("|"):
        for rank in ranks if "#" in name else [""]:
            paths = [module.strip(".") for module in modules.replace("#", rank).split()]
            signature, fixed = name.replace("#", rank) + bracket + parameters, {"rank": int(rank)} if rank else {}
            made = functools.partial(_made, make, signature, fixed)
            yield Export(since, until or since, paths, name.replace("#", rank), made)


def _made(make: _Make, signature: str, fixed: dict[str, Any], home: str) -> Any:
    return make(signature, home, fixed)


def _calls(target: Callable[..., Any], **always: Any) -> _Make:
    return lambda signature, home, rank: function(signature, target, home, **rank, **always)


def _value(value: Any) -> _Make:
    return lambda *_: value


def _layer(base: type | None = None, **always: Any) -> _Make:
    """With no `base`, the layer derives from the generic one of its module."""

    def make(signature: str, home: str, rank: dict[str, Any]) -> type:
        name, _, parameters = signature.partition("(")
        constructor = function(f"__init__(self, {parameters}", initialize, home, **always)
        constructor.__qualname__ = f"{name}.__init__"  # for the TypeError of another generation's call
        parent = base or sys.modules[home].NeighborhoodAttentionGeneric
        return type(name, (parent,), {"__init__": constructor, "__module__": home, "rank": 2, **rank})

    return make


def _autograd_function(target: Callable[..., Any], **always: Any) -> _Make:
    def make(signature: str, home: str, rank: dict[str, Any]) -> type:
        name, _, parameters = signature.partition("(")
        apply = function(f"apply({parameters}", target, home, **rank, **always)
        return type(name, (), {"apply": staticmethod(apply), "__module__": home})

    return make


def _version(_: str, home: str, __: dict[str, Any]) -> str:
    return sys.modules[home.partition(".")[0]].__version__


_F, _TOP_F, _CONTEXT = "functional", "functional .", "context ."
_DEPTH = "kernel_size_d, kernel_size, dilation_d, dilation"
_LEGACY_FUSED = "query, key, value, kernel_size, dilation=1, is_causal=False, rpb=None, scale=None"
_ADDITIONAL = "additional_keys=None, additional_values=None"
_APPLY = "FusedNeighborhoodAttention#D(query, key, value, rpb, kernel_size, dilation, is_causal, scale, tiling, backward_tiling)"
_TUNING = "backward_kv_splits=None, backward_use_pt_reduction=False, run_persistent_kernel=True, kernel_schedule=None, torch_compile=False"
_FUSED = (
    "na#d|neighborhood_attention_generic(query, key, value, kernel_size, stride=1, dilation=1, is_causal=False, "
    f"scale=None, {_ADDITIONAL}, attention_kwargs=None, backend=None, q_tile_shape=None, kv_tile_shape=None, "
    f"backward_q_tile_shape=None, backward_kv_tile_shape=None, {_TUNING}"
)
_PACKING = (
    "seqlens_Q=None, seqlens_KV=None, cumulative_seqlen_Q=None, cumulative_seqlen_KV=None, max_seqlen_Q=None, "
    "max_seqlen_KV=None"
)
_DENSE_TUNING = (
    "backend=None, q_tile_size=None, kv_tile_size=None, backward_q_tile_size=None, backward_kv_tile_size=None, "
    f"{_TUNING}, return_lse=False"
)
_LAYER = "NeighborhoodAttention#D"
_PROJECTIONS = "qkv_bias=True, qk_scale=None, attn_drop=0.0, proj_drop=0.0"
_BIASED = f"dim, num_heads, kernel_size, dilation=1, is_causal=False, rel_pos_bias=False, {_PROJECTIONS}"
_STRIDED = "num_heads, kernel_size, stride=1, dilation=1, is_causal=False, qkv_bias=True, qk_scale=None, proj_drop=0.0"
_SCORES, _SUMS = _calls(calls.scores), _calls(calls.sums)
_OLD_FUSED = _calls(calls.fused, odd=True)
_LATE_FUSED = f"na#d({_LEGACY_FUSED}, {_ADDITIONAL}, xformers_kwargs=None)"
_COUNTING = "kernel_size, dilation, is_causal, is_heads_last, return_macs=False"
_TUNER_MODES = ("enabled_for_forward", "enabled_for_backward", "thorough_mode_forward", "thorough_mode_backward")
_FLEX, _FLEX_BACKPROP = "is_flex_compile_allowed", "is_flex_compile_backprop_allowed"
_USE_AUTOTUNER = (
    "use_autotuner(forward_pass=None, backward_pass=None, thorough_mode_forward=None, thorough_mode_backward=None, "
    "warmup_steps_forward=None, warmup_steps_backward=None, steps_forward=None, steps_backward=None)"
)
_USE_FUSED = _calls(switches.use_fused_na)
_CAPABILITIES = "has_half|has_bfloat|has_gemm|has_tf32_gemm|has_fp32_gemm|has_fp64_gemm(device_index=None)"

# fmt: off
_TABLE: list[tuple[Any, ...]] = [
    # The unfused pair.
    ("0.14.1 to 0.14.4", _F, "natten#dqkrpb(query, key, rpb, dilation)", _SCORES, "12"),
    ("0.14.5 to 0.17.4", _F, "natten#dqkrpb(query, key, rpb, kernel_size, dilation)", _SCORES, "12"),
    ("0.14.6 to 0.17.4", _F, "natten#dqk(query, key, kernel_size, dilation)", _SCORES, "12"),
    ("0.14.1 to 0.14.5", _F, "natten#dav(attn, value, dilation)", _SUMS, "12"),
    ("0.14.6 to 0.17.4", _F, "natten#dav(attn, value, kernel_size, dilation)", _SUMS, "12"),
    ("0.14.1 to 0.14.4", _F, "NATTEN#DQKRPBFunction(query, key, rpb, dilation)", _autograd_function(calls.scores), "12"),
    ("0.14.5 to 0.14.6", _F, "NATTEN#DQKRPBFunction(query, key, rpb, kernel_size, dilation)", _autograd_function(calls.scores), "12"),
    ("0.14.1 to 0.14.5", _F, "NATTEN#DAVFunction(attn, value, dilation)", _autograd_function(calls.sums), "12"),
    ("0.14.6", _F, "NATTEN#DAVFunction(attn, value, kernel_size, dilation)", _autograd_function(calls.sums), "12"),
    ("0.15.0 to 0.17.4", _F, f"natten#dqkrpb(query, key, rpb, {_DEPTH})", _SCORES, "3"),
    ("0.15.0 to 0.17.4", _F, f"natten#dqk(query, key, {_DEPTH})", _SCORES, "3"),
    ("0.15.0 to 0.17.4", _F, f"natten#dav(attn, value, {_DEPTH})", _SUMS, "3"),
    ("0.15.0 to 0.15.1", _F, "na#d_qk(query, key, kernel_size, dilation, additional_keys=None)", _SCORES, "12"),
    ("0.15.0 to 0.15.1", _F, "na#d_qk_with_bias(query, key, bias, kernel_size, dilation, additional_keys=None)", _SCORES, "12"),
    ("0.15.0 to 0.15.1", _F, "na#d_av(attn, value, kernel_size, dilation, additional_values=None)", _SUMS, "12"),
    ("0.15.0 to 0.15.1", _F, f"na#d_qk(query, key, {_DEPTH}, additional_keys=None)", _SCORES, "3"),
    ("0.15.0 to 0.15.1", _F, f"na#d_qk_with_bias(query, key, bias, {_DEPTH}, additional_keys=None)", _SCORES, "3"),
    ("0.15.0 to 0.15.1", _F, f"na#d_av(attn, value, {_DEPTH}, additional_values=None)", _SUMS, "3"),
    ("0.17.0 to 0.17.5", _F, "na#d_qk(query, key, kernel_size, dilation=1, additional_keys=None, is_causal=False, rpb=None)", _SCORES),
    ("0.17.0 to 0.17.5", _F, "na#d_av(attn, value, kernel_size, dilation=1, additional_values=None, is_causal=False)", _SUMS),

    # Fused attention. The fifth argument is the dilation up to 0.17, and the stride after it.
    ("0.17.0 to 0.17.3", _F, f"na#d({_LEGACY_FUSED})", _OLD_FUSED),
    ("0.17.4", "functional experimental", _LATE_FUSED, _OLD_FUSED),
    ("0.17.5", "functional experimental", _LATE_FUSED, _calls(calls.fused)),
    ("0.17.0 to 0.17.3", _F, _APPLY, _autograd_function(calls.fused, odd=True)),
    ("0.17.4", _F, _APPLY, _autograd_function(calls.fused, odd=True, return_lse=True)),
    ("0.17.5", _F, _APPLY, _autograd_function(calls.fused, return_lse=True)),
    ("0.20.0 to 0.20.1", _TOP_F, f"{_FUSED}, try_fuse_additional_kv=False)", _calls(calls.fused)),
    ("0.21.0 to 0.21.7", _TOP_F, f"{_FUSED}, return_lse=False)", _calls(calls.fused)),
    ("0.20.0 to 0.21.1", _TOP_F, f"attention(query, key, value, scale=None, {_DENSE_TUNING})", _calls(dense.attention)),
    ("0.21.5 to 0.21.7", _TOP_F, f"attention(query, key, value, is_causal=False, scale=None, {_PACKING}, {_DENSE_TUNING})", _calls(dense.attention)),
    ("0.20.0 to 0.21.7", "attn_merge functional .", "merge_attentions(outputs, lse_tensors, torch_compile=True, use_autograd_fix=True)", _calls(dense.merge_attentions)),

    # Layers.
    ("0.14.1 to 0.14.4", "natten#d .", f"{_LAYER}(dim, kernel_size, num_heads, {_PROJECTIONS}, dilation=None)", _layer(PaddingLayer, bias=True, odd=True), "12"),
    ("0.14.1 to 0.14.4", "natten2d .", f"NeighborhoodAttention(dim, kernel_size, num_heads, {_PROJECTIONS}, dilation=None)", _layer(PaddingLayer, bias=True, odd=True)),
    ("0.14.5 to 0.15.1", "natten#d .", f"{_LAYER}(dim, num_heads, kernel_size, dilation=1, bias=True, {_PROJECTIONS})", _layer(PaddingLayer, odd=True), "12"),
    ("0.15.0 to 0.15.1", "natten#d .", f"{_LAYER}(dim, num_heads, kernel_size, kernel_size_d=None, dilation=1, dilation_d=None, bias=True, {_PROJECTIONS})", _layer(PaddingLayer, odd=True), "3"),
    ("0.17.0 to 0.17.3", "na#d natten#d .", f"{_LAYER}({_BIASED})", _layer(Layer, odd=True)),
    ("0.17.4", "na#d natten#d .", f"{_LAYER}({_BIASED}, use_experimental_ops=False)", _layer(Layer, odd=True)),
    ("0.17.5", "na#d natten#d .", f"{_LAYER}({_BIASED}, use_experimental_ops=False)", _layer(Layer)),
    ("0.20.0", "modules", f"NeighborhoodAttentionGeneric(na_dim, dim, {_STRIDED})", _layer(Layer)),
    ("0.20.0", "modules .", f"{_LAYER}(dim, {_STRIDED})", _layer()),
    ("0.20.1 to 0.21.7", "modules", f"NeighborhoodAttentionGeneric(na_dim, embed_dim, {_STRIDED})", _layer(Layer)),
    ("0.20.1 to 0.21.7", "modules .", f"{_LAYER}(embed_dim, {_STRIDED})", _layer()),

    # Helpers and types.
    ("0.14.1 to 0.17.5", "flops", "add_natten_handle(flop_ctr)", _calls(flops.add_natten_handle)),
    ("0.14.1 to 0.17.5", "flops", "get_flops(model, input, disable_warnings=False)", _calls(flops.get_flops)),
    ("0.17.4 to 0.17.5", "flops", f"fna_flop_count(q_shape, k_shape, v_shape, {_COUNTING})", _calls(flops.by_formula, products=2)),
    ("0.17.4 to 0.17.5", "flops", f"na_qk_flop_count(q_shape, k_shape, {_COUNTING})", _calls(flops.by_formula, products=1)),
    ("0.17.4 to 0.17.5", "flops", f"na_av_flop_count(a_shape, v_shape, {_COUNTING})", _calls(flops.by_formula, products=1)),
    ("0.20.0 to 0.21.7", "version", "__version__", _version),
    ("0.21.5 to 0.21.7", "utils.varlen", "generate_varlen_parameters(query, key, value, seqlens_Q=None, seqlens_KV=None)", _calls(dense.generate_varlen_parameters)),
    ("0.17.0 to 0.17.5", "utils.checks utils", "get_num_na_weights", _value(arguments.get_num_na_weights)),
    *[
        (releases, modules, check.__name__, _value(check))
        for releases, modules in (("0.17.0 to 0.17.5", "utils.checks utils"), ("0.20.0 to 0.21.7", "utils.checks"))
        for check in (arguments.check_kernel_size_arg, arguments.check_dilation_arg, arguments.check_causal_arg)
    ],
    ("0.20.0 to 0.21.7", "utils.checks", "check_stride_arg", _value(arguments.check_stride_arg)),
    ("0.17.0 to 0.17.5", "utils.checks utils", "check_all_args(na_dim, kernel_size, dilation, is_causal)", _calls(arguments.check_all_args)),
    ("0.20.0 to 0.21.7", "utils.checks", "check_all_args(na_dim, kernel_size, stride, dilation, is_causal)", _calls(arguments.check_all_args)),
    ("0.17.0 to 0.21.7", "types", "Dimension#DType|DimensionType", _value(tuple[int, ...])),
    ("0.17.0 to 0.21.7", "types", "Dimension#DTypeOrDed|DimensionTypeOrDed", _value(int | tuple[int, ...])),
    ("0.17.0 to 0.21.7", "types", "CausalArg#DType|CausalArgType", _value(tuple[bool, ...])),
    ("0.17.0 to 0.21.7", "types", "CausalArg#DTypeOrDed|CausalArgTypeOrDed", _value(bool | tuple[bool, ...])),
    ("0.17.0 to 0.17.5", "types", "FnaTileShapeType|FnaForwardConfigType|FnaBackwardConfigType", _value(tuple[Any, ...])),
    ("0.20.0 to 0.21.7", "types", "KernelSchedule", _value(KernelSchedule)),

    # What this build can do.
    ("0.15.0 to 0.15.1", _TOP_F, "has_cuda()", _calls(switches.has_cuda)),
    ("0.15.0 to 0.15.1", _TOP_F, _CAPABILITIES, _calls(switches.supported)),
    ("0.15.0 to 0.15.1", _F, "get_device_cc(device_index=None)", _calls(switches.get_device_cc)),
    ("0.17.0 to 0.17.5", "utils", "get_device_cc(device_index=None)", _calls(switches.get_device_cc)),
    ("0.17.0 to 0.17.5", _CONTEXT, "has_cuda()", _calls(switches.has_cuda)),
    ("0.17.0 to 0.17.5", _CONTEXT, f"has_fna|has_fused_na|{_CAPABILITIES}", _calls(switches.supported)),
    ("0.20.0 to 0.21.7", ".", "HAS_LIBNATTEN", _value(True)),
    *[
        (
            "0.20.0 to 0.21.7", "backends .",
            f"get_{direction}configs_for_{backend}_{kind}(query=None, key=None, value=None, input_tensor=None)",
            _calls(configs.configs, windowed=kind == "fna", scheduled=backend == "cutlass_hopper" and not direction),
        )
        for kind in ("fna", "fmha")
        for direction in ("", "bwd_")
        for backend in ("cutlass", "cutlass_hopper", "cutlass_blackwell", *([] if direction else ["flex"]))
    ],

    # Switches.
    ("0.17.0 to 0.21.7", "context", "NattenContext", _value(switches.GENERAL)),
    ("0.17.0 to 0.17.5", "context", "AutotunerContext", _value(switches.AUTOTUNER)),
    ("0.17.0 to 0.21.7", "context", "MemoryUsagePreference", _value(switches.MemoryUsagePreference)),
    *[
        (releases, modules, f"{verb}_{name}()", _calls(setter(**{switch: verb == "enable"})))
        for releases, modules in (("0.15.0 to 0.15.1", _TOP_F), ("0.17.0 to 0.17.5", _CONTEXT))
        for verb in ("enable", "disable")
        for name, switch in (("tf32", "tf32"), ("tiled_na", "tiled"), ("gemm_na", "gemm"))
    ],
    *[
        row
        for releases, setter_name, getter_name, switch in (
            ("0.17.0 to 0.17.5", "use_tf32_in_gemm_na", "is_tf32_in_gemm_na_enabled", "tf32"),
            ("0.17.0 to 0.17.5", "use_tiled_na", "is_tiled_na_enabled", "tiled"),
            ("0.17.0 to 0.17.5", "use_gemm_na", "is_gemm_na_enabled", "gemm"),
            ("0.17.0 to 0.21.7", "use_deterministic_algorithms", "are_deterministic_algorithms_enabled", "is_deterministic_mode_enabled"),
            ("0.20.0 to 0.21.7", "allow_flex_compile_backprop", _FLEX_BACKPROP, _FLEX_BACKPROP),
        )
        for row in (
            (releases, _CONTEXT, f"{setter_name}(mode=True)", _calls(setter(**{switch: "mode"}))),
            (releases, _CONTEXT, f"{getter_name}()", _calls(getter(switch))),
        )
    ],
    ("0.17.0 to 0.21.7", _CONTEXT, "use_kv_parallelism_in_fused_na(mode=True)", _calls(switches.use_kv_parallelism)),
    ("0.17.0 to 0.21.7", _CONTEXT, "is_kv_parallelism_in_fused_na_enabled()", _calls(getter("is_kv_parallelism_enabled"))),
    ("0.17.0 to 0.17.1", _CONTEXT, "use_fused_na|use_fna(mode=True, kv_parallel=False)", _USE_FUSED),
    ("0.17.3 to 0.17.4", _CONTEXT, "use_fused_na|use_fna(mode=True, kv_parallel=True)", _USE_FUSED),
    ("0.17.5", _CONTEXT, "use_fused_na|use_fna(mode=True, kv_parallel=True, use_flex_attention=False, force_flex_attention=False)", _USE_FUSED),
    ("0.17.5", _CONTEXT, "use_flex_attention|force_flex_attention()", _calls(switches.use_fused_na, mode=True, kv_parallel=True)),
    ("0.17.0 to 0.17.5", _CONTEXT, "is_fused_na_enabled|is_fna_enabled()", _calls(switches.is_fused_na_enabled)),
    ("0.17.0 to 0.17.5", _CONTEXT, _USE_AUTOTUNER, _calls(switches.use_autotuner)),
    ("0.17.0 to 0.17.5", _CONTEXT, "disable_autotuner()", _calls(setter(**dict.fromkeys(_TUNER_MODES, False)))),
    ("0.17.0 to 0.17.5", _CONTEXT, "is_autotuner_enabled()", _calls(getter(*_TUNER_MODES[:2]))),
    *[
        ("0.17.0 to 0.17.5", _CONTEXT, f"is_autotuner_{name}_for_{direction}()", _calls(getter(f"{switch}_{direction}")))
        for name, switch in (("enabled", "enabled_for"), ("thorough", "thorough_mode"))
        for direction in ("forward", "backward")
    ],
    ("0.17.0 to 0.21.7", _CONTEXT, "set_memory_usage_preference(pref='default')", _calls(switches.set_memory_usage_preference)),
    ("0.17.0 to 0.21.7", _CONTEXT, "get_memory_usage_preference()", _calls(switches.get_memory_usage_preference)),
    *[
        ("0.17.0 to 0.21.7", _CONTEXT, f"is_memory_usage_{preference}()", _calls(switches.prefers(preference)))
        for preference in ("default", "strict", "unrestricted")
    ],
    ("0.20.0 to 0.21.7", _CONTEXT, "allow_flex_compile(mode=True, backprop=False)", _calls(setter(**{_FLEX: "mode", _FLEX_BACKPROP: "backprop"}))),
    ("0.20.0 to 0.21.7", _CONTEXT, "is_flex_compile_allowed()", _calls(getter(_FLEX))),
    ("0.20.0 to 0.21.7", _CONTEXT, "disable_flex_compile()", _calls(setter(**{_FLEX: False, _FLEX_BACKPROP: False}))),
    ("0.20.0 to 0.21.7", _CONTEXT, "disable_flex_compile_backprop()", _calls(setter(**{_FLEX_BACKPROP: False}))),
]
# fmt: on

EXPORTS = [export for row in _TABLE for export in _rows(*row)]
