"""Working through lines in batches of similar length, and giving the results back in order."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.subwords import PAD
from cas_lstm_plugins.errors import UserError

_Item = TypeVar("_Item")
_WINDOW = 2000  # lines that are sorted by length together
_USUAL_LENGTH = 64
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_A_BYTE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


def checked_lines(lines: Iterable[str], any_bytes: bool = False) -> Iterator[str]:
    """A caller's lines. With `any_bytes`, they may hold undecodable bytes as Python's surrogate escapes."""
    if isinstance(lines, str):
        raise UserError("Give a list of sentences, not one string: write [text].")
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str) or (_NOT_A_BYTE if any_bytes else _SURROGATE).search(line):
            raise UserError(
                f"Line {number} is not text: {line!r:.60}. Give a properly decoded str; '' if it is missing."
            )
        yield line


def windows(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    stream = iter(items)
    while window := list(itertools.islice(stream, _WINDOW)):
        yield window


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[rows, longest], padded on the right."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[PAD] * (width - len(row))] for row in rows], device=device)


def mean_log_probs(each: Sequence[Tensor]) -> Tensor:
    """An ensemble's log-probabilities, from those of its models."""
    return torch.stack(list(each)).logsumexp(0) - math.log(len(each))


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


def in_order(lengths: Sequence[int], batch_size: int, work: Callable[[list[int]], list[_Item]]) -> list[_Item]:
    """Call `work` on batches of indices. Long lines go in smaller ones, so that memory follows `batch_size` alone."""
    results: dict[int, _Item] = {}
    for batch in _batches(lengths, batch_size):
        with torch.no_grad():
            results.update(zip(batch, work(batch), strict=True))
    return [results[n] for n in range(len(lengths))]
