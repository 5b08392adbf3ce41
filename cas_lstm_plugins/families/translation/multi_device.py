"""Translating on several devices at once, with a process for each."""

import contextlib
import multiprocessing
import pickle
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from cas_lstm_plugins.devices import default_device
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.translation.ensemble import Ensemble
from cas_lstm_plugins.inference.building import build_models
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.models.base import EncoderDecoder
from cas_lstm_plugins.processes import end_with_parent
from cas_lstm_plugins.storage.model_folder import ModelFolder

_State = tuple[Sequence[EncoderDecoder], Sequence[str], str]  # the models on the CPU, the devices and the precision
_worker_ensemble: Ensemble | None = None  # set in each worker process


def _start_worker(threads: int, pickled_models: bytes, device: str, precision: str) -> None:
    global _worker_ensemble
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    torch.set_num_threads(threads)
    build_models([], device, precision=precision)  # refuses a device that is missing, or that lacks this precision
    target = default_device() if device == "auto" else device
    _worker_ensemble = Ensemble([model.to(target) for model in pickle.loads(pickled_models)])


def _call_in_worker(method: str, *arguments: Any) -> Any:
    return getattr(_worker_ensemble, method)(*arguments)


@contextlib.contextmanager
def _explaining_death(advice: str) -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise UserError(f"The process for one of the devices has died. {advice}") from None


class MultiDeviceEnsemble:
    """`Ensemble`, with each call's sentences shared out by length and their results put back in order."""

    def __init__(
        self, folders: Sequence[ModelFolder], devices: Sequence[str], length_limit: int | None, precision: str = "fp32"
    ) -> None:
        self.__setstate__((build_models(folders, "cpu", length_limit, precision), devices, precision))

    def __getstate__(self) -> _State:
        return self._state

    def __setstate__(self, state: _State) -> None:
        """Starts the workers. They are sent the models, so that an unpickled ensemble needs no folder."""
        self._state = state
        models, devices, precision = state
        context = multiprocessing.get_context("spawn")
        threads = max(1, torch.get_num_threads() // len(devices))
        self._workers = [ProcessPoolExecutor(1, context) for _ in devices]
        pickled = pickle.dumps(models)  # torch would send tensors by shared memory, which containers have little of
        starts = [
            worker.submit(_start_worker, threads, pickled, device, precision)
            for worker, device in zip(self._workers, devices, strict=True)
        ]
        local = Ensemble(models)
        self.encoders = local.encoders
        self.max_tokens = local.max_tokens
        self.output_limit = local.output_limit
        with _explaining_death('A script must load the model under `if __name__ == "__main__":`; or memory ran out.'):
            for start in starts:
                start.result()

    def _map(self, method: str, items: Sequence[Any], lengths: list[int], *arguments: Any) -> list[Any]:
        by_length = sorted(range(len(items)), key=lengths.__getitem__)
        shards = [by_length[n :: len(self._workers)] for n in range(len(self._workers))]
        results: dict[int, Any] = {}
        with _explaining_death("Memory may have run out: load the model again, and lower --batch-size."):
            jobs = [
                worker.submit(_call_in_worker, method, [items[index] for index in shard], *arguments)
                for shard, worker in zip(shards, self._workers, strict=True)
            ]
            for shard, job in zip(shards, jobs, strict=True):
                results.update(zip(shard, job.result(), strict=True))
        return [results[index] for index in range(len(items))]

    def search(self, sources: Sequence[list[int]], beam: int, batch_size: int) -> list[Any]:
        return self._map("search", sources, [len(source) for source in sources], beam, batch_size)

    def log_probs(self, pairs: Sequence[tuple[list[int], list[int]]], batch_size: int) -> list[float]:
        return self._map("log_probs", pairs, [len(source) for source, _ in pairs], batch_size)

    def sample(self, jobs: Sequence[tuple[list[int], str]], sampling: Sampling, batch_size: int) -> list[Any]:
        return self._map("sample", jobs, [len(source) for source, _ in jobs], sampling, batch_size)

    def attention(self, pairs: Sequence[tuple[list[int], list[int]]], batch_size: int) -> list[Any]:
        return self._map("attention", pairs, [len(source) for source, _ in pairs], batch_size)
