"""Reading requirement files, and telling which lines are ours."""

import base64
import codecs
import http.server
import threading
from pathlib import Path

import pytest

from ninjaless.install import holding, lines, serving, trees
from ninjaless.install.files import Request

LISTED = """\
# Zoë's list
--extra-index-url https://example.org/simple  # more wheels
-r "more lists/base.txt"
-cpins.txt
Flash_Attn[dev] >= 2.6 ; python_version >= "3"
absent; python_version < "3"
six==1.16.0 \\
    --hash=sha256:aa \\
    --hash sha256:bb
torch-scatter -f https://example.org/wheels
-e git+https://${NAME}@example.org/tool.git@main#egg=Tool[fast]
tool2 @ https://example.org/tool2-1.0-py3-none-any.whl#sha256=cc ; os_name != "none"
"""
READ = [
    "numpy<3",
    "flash-attn[dev]>=2.6",
    "six==1.16.0 --hash=sha256:aa --hash=sha256:bb",
    "torch-scatter",
    "-e git+https://ann@example.org/tool.git@main#egg=Tool",
    "https://example.org/tool2-1.0-py3-none-any.whl#sha256=cc",
]


def line(text):
    return lines.parse(text, "a file", Path())


@pytest.mark.parametrize(
    ("encoding", "mark", "end"),
    [
        *[("utf-8", b"", "\n"), ("utf-8", codecs.BOM_UTF8, "\r\n"), ("cp1252", b"", "\r\n")],
        *[("utf-16-le", codecs.BOM_UTF16_LE, "\r\n"), ("utf-16-be", codecs.BOM_UTF16_BE, "\n")],
    ],
)
def test_a_file_reads_as_pip_reads_it(encoding, mark, end, tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "ann")
    (tmp_path / "café" / "more lists").mkdir(parents=True)
    texts = {"all.txt": LISTED, "more lists/base.txt": "numpy<3\n-r ../all.txt", "pins.txt": "natten==0.17.4\n"}
    for name, text in texts.items():
        (tmp_path / "café" / name).write_bytes(mark + text.replace("\n", end).encode(encoding))
    request = Request.of([], [], [str(tmp_path / "café" / "all.txt")], [])
    assert [each.for_pip for each in request.lines] == READ
    assert (request.lines[2].origin[-15:], request.lines[4].name) == ("all.txt, line 7", "tool")
    assert list(map(str, request.constraints)) == ["natten==0.17.4"]
    assert request.options == ["--extra-index-url https://example.org/simple"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("numpy=1.2", r"line 2: 'numpy=1\.2' is no requirement"),
        ("pip install numpy", "line 2: 'pip install numpy' is no requirement"),
        ("-r gone.txt", r"line 2: cannot read .*gone\.txt"),
        ("./gone", "line 2: there is no gone"),
        ("numpy --user", "line 2: '--user' is no option"),
        ("-f", "line 2: -f has no value"),
        ("-r 'open", "line 2: .* mend its quotes"),
    ],
)
def test_a_bad_line_is_named(text, message, tmp_path):
    (tmp_path / "list.txt").write_text(f"six\n{text}\n")
    with pytest.raises(ValueError, match=message):
        Request.of([], [], [str(tmp_path / "list.txt")], [])


def test_a_folder_stands_for_its_list_and_its_project(tmp_path):
    def read():
        return [each.path or str(each) for each in Request.of([str(tmp_path)], [], [], []).lines]

    with pytest.raises(ValueError, match=r"has no requirements\.txt"):
        read()
    (tmp_path / "part").mkdir()
    (tmp_path / "requirements.txt").write_text("six\n./part")
    (tmp_path / "setup.py").write_text("input('Which card have you?')")
    assert read() == ["six", tmp_path / "part"]
    (tmp_path / "pyproject.toml").write_text("[project]")
    assert read() == ["six", tmp_path / "part", tmp_path]


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("git+https://github.com/Dao-AILab/flash-attention.git", "flash-attn"),
        ("flash_attn @ git+ssh://git@github.com/Dao-AILab/flash-attention@v2.7.4.post1", "flash-attn==2.7.4.post1"),
        ("git+https://github.com/mit-han-lab/torchsparse.git@v1.4.0#egg=torchsparse", "torchsparse==1.4.0"),
        ("git+https://github.com/mit-han-lab/torchsparse.git@1234567", "torchsparse"),
        ("git+https://github.com/traveller59/spconv.git@refs/tags/v1.2.1", "spconv==1.2.1"),
        ("https://github.com/SHI-Labs/NATTEN/releases/download/v0.17.5/natten-0.17.5.tar.gz", "natten==0.17.5"),
        ("https://github.com/SHI-Labs/NATTEN/archive/refs/tags/v0.17.4.zip", "natten==0.17.4"),
        (
            "https://data.pyg.org/whl/torch-2.5.0%2Bcu124/torch_scatter-2.1.2%2Bpt25-cp311-cp311-linux_x86_64.whl",
            "torch-scatter==2.1.2+pt25",
        ),
        ("https://data.pyg.org/whl/torch-2.5.0/torch_sparse-0.6.18-cp311-cp311-linux_x86_64.whl", None),
        ("flash-attn @ git+https://github.com/someone/flash-attention.git", None),
        ("git+https://github.com/Dao-AILab/flash-attention-turing.git", None),
        ("git+https://github.com.example.org/Dao-AILab/flash-attention.git", None),
        ("git+https://github.com/Dao-AILab/flash-attention.git#subdirectory=hopper", None),
        ("git+https://github.com/Dao-AILab/flash-attention.git@refs/pull/7/head", None),
        ("https://github.com/someone/SageAttention/releases/download/v2/sageattention-2.2.0-py3-none-any.whl", None),
        ("spconv-triton", None),
    ],
)
def test_only_a_packages_own_address_is_served(text, plain):
    found = serving.as_plain(line(text))
    assert (found and str(found)) == plain


