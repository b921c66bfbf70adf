import io
import json
import random
import re
import runpy
import textwrap

import pytest
from typer.testing import CliRunner

from ninjaless.cli import app
from ninjaless.diagnose import reading, redaction
from ninjaless.diagnose.explanation import explain, explain_text
from ninjaless.diagnose.rules import RULES
from ninjaless.diagnose.rules.unknown import SUSPECT
from tests.processes import ROOT, run_python

SAMPLES = [(rule.code, sign.sample) for rule in RULES for sign in rule.signs]
VAGUE = {sign.sample for sign in SUSPECT.signs}  # any wrapper says more
RECORDED = sorted((ROOT / "tests" / "data" / "builds").glob("*.log"))
WRAPPERS = """
ninja: build stopped: subcommand failed.
subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.
The above exception was the direct cause of the following exception:
Traceback (most recent call last):
RuntimeError: Error compiling objects for extension
  error: subprocess-exited-with-error
"""
EARLY = "Getting requirements to build wheel did not run successfully."
HERRINGS = """UserWarning: TORCH_CUDA_ARCH_LIST is not set, all archs for visible cards are included for compilation.
UserWarning: There are no g++ version bounds defined for CUDA version 12.4
UserWarning: The detected CUDA version (12.4) has a minor version mismatch with the version that was used to compile PyTorch (12.1).
SetuptoolsDeprecationWarning: setup.py install is deprecated.
fatal: not a git repository (or any of the parent directories): .git
UserWarning: Attempted to use ninja as the BuildExtension backend but we could not find ninja.. Falling back to using the slow distutils backend.
ptxas info    : Used 32 registers
kernel.cu(32): warning #177-D: variable "error" was declared but never referenced
ops.cpp:9:3: warning: 'at::DeprecatedTypeProperties& at::Tensor::type() const' is deprecated
"""  # noqa: E501


def prefixed(prefix):
    return lambda text: textwrap.indent(text, prefix).encode()


MANGLINGS = {
    "as it is": str.encode,
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "a Chinese console": lambda text: f"正在创建库和对象，请稍候。\n{text}".encode("gb18030"),  # noqa: RUF001
    "one line": lambda text: " ".join(text.split()).encode(),
    "Markdown": lambda text: re.sub(r"(?<![\w])_+|_+(?![\w])", "", text).encode(),
    "colours": lambda text: re.sub(r"(error:|'[^' ]+')", "\x1b[01;31m\x1b[K\\1\x1b[m\x1b[K", text).encode(),
    "colours with no escape": lambda text: re.sub(r"(error:)", "[01;31m[K\\1[0m", text).encode(),
    "pip": prefixed("      "),
    "Docker": prefixed("#12 41.07 "),
    "conda": prefixed("2025-01-02T03:04:05.678Z │ "),
}


def codes(data):
    return [finding.code for finding in explain(reading.pieces(io.BytesIO(data), "the log")).findings]


def invoke(*arguments, **options):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False, **options)


def test_each_sample_gets_its_code_alone():
    assert [(code, sample, found) for code, sample in SAMPLES if (found := codes(sample.encode())) != [code]] == []


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_pasting_changes_no_answer(mangling):
    logs = [(code, f"{HERRINGS}{sample}{WRAPPERS}") for code, sample in SAMPLES if sample not in VAGUE]
    logs += [(path.name.split("--")[0], path.read_text("utf-8")) for path in RECORDED]
    found = [(code, codes(MANGLINGS[mangling](log)), log[-500:]) for code, log in logs]
    assert [each for each in found if each[1] != [each[0]] * (each[0] != "none")] == []


def test_there_are_recorded_builds():
    assert len(RECORDED) >= 20


