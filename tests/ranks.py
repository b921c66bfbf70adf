"""Running a function on two gloo processes."""

import datetime
import os
import sys

import torch.distributed as dist

from tests.processes import output_of, start_python


def on_two_ranks(module, function, folder):
    code = "from tests.ranks import _rank; import {0} as m; _rank(m.{1}, {2}, {3!r})"
    store = (folder / "rendezvous").as_uri()
    for process in [start_python(code.format(module, function, rank, store)) for rank in range(2)]:
        assert output_of(process).endswith("done")


def _rank(function, rank, store):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
    function(rank)
    dist.barrier()
    print("done", flush=True)
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process
