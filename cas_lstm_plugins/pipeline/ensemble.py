"""Searching and scoring with one or more models, on token numbers, in batches of similar length."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.models.search import beam_search

Tokens = list[int]
_Result = TypeVar("_Result")
_TOKENS_PER_SENTENCE = 64  # longer sentences go in smaller batches, so that memory follows the batch size alone


def output_limit(source_length: int) -> int:
    """The most subwords that a translation may have."""
    return 3 * source_length + 10


def _batches(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for n in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * max(lengths[n], _TOKENS_PER_SENTENCE) > batch_size * _TOKENS_PER_SENTENCE:
            yield batch
            batch = []
        batch.append(n)
    if batch:
        yield batch


def _in_order(lengths: Sequence[int], batch_size: int, work: Callable[[list[int]], list[_Result]]) -> list[_Result]:
    results: dict[int, _Result] = {}
    for batch in _batches(lengths, batch_size):
        with torch.no_grad():
            results.update(zip(batch, work(batch), strict=True))
    return [results[n] for n in range(len(lengths))]


class Ensemble:
    """Averages its models' probabilities. No list of tokens here includes the end-of-sentence."""

    def __init__(self, models: Sequence[Any], dictionary: Any, device: torch.device) -> None:
        self._models, self._dictionary, self._device = models, dictionary, device

    def _padded(self, sentences: Sequence[Tokens]) -> Tensor:
        width, eos, pad = max(map(len, sentences)), self._dictionary.eos(), self._dictionary.pad()
        return torch.tensor([[*row, eos, *[pad] * (width - len(row))] for row in sentences], device=self._device)

    def search(self, sources: Sequence[Tokens], beam: int, batch_size: int) -> list[list[tuple[Tokens, float]]]:
        """Each source's finished hypotheses, with their log-probabilities."""

        def work(batch: list[int]) -> list[list[tuple[Tokens, float]]]:
            limits = [output_limit(len(sources[n])) for n in batch]
            return beam_search(self._models, self._dictionary, self._padded([sources[n] for n in batch]), limits, beam)

        return _in_order([len(source) for source in sources], batch_size, work)

    def log_probs(self, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int) -> list[float]:
        """The log-probability of each (source, target), its end-of-sentence included."""
        pad = self._dictionary.pad()

        def work(batch: list[int]) -> list[float]:
            source, target = (self._padded(side) for side in zip(*(pairs[n] for n in batch), strict=True))
            previous = torch.cat([torch.full_like(target[:, :1], self._dictionary.eos()), target[:, :-1]], dim=1)
            each = [
                model.get_normalized_probs(model(source, source.ne(pad).sum(1), previous), log_probs=True)
                .gather(2, target[..., None])
                .squeeze(2)
                for model in self._models
            ]
            mean = torch.stack(each).logsumexp(0) - math.log(len(each))
            return mean.masked_fill(target == pad, 0).sum(1).tolist()

        return _in_order([max(map(len, pair)) for pair in pairs], batch_size, work)