def test_extras_may_name_each_other():
    requires = ["six", "tool[a]; extra == 'all'", "tool[b]; extra == 'a'", "left; extra == 'b'", "not; extra == 'c'"]
    assert [each.name for each in lines.required_by("tool", requires, ["all"])] == ["six", "left"]


@pytest.mark.parametrize(
    ("pin", "left", "notes"),
    [
        ("torch==2.11.0", ["torchvision==0.26.0", "nvidia-nccl-cu12==2.1", "nvidia-ml-py==12"], 0),
        ("torch==2.6.0", ["torchvision", "nvidia-ml-py==12"], 3),
    ],
)
def test_pins_for_another_torch_give_way(pin, left, notes):
    asked = map(line, [pin, "torchvision==0.26.0", "nvidia-nccl-cu12==2.1", "nvidia-ml-py==12"])
    result = holding.apply(list(asked), holding.held({"torch": "2.11.0+cu130", "nvidia-ml-py": "13"}))
    assert (list(map(str, result[0])), len(result[1])) == (left, notes)


@pytest.mark.parametrize("triton", ["triton-windows", "triton-rocm", "triton-xpu"])
def test_a_twin_under_another_name_gives_way(triton):
    kept = holding.held({"torch": "2.11.0", triton: "3.6.0", "nvidia-cudnn-cu13": "9", "nvidia-cublas": "13"})
    left, notes = holding.apply(list(map(line, ["triton==3.1", "nvidia-cudnn-cu12", "nvidia-cublas-cu12"])), kept)
    assert (list(map(str, left)), len(notes)) == (["nvidia-cublas-cu12"], 2)


def test_extras_and_relative_urls_are_kept(tmp_path):
    found = line("git+https://example.org/all.git#egg=tool[a,b]&subdirectory=tool")
    assert (found.extras, found.url) == ({"a", "b"}, "git+https://example.org/all.git#egg=tool&subdirectory=tool")
    assert {lines.parse(text, "", tmp_path).path for text in ("file:part", "tool @ file:./part")} == {tmp_path / "part"}


def test_a_folder_is_not_taken_for_a_strangers_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    assert list(map(str, Request.of(["app"], [], [], []).lines)) == ["app"]
    (tmp_path / "app" / "requirements.txt").touch()
    with pytest.raises(ValueError, match=r"write \./app"):
        Request.of(["app"], [], [], [])


def test_a_remote_file_gets_its_login():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            is_ann = self.headers["Authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"
            self.wfile.write(b"-r more.txt" if self.path == "/all.txt" else b"six" if is_ann else b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request = Request.of([], [], [f"http://ann:p%40ss@127.0.0.1:{server.server_port}/all.txt"], [])
        server.shutdown()
    assert list(map(str, request.lines)) == ["six"]


@pytest.mark.parametrize(
    ("setup", "requires", "traits"),
    [
        ("import os, torch; setup(ext_modules=[])", "", (True, True)),
        ("try: import torch\nexcept ImportError: pass", "", (True, False)),
        ("# from torch.utils import cpp_extension\nprint('''\nimport torch''')", "", (False, False)),
        ("import torchvision; setup(ext_modules=[])", "'cython'", (False, True)),
        ("", '\n"scikit-build-core[pyproject]",  # it\'s [needed]\n"torch>=2"', (True, True)),
        ("", '"setuptools",  # "torch"\n', (False, False)),
    ],
)
def test_a_build_is_told_from_its_files(setup, requires, traits, tmp_path):
    (tmp_path / "setup.py").write_text(setup, "utf-8-sig")
    (tmp_path / "pyproject.toml").write_text(f"[build-system]\nrequires = [{requires}]\n")
    assert trees.traits(tmp_path) == traits
