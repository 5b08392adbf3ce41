"""Several trainings at once, each on its share of the machine."""

import contextlib
import dataclasses
import queue
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from cas_lstm_plugins import devices
from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.training import launch
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import MOST_PROCESSES, Machines
from cas_lstm_plugins.training.plan import Plan, plan_training

Result = tuple[Plan, launch.Outcome] | UserError


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of the machine that one training gets."""

    processes: int
    environment: dict[str, str]


def assign_devices(jobs: int | None, cpu: bool) -> list[Share]:
    """By default one job to a GPU. Fewer jobs get several GPUs each, and more jobs share them."""
    check_count("--jobs", jobs or 1, MOST_PROCESSES)
    import torch

    gpus = [] if cpu else devices.usable_gpus().visible_names()
    count = len(gpus)
    jobs = jobs or max(count, 1)
    processes = max(count // jobs, 1)
    threads = max(1, torch.get_num_threads() // (jobs * processes))
    shares = []
    for job in range(jobs):
        first = job * processes % count if count else 0
        visible = ",".join(gpus[first : first + processes])
        shares.append(Share(processes, {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": visible}))
    return shares


class Workers:
    """Runs a training on each share, and the next as soon as one ends."""

    def __init__(self, shares: list[Share]) -> None:
        self._shares = shares
        self._planning = threading.Lock()
        self._closed = False
        self.signal: int | None = None

    def plan(self, config: TrainConfig, share: Share | None = None) -> Plan:
        share = share or self._shares[0]
        with self._planning:  # fairseq's parser and registries are not made for threads
            plan = plan_training(dataclasses.replace(config, machines=Machines(share.processes)))
        return dataclasses.replace(plan, environment=share.environment)

    def close(self) -> None:
        """Let the trainings that have begun finish, and begin no more."""
        self._closed = True

    def _interrupt(self, number: int, frame: object) -> None:
        again = self.signal and number == signal.SIGINT  # a second Ctrl-C kills
        self.signal = self.signal or number
        self.close()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                (child.kill if again else child.terminate)()

    def train(self, configs: Mapping[str, TrainConfig]) -> Iterator[tuple[str, Result]]:
        """Each as it ends. After a signal they save and stop, and only those that had finished are given."""
        free: queue.SimpleQueue[Share] = queue.SimpleQueue()
        for share in self._shares:
            free.put(share)

        def work(config: TrainConfig) -> Result | None:
            share = free.get()
            try:
                if self._closed:
                    return None
                plan = self.plan(config, share)
                return None if self._closed else (plan, launch.train(plan))  # a signal may have come meanwhile
            except UserError as error:
                return None if self.signal else error
            finally:
                free.put(share)

        with launch.handling_signals(self._interrupt), ThreadPoolExecutor(len(self._shares)) as pool:
            names = {pool.submit(work, config): name for name, config in configs.items()}
            try:
                for future in as_completed(names):
                    if isinstance(result := future.result(), tuple) and result[1].signal:
                        self.signal = self.signal or result[1].signal
                        self.close()
                    elif result:
                        yield names[future], result
            except BaseException:
                self._interrupt(signal.SIGTERM, None)
                raise
