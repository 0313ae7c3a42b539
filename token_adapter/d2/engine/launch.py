"""Running one function in several processes: NCCL between GPUs, gloo between CPUs."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
from detectron2.utils import comm
from torch import distributed

from token_adapter.errors import InputError

TIMEOUT = timedelta(hours=6)  # a process may wait for the others' share of a dataset


class Cluster(NamedTuple):
    processes: int = 1  # on each machine
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch(work: Callable[[], None], cluster: Cluster, on_gpus: bool) -> None:
    """Run `work`, which must pickle, in every process. Under torchrun they exist already."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        machines, machine_rank = (int(os.environ[key]) // local for key in ("WORLD_SIZE", "RANK"))
        cluster = Cluster(local, machines, machine_rank, "env://")
        _join(int(os.environ["LOCAL_RANK"]), work, cluster, on_gpus)
        return
    if min(cluster.processes, cluster.machines) < 1:
        raise InputError("--num-gpus and --num-machines must be 1 or more")
    if cluster.processes * cluster.machines == 1:
        work()
        return
    if on_gpus and cluster.processes > torch.cuda.device_count():
        gpus = torch.cuda.device_count()
        raise InputError(f"--num-gpus is {cluster.processes}, but torch finds {gpus}")
    if cluster.url == "auto":
        if cluster.machines > 1:
            raise InputError("several machines need --dist-url tcp://FIRST_MACHINE:PORT")
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = cluster._replace(url=f"tcp://127.0.0.1:{free.getsockname()[1]}")
    threads = max(1, torch.get_num_threads() // cluster.processes)
    try:
        torch.multiprocessing.spawn(_join, (work, cluster, on_gpus, threads), cluster.processes)
    except torch.multiprocessing.ProcessExitedException as error:
        raise InputError(f"stopped, because {error}") from error


def _join(
    local_rank: int, work: Callable[[], None], cluster: Cluster, on_gpus: bool, threads: int = 0
) -> None:
    if threads:
        torch.set_num_threads(threads)
    if on_gpus:
        torch.cuda.set_device(local_rank)
    distributed.init_process_group(
        "nccl" if on_gpus else "gloo",
        cluster.url,
        TIMEOUT,
        world_size=cluster.processes * cluster.machines,
        rank=cluster.machine_rank * cluster.processes + local_rank,
    )
    # Detectron2's own launcher sets the first, but always asks for NCCL. Beside NCCL it would make
    # the second, for gathers, with torch's timeout of 30 minutes.
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(cluster.processes, timeout=TIMEOUT)
    usual, gloo = comm._get_global_gloo_group, distributed.new_group(None, TIMEOUT, "gloo")
    comm._get_global_gloo_group = lambda: gloo
    work()
    comm.synchronize()
    # A group that outlives this keeps its threads, and one that wakes as Python exits aborts it.
    comm._LOCAL_PROCESS_GROUP, comm._get_global_gloo_group, gloo = None, usual, None
    distributed.destroy_process_group()
