"""Running one or more translation models on token numbers, in batches of similar length."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.inference.batching import map_batches, padded
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM, Sampling
from cas_lstm_plugins.inference.search import Hypothesis, Search
from cas_lstm_plugins.models.base import EncoderDecoder
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.text.vocabularies.subwords import EOS

Tokens = list[int]


def _aligning_attention(model: EncoderDecoder, source: Tensor, previous: Tensor) -> Tensor:
    """[B, target, source]."""
    _, weights = model.decoder.attend(previous, model.encoder(source), aligning=True)
    assert weights is not None
    return weights.float()


class Ensemble:
    """Averages its models' probabilities. No list of tokens here includes the end-of-sentence."""

    def __init__(self, models: Sequence[EncoderDecoder]) -> None:
        self._models = models
        self.encoders = [model.encoder for model in models]
        self._device = next(models[0].parameters()).device
        self._has_stacks = any(isinstance(part, StackAttention) for model in models for part in model.modules())
        self._search = Search(models)
        self.max_tokens = min(model.max_length for model in models) - 1  # on either side

    def output_limit(self, source_length: int) -> int:
        """The most subwords that a translation may have."""
        return min(3 * source_length + 10, self.max_tokens)

    def _padded(self, sentences: Sequence[Tokens]) -> Tensor:
        return padded([[*sentence, EOS] for sentence in sentences], self._device)

    def _sizes(self, sources: Sequence[Tokens]) -> list[int]:
        """The lengths on which memory depends. A stack's chart grows with the square of the output's length."""
        return [self.output_limit(len(source)) if self._has_stacks else len(source) for source in sources]

    def _search_inputs(self, sources: Sequence[Tokens]) -> tuple[Tensor, list[int]]:
        return self._padded(sources), [self.output_limit(len(source)) for source in sources]

    def search(self, sources: Sequence[Tokens], beam: int, batch_size: int) -> list[list[Hypothesis]]:
        """Each source's finished hypotheses. Batches shrink as the beam grows, so that memory does not."""

        def search_batch(batch: list[int]) -> list[list[Hypothesis]]:
            return self._search.beam(*self._search_inputs([sources[n] for n in batch]), beam)

        sentences = batch_size * DEFAULT_BEAM // max(beam, DEFAULT_BEAM)
        return self._search.map_batches(self._sizes(sources), sentences, search_batch)

    def sample(self, jobs: Sequence[tuple[Tokens, str]], sampling: Sampling, batch_size: int) -> list[Hypothesis]:
        """A random translation for each (source, seed)."""
        sources = [source for source, _ in jobs]

        def sample_batch(batch: list[int]) -> list[Hypothesis]:
            generators = [random.Random(jobs[n][1]) for n in batch]
            return self._search.sample(*self._search_inputs([sources[n] for n in batch]), generators, sampling)

        return self._search.map_batches(self._sizes(sources), batch_size, sample_batch)

    def log_probs(self, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int) -> list[float]:
        """The log-probability of each (source, target), its end-of-sentence included."""

        def score_batch(batch: list[int]) -> list[float]:
            source = self._padded([pairs[n][0] for n in batch])
            return list(map(sum, self._search.score(source, [pairs[n][1] for n in batch])))

        return self._search.map_batches([max(map(len, pair)) for pair in pairs], batch_size, score_batch)

    def attention(self, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int) -> list[np.ndarray]:
        """For each (source, target), the models' mean attention [target, source] as they write each target token."""

        def attend_batch(batch: list[int]) -> list[np.ndarray]:
            chosen = [pairs[n] for n in batch]
            source = self._padded([source for source, _ in chosen])
            previous = padded([[EOS, *target] for _, target in chosen], self._device)
            by_model = [_aligning_attention(model, source, previous) for model in self._models]
            mean = torch.stack(by_model).mean(0).cpu().numpy()
            return [mean[row, : len(pair[1]), : len(pair[0])].copy() for row, pair in enumerate(chosen)]

        return map_batches([max(map(len, pair)) for pair in pairs], batch_size, attend_batch)