@pytest.mark.parametrize(
    ("name", "code", "line", "replacement"),
    [
        ("natten-linux", "nvcc-too-old", 371, "natten"),
        ("natten-windows", "ninja-missing", 1, "natten"),
        ("quanto-windows", "source-not-msvc-portable", 72, "optimum-quanto"),
        ("slangtorch-windows", "cuda-home-wrong", 41, "slangtorch"),
        ("sta-linux", "host-compiler-too-old", 58, "st_attn"),
        ("torchsparse-linux", "log-truncated", 1, "torchsparse"),
    ],
)
def test_users_logs(name, code, line, replacement):
    path = ROOT.parent / "shared" / "data" / "logs" / f"{name}.log"
    if not path.exists():
        pytest.skip("users' own logs are not redistributed")
    (finding,) = json.loads(invoke(path, "--json").output)["findings"]
    assert list(finding) == ["code", "line", "evidence", "cause", "fix", "confidence"]
    assert (finding["code"], finding["line"]) == (code, line)
    assert f"    ninjaless provide {replacement}" in finding["fix"]


def test_no_failure_no_finding():
    weak = (
        "UserWarning: Error checking compiler version for cl: [WinError 2] The system cannot find the file specified\n"
    )
    for log in ("", HERRINGS, f"{weak}Successfully installed small-0.1"):
        assert json.loads(invoke("-", "--json", input=log).output) == {"findings": []}


def test_two_causes_come_in_order():
    log = "a.cu:1:10: fatal error: glm/glm.hpp: No such file\n\nc++: Killed signal terminated program cc1plus"
    assert [(each.code, each.line) for each in explain_text(log).findings] == [
        ("submodule-missing", 1),
        ("out-of-memory", 3),
    ]


def test_the_fix_fits_the_system_and_versions():
    mismatch = "The detected CUDA version (11.8) mismatches the version that was used to compile\nPyTorch (12.4)."
    linux, windows = (
        explain_text(f"{path}\n{mismatch}") for path in ("/usr/lib/python3.10/a.py", "lib.win-amd64-cpython-312")
    )
    assert "    export CUDA_HOME=/usr/local/cuda-12.4" in linux.findings[0].fix
    assert (r"CUDA\v12.4" in windows.findings[0].fix, "export" in windows.findings[0].fix) == (True, False)
    assert windows.environment == {"OS": "Windows", "Python": "3.12", "torch's CUDA": "12.4", "CUDA toolkit": "11.8"}
    too_new = explain_text(
        "natten==0.17.4 building natten\n#error -- unsupported GNU version! gcc versions later than 11 are not"
    )
    assert {"    export CC=gcc-11 CXX=g++-11", "    ninjaless provide natten==0.17.4"} <= set(
        too_new.findings[0].fix.split("\n")
    )


@pytest.mark.parametrize(
    ("log", "spec"),
    [
        ("Collecting flash-attn==2.7.4.post1\nFailed building wheel for flash-attn", "flash-attn==2.7.4.post1"),
        ("Using cached flash_attn-2.8.3.tar.gz\n/tmp/pip-install-x/flash-attn_5e1f/setup.py", "flash-attn==2.8.3"),
        ("Failed to build `flash-attn==2.6.3`", "flash-attn==2.6.3"),
        ("Collecting flash-attn==2.5.8\nbuilding 'flash_attn_2_cuda' extension", "flash-attn"),
        (f"Downloading other-1.0.tar.gz\nDownloading flash_attn-2.8.3.tar.gz\n{EARLY}", "flash-attn==2.8.3"),
        (f"Downloading flash_attn-2.8.3.tar.gz\nDownloading other-1.0.tar.gz\n{EARLY}", None),
        ("Failed building wheel for flash_attn_3", None),
        ("Failed building wheel for sageattention", "sageattention"),
        ("building 'sageattention._qattn_sm89' extension", "sageattention"),
        ('File "/lib/sageattention/quant_per_block.py", line 63, in per_block_int8', "sageattention"),
        ("Failed building wheel for sageattn3", None),
        ("Failed building wheel for flash-attn-4", None),
        ("Requirement already satisfied: flash-attn==2.8.3\nFailed building wheel for other", None),
    ],
)
def test_a_failed_build_of_dense_attention_gets_a_spec_that_is_served(log, spec):
    (finding,) = explain_text(f"{log}\nOSError: CUDA_HOME environment variable is not set.").findings
    assert re.findall(r"ninjaless provide (.*)", finding.fix) == [spec] * bool(spec)


