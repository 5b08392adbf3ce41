"""Where a run's work goes: processes, machines, and each one's share of an update."""

import argparse
import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins import devices
from cas_lstm_plugins.environment import local_cache_folder
from cas_lstm_plugins.errors import UserError, check_count

logger = logging.getLogger(__name__)

MOST_PROCESSES = 1024  # on a machine, and likewise machines
_LOOPBACK = Path("/sys/class/net/lo")


@dataclass(frozen=True)
class Machines:
    """The options of `casctl train` that say where it runs. All but the first are torchrun's."""

    processes: int | None = None  # on this one; by default one for each GPU
    nnodes: int = 1
    node_rank: int | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None

    def __post_init__(self) -> None:
        check_count("--processes", self.processes or 1, MOST_PROCESSES)
        check_count("--nnodes", self.nnodes, MOST_PROCESSES)
        if self.nnodes == 1 and (self.node_rank or self.rdzv_id) and not self.rdzv_endpoint:
            raise UserError("--node-rank and --rdzv-id are for several machines. Add --nnodes, or leave them out.")
        if self.nnodes > 1 and (self.node_rank is None or not self.rdzv_endpoint):
            raise UserError(
                "--nnodes needs --node-rank, from 0, and --rdzv-endpoint HOST:PORT of the machine that is 0."
            )
        if (self.node_rank or 0) >= self.nnodes:
            raise UserError(f"--node-rank is {self.node_rank}; with {self.nnodes} machines it must be below that.")
        if self.rdzv_endpoint and not re.fullmatch(r".+:\d{1,5}", self.rdzv_endpoint):
            raise UserError(f"--rdzv-endpoint is '{self.rdzv_endpoint}'. Give HOST:PORT, as in node1:29500.")


@dataclass(frozen=True)
class Layout:
    """`Machines`, settled for the hardware that is here."""

    machines: Machines
    processes: int  # on each machine
    gpus: tuple[str, ...] = ()  # those that the trainers may see, as CUDA_VISIBLE_DEVICES names them

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus)

    @property
    def ranks(self) -> int:
        return self.processes * self.machines.nnodes

    @property
    def leads(self) -> bool:
        """Whether this machine has rank 0, and so keeps the run's folder."""
        return not self.machines.node_rank

    def torchrun_options(self) -> list[str]:
        machines = self.machines
        processes = ["--nproc-per-node", str(self.processes)]
        if machines.nnodes == 1:
            return ["--standalone", "--local-addr", "127.0.0.1", *processes]
        rendezvous = ["--rdzv-endpoint", str(machines.rdzv_endpoint), "--rdzv-id", machines.rdzv_id or "casctl"]
        return ["--nnodes", str(machines.nnodes), "--node-rank", str(machines.node_rank), *rendezvous, *processes]

    def environment(self, threads: int) -> dict[str, str]:
        """The trainers' environment, on a machine of so many `threads`. What the user has set is kept."""
        defaults = {}
        if self.ranks > 1:
            defaults["OMP_NUM_THREADS"] = str(max(1, threads // self.processes))
            if self.machines.nnodes == 1 and _LOOPBACK.exists():
                defaults["GLOO_SOCKET_IFNAME"] = "lo"  # or gloo looks up the machine's name, which laptops often lack
            if self.on_gpu and "TRITON_HOME" not in os.environ:
                # Ranks compile the same kernels at once, which races in ~/.triton if that is on a network.
                defaults["TRITON_HOME"] = str(local_cache_folder())
        return defaults | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}

    def settings(self, update_freq: list[int]) -> dict[str, Any]:
        """fairseq's options for an update of `update_freq` batches over all ranks."""
        if self.ranks == 1:
            return {"distributed_world_size": 1}  # fairseq would take every GPU, and multiply the batch by their number
        if len(set(update_freq)) > 1:
            raise UserError("With several processes --update-freq cannot change by epoch. Give one number.")
        pieces = self.ranks // math.gcd(self.ranks, update_freq[0])
        return {
            "distributed_world_size": self.ranks,
            "update_freq": update_freq[0] * pieces // self.ranks,
            "batch_pieces": pieces,
            "ddp_backend": "legacy_ddp",  # the one that also runs on the CPU, and allows unused parameters
            "distributed_backend": "nccl" if self.on_gpu else "gloo",
            "cpu": not self.on_gpu,
        }


def choose_layout(machines: Machines, cpu: bool) -> Layout:
    """By default one process for each usable GPU. With `cpu`, the GPUs are not even looked at."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("casctl starts torchrun itself. Run it once on each machine, with --processes and --nnodes.")
    gpus = () if cpu else tuple(devices.usable_gpus().visible_names())
    count = len(gpus)
    if 0 < count < (machines.processes or 0):
        raise UserError(f"--processes is {machines.processes}, and {count} GPUs are visible. Give at most {count}.")
    return Layout(machines=machines, processes=machines.processes or max(count, 1), gpus=gpus)


def batch_limit(args: argparse.Namespace) -> tuple[str, int]:
    """The option that sizes a batch, and its value."""
    return ("batch_size", args.batch_size) if args.batch_size else ("max_tokens", args.max_tokens or 0)


def batch_settings(global_batch: int, args: argparse.Namespace) -> dict[str, int]:
    """`global_batch` as equal batches that are no larger than those in `args`. Applying it again changes nothing."""
    name, largest = batch_limit(args)
    count = args.update_freq[0]
    if count < 1 or global_batch // count != largest:
        count = math.ceil(global_batch / max(largest or global_batch, 1))
    if name == "max_tokens":
        return {name: global_batch // count, "update_freq": count}
    while global_batch % count:  # a number of rows is met exactly
        count += 1
    rows = global_batch // count
    if count > 1 and 2 * rows < largest:
        message = "%d rows divide only into batches of %d, which is slow. Choose a multiple of %d."
        logger.warning(message, global_batch, rows, largest)
    return {name: rows, "update_freq": count, "required_batch_size_multiple": 1}
