import ctypes
import struct
import threading
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from ninjaless.runtime.arguments import Constant, Integer, Launch
from ninjaless.runtime.device import KNOWN_GPUS
from ninjaless.runtime.nvidia import triton_compiler
from ninjaless.runtime.nvidia.binding import Packed
from ninjaless.runtime.nvidia.cubin import parameter_sizes
from ninjaless.runtime.nvidia.launcher import CONFIG, Frame, _launcher_of, check_layout
from ninjaless.runtime.plans import Planned
from tests.compiling import planned_launches
from tests.processes import run_python


@triton.jit
def _affine(source, target, count, factor, offset, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + index, tl.load(source + index, index < count) * factor + offset, index < count)


@Planned
def affine(gpu, operands, factor, offset, block=128):
    source, target = operands
    (count,) = source.shape
    arguments = source.pointer(), target.pointer(), count, factor, Integer(offset, wide=True), Constant(block)
    return Launch(_affine, triton.cdiv(count, block), arguments, {"num_warps": 4})


def planned():
    return planned_launches(80, affine, (torch.empty(9), torch.empty(9)), 2.0, 3)[0]


def compiled():
    return Packed(planned()).cubin(KNOWN_GPUS[80])


class Span(NamedTuple):
    start: object
    width: object


class Spans(NamedTuple):
    first: Span
    second: Span


@triton.jit
def _fill(spans, count):
    for step in range(count):
        tl.store(spans.second.start + tl.arange(0, spans.second.width), step)


def test_a_constant_in_a_tuple_of_tuples_outlives_a_loop():
    pointer = planned().arguments[0]
    spans = Spans(Span(pointer, Constant(32)), Span(pointer, Constant(64)))
    compiled = triton_compiler.compile_kernel(Launch(_fill, 1, (spans, 3), {}), 80)
    assert "tensor<64xi32>" in compiled.asm["ttir"]


def test_the_packed_layout_is_the_cubins_own():
    parameters = Packed(planned()).parameters(cubin := compiled())
    assert parameter_sizes(cubin.image, cubin.symbol)[:5] == [8, 8, 4, 4, 8]
    check_layout(cubin.image, cubin.symbol, parameters)
    with pytest.raises(RuntimeError, match=r"takes parameters of \[8, 8, 4, 4, 8.*packs \[8, 8, 8, 4, 8"):
        check_layout(cubin.image, cubin.symbol, ["Q", "Q", "q", *parameters[3:]])


@pytest.mark.parametrize(
    ("excess", "message"),
    [
        ({"shared_memory": 200_000}, "needs 200000 bytes of shared memory and sm_80 has 166912"),
        ({"tensor_memory": 513}, "needs 513 columns of tensor memory"),
        ({"threads": 2048}, "needs 2048 threads"),
    ],
)
def test_a_cubin_that_the_card_cannot_hold_is_refused(excess, message, monkeypatch):
    too_large = compiled()._replace(**excess)
    monkeypatch.setattr("ninjaless.runtime.nvidia.binding._cubins", {})
    monkeypatch.setattr(triton_compiler, "cubin_for", lambda *_, **__: too_large)
    with pytest.raises(RuntimeError, match=message):
        compiled()


