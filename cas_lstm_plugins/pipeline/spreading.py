"""Translating on several devices at once, with a process for each."""

import contextlib
import dataclasses
import multiprocessing
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from cas_lstm_plugins.corpora.subwords import SPECIALS
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline import building
from cas_lstm_plugins.pipeline.model_folder import ModelFolder
from cas_lstm_plugins.processes import end_with_parent

_own: list[Any] = []  # a worker's ensemble


def _load(threads: int, folders: Sequence[ModelFolder], device: str, length_limit: int | None) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    torch.set_num_threads(threads)
    _own.append(building.build_ensemble(folders, device, length_limit))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_own[0], method)(*arguments)


@contextlib.contextmanager
def _explaining_death(advice: str) -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise UserError(f"The process for one of the devices has died. {advice}") from None


class Spread:
    """`Ensemble`, with each call's sentences dealt out by length and their results put back in order."""

    def __init__(self, folders: Sequence[ModelFolder], devices: Sequence[str], length_limit: int | None) -> None:
        context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // len(devices))
        self._workers = [(ProcessPoolExecutor(1, context), device) for device in devices]
        # A worker needs only the pieces, not the subword model.
        light = [
            dataclasses.replace(own, vocabulary=Symbols("word", own.vocabulary.pieces[SPECIALS:])) for own in folders
        ]
        loads = [pool.submit(_load, threads, light, device, length_limit) for pool, device in self._workers]
        here = building.build_ensemble(folders, "cpu", length_limit)
        self.most_tokens, self.output_limit = here.most_tokens, here.output_limit
        with _explaining_death('A script must load the model under `if __name__ == "__main__":`; or memory ran out.'):
            for future in loads:
                future.result()

    def _dealt(self, method: str, items: Sequence[Any], lengths: list[int], *arguments: Any) -> list[Any]:
        order, count = sorted(range(len(items)), key=lengths.__getitem__), len(self._workers)
        shares = [order[n::count] for n in range(count)]
        with _explaining_death("Memory may have run out: load the model again, and lower --batch-size."):
            jobs = [
                (share, pool.submit(_call, method, [items[k] for k in share], *arguments))
                for share, (pool, _) in zip(shares, self._workers, strict=True)
            ]
            found = {k: own for share, future in jobs for k, own in zip(share, future.result(), strict=True)}
        return [found[k] for k in range(len(items))]

    def search(self, sources: Sequence[list[int]], beam: int, batch_size: int) -> list[list[tuple[list[int], float]]]:
        return self._dealt("search", sources, list(map(len, sources)), beam, batch_size)

    def log_probs(self, pairs: Sequence[tuple[list[int], list[int]]], batch_size: int) -> list[float]:
        return self._dealt("log_probs", pairs, [len(source) for source, _ in pairs], batch_size)