@pytest.mark.parametrize(
    ("log", "spec"),
    [
        ('File "/lib/fastvideo_kernel/triton_kernels/st_attn_triton.py", line 7, in is_cuda', "fastvideo-kernel"),
        ('File "/lib/fastvideo_kernel/triton_kernels/attn_qat_train.py", line 7', None),
        (
            "Collecting fastvideo-kernel==0.2.2\nst_attn_h100.cu\nFailed building wheel for fastvideo-kernel",
            "fastvideo-kernel==0.2.2",
        ),
        ("Failed to build `fastvideo-kernel==0.1.0`", "fastvideo-kernel"),
        ("building 'vsa_cuda' extension", "vsa"),
        ("Failed building wheel for vsa-tools", None),
    ],
)
def test_a_failure_of_fastvideos_kernels_gets_a_spec_that_is_served(log, spec):
    (finding,) = explain_text(f"{log}\nRuntimeError: Failed to find C compiler.").findings
    assert re.findall(r"ninjaless provide (.*)", finding.fix) == ["triton", *[spec] * bool(spec)]


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_cause_is_found_wherever_the_pieces_end(separator, monkeypatch):
    monkeypatch.setattr(reading, "_HEAD", 4096)
    monkeypatch.setattr(reading, "_PIECE", 4096)
    for lines in range(900, 1400, 3):
        (finding,) = explain_text(f"compiling{separator}" * lines + "\x1b[31merror: Ninja is required\x1b[0m").findings
        assert (finding.code, finding.line) == ("ninja-missing", lines + 1 if separator == "\n" else 1)


def test_what_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGEST_LOG", 2**20)
    (tmp_path / "binary").write_bytes(random.Random(0).randbytes(5000))
    (tmp_path / "large").write_bytes(b"a" * (2**20 + 1))
    for name, message in (
        ("binary", "is a binary file"),
        ("large", "is over 1 MiB"),
        ("absent", "cannot be read"),
        (".", "cannot be read"),
    ):
        result = invoke(tmp_path / name)
        assert (result.exit_code, message in result.output) == (2, True)
    assert "standard input is over" in invoke("-", input=b"a" * 2**21).output


@pytest.mark.parametrize("words", ["Geë Vâdö", "编译失败", "✅"])
def test_a_short_log_in_utf_8_is_quoted_as_it_is(words):
    assert explain_text(f"ValueError: {words} x").findings[0].evidence == f"ValueError: {words} x"


def test_the_report_keeps_secrets():
    secrets = "https://ann:hunter2@example.org HF_TOKEN=hunter2 ghp_hunter2hunter2hunter2 Bearer hunter2 ann@laptop"
    for home in ("/home/ann/", "C:\\Users\\ann lee\\", "/mnt/c/Users/ann/", "C:/Users/ann/"):
        report = invoke("-", "--markdown", input=f"{home}a.cu:1:1: error: the root cause ``` <b> {secrets}").output
        assert not re.search(r"\bann\b|lee|hunter2", report)
        assert "a.cu:1:1: error: the root cause ``` <b>" in next(
            line for line in report.split("\n") if line.startswith("    ~")
        )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("twine upload --password hunter2 dist", "twine upload --password REMOVED dist"),
        ("x --api-key 'hunter 2' -v", "x --api-key 'REMOVED' -v"),
        ("['x', '--hf_token', 'hunter2', '-v']", "['x', '--hf_token', 'REMOVED', '-v']"),
        ("-H 'Authorization: Basic aHVudGVy' x", "-H 'Authorization: REMOVED' x"),
        ("{'Proxy-Authorization': b'Token hunter2'}", "{'Proxy-Authorization': b'REMOVED'}"),
        ("Cookie: a=hunter2; b=hunter2", "Cookie: REMOVED"),
        ("X-Api-Key: hunter2 x", "X-Api-Key: REMOVED x"),
        ('{"client_secret": "hunter \\"2", "a": 1}', '{"client_secret": "REMOVED", "a": 1}'),
        ("DB_PASS=hunter&2 WANDB_KEY=hunter2 make", "DB_PASS=REMOVED WANDB_KEY=REMOVED make"),
        ("https://ann:hunter@2@example.org/x?sig=hunter2", "https://example.org/x?sig=REMOVED"),
        ("https://conda.anaconda.org/t/an-hunter2/x", "https://conda.anaconda.org/t/REMOVED/x"),
        ("curl -u ann:hunter2 x", "curl -u REMOVED x"),
        ("docker login -u ann -p hunter2 x", "docker login -u ann -p REMOVED x"),
        ("machine x login ann password hunter2", "machine x login ann password REMOVED"),
        ("-----BEGIN RSA PRIVATE KEY----- hunter2", "REMOVED"),
        ("a ASIAHUNTER2HUNTER2HU npm_hunter2hunter2", "a REMOVED REMOVED"),
    ],
)
def test_secrets_in_their_usual_shapes(line, expected):
    assert redaction.without_secrets(line) == expected


