"""Several trainings at once, each on its share of the machine."""

import contextlib
import dataclasses
import os
import queue
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.training import launch
from cas_lstm_plugins.pipeline.training.layout import Machines
from cas_lstm_plugins.pipeline.training.plan import Plan, Request, plan_training

Result = tuple[Plan, launch.Outcome] | UserError


@dataclasses.dataclass(frozen=True)
class Share:
    processes: int
    environment: dict[str, str]


def share_out(jobs: int | None, cpu: bool) -> list[Share]:
    """By default one job to a GPU. Fewer jobs get several GPUs each, and more jobs share them."""
    import torch

    count = 0 if cpu else torch.cuda.device_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")[:count]
    jobs = jobs or max(count, 1)
    each = max(count // jobs, 1)
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (jobs * each)))}
    own = [",".join(gpus[job * each % count :][:each]) if gpus else "" for job in range(jobs)]
    return [Share(each, threads | {"CUDA_VISIBLE_DEVICES": visible}) for visible in own]


class Workers:
    def __init__(self, shares: list[Share]) -> None:
        self._shares, self._planning = shares, threading.Lock()
        self._closed = False
        self.signal: int | None = None

    def plan(self, request: Request, share: Share | None = None) -> Plan:
        share = share or self._shares[0]
        with self._planning:  # fairseq's parser and registries are not made for threads
            plan = plan_training(dataclasses.replace(request, machines=Machines(share.processes)))
        return dataclasses.replace(plan, environment=share.environment)

    def close(self) -> None:
        """Let the trainings that have begun finish, and begin no more."""
        self._closed = True

    def _interrupt(self, number: int, frame: object) -> None:
        again, self.signal = self.signal and number == signal.SIGINT, self.signal or number
        self.close()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                (child.kill if again else child.terminate)()

    def train(self, requests: Mapping[str, Request]) -> Iterator[tuple[str, Result]]:
        """Each as it ends. After a signal they save and stop, and only those that had finished are given."""
        free: queue.SimpleQueue[Share] = queue.SimpleQueue()
        for share in self._shares:
            free.put(share)

        def work(request: Request) -> Result | None:
            share = free.get()
            try:
                plan = None if self._closed else self.plan(request, share)
                return None if plan is None or self._closed else (plan, launch.train(plan))
            except UserError as error:
                return None if self.signal else error
            finally:
                free.put(share)

        with launch.handling_signals(self._interrupt), ThreadPoolExecutor(len(self._shares)) as pool:
            names = {pool.submit(work, request): name for name, request in requests.items()}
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
