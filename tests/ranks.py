"""Running a function on two gloo processes."""

import datetime
import multiprocessing
import os
import sys

import torch.distributed as dist

from tests.processes import run_python


def on_two_ranks(module, function, folder):
    store = (folder / "rendezvous").as_uri()
    code = f"from tests.ranks import _start; import {module} as m; _start(m.{function}, {store!r})"
    assert run_python(code).count("done") == 2


def _start(function, store):
    """Where processes fork, the ranks share the seconds that this one spent on imports."""
    ranks = [multiprocessing.Process(target=_rank, args=(function, rank, store)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def _rank(function, rank, store):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
    function(rank)
    dist.barrier()
    print("done", flush=True)
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process
