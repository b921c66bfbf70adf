"""What to tell a user whose source did not compile."""

from __future__ import annotations

import re

from ninjaless.jit.sources import Sources
from ninjaless.runtime.nvidia import nvrtc

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MISSING_HEADER = re.compile(r'(?:could not|cannot) open source file "([^"]+)"')
_WHEEL_OF_HEADER = {
    r"crt/": ("crt",),
    r"cuda/|cub/|nv/|thrust/": ("cccl", "crt"),
    r"cuda_\w+\.h|mma\.h|cooperative_groups|math_constants|vector_types": ("runtime", "crt", "cccl"),
}
_HOST_CODE = {
    r"#\s*include\s*[<\"](torch|ATen|c10|pybind11)/": "delete this: kernels need none of PyTorch's headers",
    r"^(?=\w).*\b(torch|at)::Tensor\b": "write this function in Python",
    r"\bAT_DISPATCH_\w+": 'choose the type in Python: module["kernel<float>"]',
    r"\bPackedTensorAccessor\w*": "take a pointer and the sizes in place of this accessor",
    r"\b(PYBIND11_MODULE|TORCH_LIBRARY)": "delete this: every kernel is an attribute of the module",
}
_LAUNCH = re.compile(r"([\w:]+(?:<[^<>]*>)?)\s*<<<(.*?)>>>\s*\((.*?)\)\s*;", re.DOTALL)


def without_comments(text: str) -> str:
    """Line numbers stay as they were."""
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)


def printable(message: str) -> str:
    """A compiler quotes the source, which must not steer the terminal."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], message.replace("\r\n", "\n")).strip()


def explained(log: str, sources: Sources) -> str:
    texts = {sources.name: sources.text, **sources.headers}
    if steps := [step for name, text in texts.items() for step in _host_code(name, without_comments(text))]:
        return printable(
            "This source has host code, which belongs in Python. Keep its kernels, and:\n" + "\n".join(steps)
        )
    log = re.sub(
        r"\n+(\d+ (catastrophic )?errors? detected in the compilation|Compilation terminated|Remark: ).*", "", log
    )
    if missing := _MISSING_HEADER.search(log):
        for pattern, wheels in _WHEEL_OF_HEADER.items():
            if re.match(pattern, missing[1]):
                return printable(f"{log}\nThat header is in a wheel; run: {nvrtc.toolkit().install_line(*wheels)}")
    return printable(log)


def _host_code(name: str, text: str) -> list[str]:
    def line_of(match: re.Match[str]) -> int:
        return text.count("\n", 0, match.start()) + 1

    steps = {
        line_of(match): step
        for pattern, step in _HOST_CODE.items()
        for match in re.finditer(pattern, text, re.MULTILINE)
    }
    for launch in _LAUNCH.finditer(text):
        kernel, shape, arguments = (" ".join(part.split()) for part in launch.groups())
        access = f".{kernel}" if kernel.isidentifier() else f'["{kernel}"]'
        shape = re.sub(r",[^,]*[sS]tream[^,]*$", "", shape)
        arguments = re.sub(r"\.(?:mutable_|const_)?data(?:_ptr)?(?:<[^>]*>)?\(\)", "", arguments)
        steps[line_of(launch)] = f"launch from Python: module{access}[{shape}]({arguments})"
    return [f"  {name}({line}): {step}" for line, step in sorted(steps.items())]
