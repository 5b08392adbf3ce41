"""Searching and scoring with one or more models, on token numbers, in batches of similar length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.models.search import beam_search
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.pipeline.batching import in_order, mean_log_probs, padded

Tokens = list[int]


class Ensemble:
    """Averages its models' probabilities. No list of tokens here includes the end-of-sentence."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models, self._dictionary = models, models[0].decoder.dictionary
        self._device = next(models[0].parameters()).device
        self._has_stacks = any(isinstance(part, StackAttention) for model in models for part in model.modules())
        self.most_tokens: int = min(min(model.max_positions()) for model in models) - 1  # on either side

    def output_limit(self, source_length: int) -> int:
        """The most subwords that a translation may have."""
        return min(3 * source_length + 10, self.most_tokens)

    def _padded(self, sentences: Sequence[Tokens]) -> Tensor:
        return padded([[*row, self._dictionary.eos()] for row in sentences], self._device)

    def search(self, sources: Sequence[Tokens], beam: int, batch_size: int) -> list[list[tuple[Tokens, float]]]:
        """Each source's finished hypotheses, with their log-probabilities."""

        def work(batch: list[int]) -> list[list[tuple[Tokens, float]]]:
            limits = [self.output_limit(len(sources[n])) for n in batch]
            return beam_search(self._models, self._dictionary, self._padded([sources[n] for n in batch]), limits, beam)

        # A stack's chart grows with the square of the output's length, for each hypothesis.
        lengths = [self.output_limit(len(source)) if self._has_stacks else len(source) for source in sources]
        return in_order(lengths, batch_size, work)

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
            return mean_log_probs(each).masked_fill(target == pad, 0).sum(1).tolist()

        return in_order([max(map(len, pair)) for pair in pairs], batch_size, work)
