"""Working through lines in batches of similar length, and giving the results back in order."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.text.vocabularies.subwords import PAD

_Item = TypeVar("_Item")
_USUAL_LENGTH = 64


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[rows, longest], padded on the right."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[PAD] * (width - len(row))] for row in rows], device=device)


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


def map_batches(lengths: Sequence[int], batch_size: int, run_batch: Callable[[list[int]], list[_Item]]) -> list[_Item]:
    """Call `run_batch` on batches of indices, and give its results back in the order of `lengths`.

    Long lines go in smaller batches, so that memory follows `batch_size` alone.
    """
    results: dict[int, _Item] = {}
    for batch in _batches(lengths, batch_size):
        with torch.no_grad():
            results.update(zip(batch, run_batch(batch), strict=True))
    return [results[n] for n in range(len(lengths))]
