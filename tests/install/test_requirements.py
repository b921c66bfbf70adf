"""Reading requirement files, and telling which lines are ours."""

import codecs

import pytest

from ninjaless.install import holding, lines, serving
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
    "tool2 @ https://example.org/tool2-1.0-py3-none-any.whl#sha256=cc",
]


def line(text):
    return lines.parse(text, "a file", None)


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