def test_the_cache_tells_compilers_apart(monkeypatch, tmp_path):
    builds, honest = [], triton_compiler.compile_kernel(planned(), 80)
    monkeypatch.setattr(triton_compiler, "compile_kernel", lambda *_: builds.append(1) or honest)
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    changes = [
        lambda: None,
        lambda: monkeypatch.setenv("DISABLE_PTXAS_OPT", "1"),
        lambda: monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas")),
        lambda: (tmp_path / "ptxas").write_text("another release"),
        lambda: monkeypatch.setattr("ninjaless.__version__", "99"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert triton_compiler.cubin_for(planned(), 80) == triton_compiler.cubin_for(planned(), 80)
        assert len(builds) == count


@pytest.mark.parametrize("fails", [False, True])
def test_what_is_compiled_ahead_is_compiled_once_on_another_thread(fails, monkeypatch, tmp_path):
    builders, may_finish, honest = [], threading.Event(), triton_compiler.to_cubin

    def to_cubin(compiled):
        builders.append(threading.current_thread() is threading.main_thread())
        assert may_finish.wait(60)  # so the caller has gone on
        assert builders[-1] or not fails
        return honest(compiled)

    monkeypatch.setattr(triton_compiler, "to_cubin", to_cubin)
    monkeypatch.setattr(triton_compiler, "_started", set())
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    for _ in range(2):
        triton_compiler.compile_ahead(planned(), 80)
    may_finish.set()
    assert triton_compiler.cubin_for(planned(), 80).symbol == "_affine"
    assert builders == [False] + [True] * fails


def test_without_threads_a_kernel_is_compiled_when_it_is_needed(monkeypatch, tmp_path):
    def start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr(triton_compiler, "_started", set())
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    triton_compiler.compile_ahead(planned(), 80)
    assert triton_compiler.cubin_for(planned(), 80).symbol == "_affine"


def test_varying_parameters_adjoin_after_the_config():
    frame = Frame([b"abc", "2s", b"d", "4s"])
    frame.buffer[56:62] = b"xy1234"
    contents = [ctypes.string_at(address, size) for address, size in zip(frame.table, [3, 2, 1, 4], strict=True)]
    assert contents == [b"abc", b"xy", b"d", b"1234"]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_launch_hands_the_driver_its_shape_stream_and_values(count, monkeypatch):
    seen = []

    def launch_kernel(config, function, arguments, extra):
        table = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        seen.append((ctypes.string_at(config, 40), [ctypes.c_int.from_address(at).value for at in table[:count]]))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    launch = _launcher_of(count)(
        index=0,
        function=None,
        launch_kernel=launch_kernel,
        current_stream=lambda _: 7,
        attributes=b"",
        pack=struct.Struct(f"<{CONFIG}{count}i").pack_into,
        new_frame=lambda: Frame(["i"] * count),
    )
    launch(b"s" * 28, *range(5, 5 + count))
    assert seen == [(b"s" * 28 + struct.pack("<4xQ", 7), list(range(5, 5 + count)))]


def test_compiles_with_no_tools_and_only_once(tmp_path):
    code = """
        from ninjaless.runtime.nvidia import triton_compiler
        compile, calls = triton_compiler.compile_kernel, []
        triton_compiler.compile_kernel = lambda *arguments: calls.append(1) or compile(*arguments)
        from tests.runtime.test_launcher import compiled
        print(compiled().image[1:4].decode(), len(calls))
    """
    settings = {"PATH": "", "CC": None, "NINJALESS_CACHE": tmp_path / "ours", "TRITON_CACHE_DIR": tmp_path / "triton"}
    assert [run_python(code, **settings) for _ in range(2)] == ["ELF 1", "ELF 0"]
    assert not (tmp_path / "triton").exists()


@pytest.mark.gpu
def test_threads_on_their_own_streams_and_devices():
    results = {}

    def work(number):
        device = torch.device("cuda", number % torch.cuda.device_count())
        with torch.cuda.stream(torch.cuda.Stream(device)):
            a, b = torch.full((2, 100_000), float(number), device=device)
            for _ in range(200):
                affine((a, b), 1.0, 1)
                affine((b, a), 1.0, 2)
            results[number] = a.unique().tolist()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [number + 600] for number in range(4)}


@pytest.mark.gpu
def test_a_thread_with_no_context_launches():
    source, target = torch.ones(2, 10, device="cuda")
    thread = threading.Thread(target=affine, args=((source, target), 2.0, 3))
    thread.start()
    thread.join()
    assert target.tolist() == [5] * 10


@pytest.mark.gpu
def test_a_kernel_that_fails_names_the_override():
    source = torch.ones(10, device="cuda")
    with pytest.raises(RuntimeError, match="NINJALESS_PATH=torch"):
        affine((source, source), 2.0, 3, 100)  # Triton takes only powers of two


@pytest.mark.gpu
def test_launches_as_it_would_among_several_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    source, target = torch.ones(2, 11, device="cuda")
    affine((source, target), 2.0, 4)
    assert target.tolist() == [6] * 11
