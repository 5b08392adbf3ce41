"""Working through lines in batches of similar length, and giving the results back in order."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.backends import without_compiling
from cas_lstm_plugins.ops.linear import kernels_pay
from cas_lstm_plugins.text.vocabularies.subwords import PAD

_Item = TypeVar("_Item")
_USUAL_LENGTH = 64
_MOST_BATCHES_AT_ONCE = 8  # more would wait for each other's Python


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[rows, longest], padded on the right."""
    table = np.full((len(rows), max(map(len, rows))), PAD)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table).to(device)


def mean_log_probs(by_model: Sequence[Tensor]) -> Tensor:
    """An ensemble's log-probabilities, from those of its models."""
    if len(by_model) == 1:
        return by_model[0]
    return torch.stack(list(by_model)).logsumexp(0) - math.log(len(by_model))


def _cost(length: int) -> float:
    """Memory, in usual sentences. That of attention and stacks grows with the square of the length."""
    return max(1, length / _USUAL_LENGTH, (length / _USUAL_LENGTH) ** 2 / 2)


def _batches(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for n in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * _cost(lengths[n]) > batch_size:
            yield batch
            batch = []
        batch.append(n)
    if batch:
        yield batch


@contextlib.contextmanager
def inference(weight: Tensor, tokens: int) -> Iterator[bool]:
    """A context for work on so many tokens by the model that has this weight. It says whether kernels are compiled."""
    with torch.no_grad():
        is_compiled = kernels_pay(weight, tokens)
        with contextlib.nullcontext() if is_compiled else without_compiling():
            yield is_compiled


def _on_threads(function: Callable[[list[int]], list[_Item]], batches: list[list[int]]) -> list[list[_Item]]:
    """A step is too short to share out, so each thread takes whole batches."""
    threads = torch.get_num_threads()
    workers = min(threads, len(batches), _MOST_BATCHES_AT_ONCE)
    if workers < 2:
        return list(map(function, batches))
    pool = ThreadPoolExecutor(workers, initializer=_use_threads, initargs=(threads // workers,))
    try:
        return list(pool.map(function, reversed(batches)))[::-1]  # the longest first, so that all end together
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # a worker's count would pass to every new thread


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call sets its count to that of the process
    torch.set_num_threads(count)


def map_batches(
    lengths: Sequence[int], batch_size: int, run_batch: Callable[[list[int]], list[_Item]], threaded: bool = False
) -> list[_Item]:
    """Call `run_batch` on batches of indices, and give its results back in the order of `lengths`.

    Long lines go in smaller batches, so that memory follows `batch_size` alone. With `threaded`, which is for a CPU,
    torch's threads take a batch each.
    """
    batches = list(_batches(lengths, batch_size))

    def run(batch: list[int]) -> list[_Item]:
        with torch.no_grad():
            return run_batch(batch)

    outputs = _on_threads(run, batches) if threaded else map(run, batches)
    results: dict[int, _Item] = {}
    for batch, output in zip(batches, outputs, strict=True):
        results.update(zip(batch, output, strict=True))
    return [results[n] for n in range(len(lengths))]