def test_a_compilers_words_are_no_secrets():
    line = "Token::kind PATH=/bin mkdir -p out -U__CUDA_NO_HALF_OPERATORS__ -pthread passing: error: expected token ';'"
    line += " tokenizers==0.21.4"
    assert redaction.anonymous(line) == line


@pytest.mark.parametrize("padding", [*range(150, 200, 7), *range(1950, 2000, 7)])
def test_a_line_is_redacted_before_it_is_cut(padding):
    secret, filler = "hunter2" * 6, "x" * padding
    for before, after in [(filler, filler), (f"password={filler}", f"password={filler}")]:
        line = f"--password {secret} {before} a.cu:1:1: error: the cause {after} https://ann:{secret}@example.org"
        (finding,) = explain_text(line, redaction.anonymous).findings
        assert ("error: the cause" in finding.evidence, re.search("ter2|hun|ann", finding.evidence)) == (True, None)


@pytest.mark.parametrize(
    "log",
    [
        b"one\ntwo\0\0\nth\0ree\nNinja is required to load\0\n",
        b"one\n" + bytes(4096) + b"two\nthree\nNinja is required to load\n",
        b"one\rtwo\rthree\rNinja is required to load\r",
        b"one\rtwo\rthree\rNinja is required to load\n",
        b"one\r\n10%\r100%\r\nthree\r\nNinja is required to load\r\n",
        "one\rtwo\rthree\rNinja is required to load\r".encode("utf-16"),
    ],
    ids=["NULs", "a run of NULs", "CR", "CR and a last LF", "a progress bar", "CR in UTF-16"],
)
def test_lines_are_numbered_as_an_editor_would(log):
    (finding,) = json.loads(invoke("-", "--json", input=log).output)["findings"]
    assert (finding["code"], finding["line"], finding["evidence"]) == ("ninja-missing", 4, "Ninja is required to load")


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_logs_stay_text(seed):
    rng = random.Random(seed)
    hostile = [
        "\x1b]0;title\x07",
        "\x1b[2J",
        "\x9b",
        "\u202e",
        "$(id)",
        "`id`",
        "; id",
        "\r",
        "\n",
        "{0}",
        "İ",
        "[bold]",
        "\\",
    ]
    for _ in range(40):
        parts = list(" ".join(sample for _, sample in rng.sample(SAMPLES, 4)))
        for _ in range(rng.randint(1, 30)):
            parts.insert(rng.randrange(len(parts)), rng.choice(hostile))
        data = "".join(parts).encode(rng.choice(["utf-8", "utf-16"]))[: rng.randint(1, 1500)] + rng.randbytes(
            rng.randint(0, 3)
        )
        result = invoke("-", *rng.choice([[], ["--markdown"]]), input=data)
        assert result.exit_code == 0 or "binary" in result.output
        assert result.output.replace("\n", "").isprintable()
        if not result.exit_code:
            findings = json.loads(invoke("-", "--json", input=data).output)["findings"]
            assert not any(attack in each["fix"] for each in findings for attack in ("$(id", "`id", "; id"))


def test_it_works_where_torch_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(3)")
    code = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r})
        from ninjaless.cli import app; app(['explain', {str(RECORDED[0])!r}])
    """
    assert run_python(code).startswith("Cause")


def test_the_page_of_codes_is_the_rules():
    assert (ROOT / "docs" / "codes.md").read_text("utf-8") == runpy.run_path(str(ROOT / "tools" / "list_codes.py"))[
        "page"
    ]()
