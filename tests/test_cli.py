import json

import pytest
import torch
from typer.testing import CliRunner

from ninjaless.bench import demo
from ninjaless.cli import app


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(demo.timing, "milliseconds", lambda *_: 1.0)


@pytest.mark.usefixtures("untimed")
def test_demo_checks_every_op(device):
    if device != demo.timing.default_device().type:
        pytest.skip("the demo chooses its device")
    result = invoke("demo")
    assert result.exit_code == 0
    assert "sliding tiles" in result.output
    assert "neighborhood" in result.output
    assert "int4 linear" in result.output
    assert "sparse convolution" in result.output
    assert "CUDA C++" in result.output
    assert "Slang" in result.output


def test_demo_fails_on_a_wrong_number(monkeypatch):
    wrong = demo.Outcome("an op", "torch", "", float("nan"), 1e-5, 1.0, 1.0)
    monkeypatch.setattr(demo, "demonstrations", lambda _: [lambda: wrong])
    result = invoke("demo")
    assert (result.exit_code, "WRONG RESULT: an op" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[bold]x"], "FAMILY is '[bold]x'; use one of: attention"),
        (["--json", "no/such/folder.json"], "folder does not exist"),
        (["--case", "nope"], "matches none of: sta-hunyuan"),
        (["--scan", __file__], "is no scan"),
        (["--mask-strategy", __file__], "is no mask strategy"),
    ],
)
def test_bench_refuses_before_it_runs(arguments, message):
    result = invoke("bench", *arguments)
    assert (result.exit_code, message in result.output) == (2, True)


@pytest.mark.gpu
def test_bench_writes_json(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", None)  # a peer that fails is skipped
    assert invoke("bench", "attention", "--case", "na2d-dinat", "--json", tmp_path / "out.json").exit_code == 0
    report = json.loads((tmp_path / "out.json").read_text())
    (case,) = report["cases"]
    assert (report["card"], report["versions"]["torch"]) == (torch.cuda.get_device_name(), torch.__version__)
    assert case["path"] == "cuda"
    assert "skipped" in case["peers"]["FlexAttention"]
