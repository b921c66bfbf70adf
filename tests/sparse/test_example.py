import re
import socket
import subprocess
import sys

import pytest

from tests.processes import ROOT, environment, output_of


@pytest.mark.parametrize("ranks", [2, pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def test_minkunet_learns(ranks, tmp_path):
    pytest.importorskip("matplotlib")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": listener.getsockname()[1], "OMP_NUM_THREADS": 1}
    meeting |= {"WORLD_SIZE": ranks, "CUDA_VISIBLE_DEVICES": ""} if ranks else {}
    meeting |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    options = "--steps", "11", "--voxel-size", "0.4", "--picture", tmp_path / "learned.png"
    command = [sys.executable, ROOT / "examples" / "minkunet.py", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=environment(RANK=rank, **meeting), **pipes) for rank in range(ranks or 1)
    ]
    first, last = map(float, re.findall(r"loss (\S+)", "".join(map(output_of, processes))))
    assert last < 0.7 * first
    assert (tmp_path / "learned.png").read_bytes().startswith(b"\x89PNG")
