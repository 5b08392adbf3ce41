"""What `cas_lstm_plugins.load` returns for a classifier."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.subwords import EOS, UNK
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.corpora.words import Tokenizer
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.batching import in_order, padded
from cas_lstm_plugins.pipeline.decoding import Decoding
from cas_lstm_plugins.pipeline.lines import checked_lines, windows


@dataclass(frozen=True)
class Classified:
    label: str
    probabilities: dict[str, float]
    tokens: int
    unknown: int  # those of them that are not in the vocabulary


class Classifier:
    """Several models average their probabilities."""

    def __init__(
        self, models: Sequence[Any], vocabulary: Vocabulary, tokenizer: Tokenizer, labels: Sequence[str], sides: int
    ) -> None:
        self.labels = list(labels)
        self._models, self._vocabulary, self._tokenizer, self._sides = models, vocabulary, tokenizer, sides
        self._device = next(models[0].parameters()).device

    def classify(
        self, rows: Iterable[str | Sequence[str]], *, batch_size: int = Decoding.batch_size
    ) -> list[Classified]:
        """Each row is a text, or for a model of pairs two of them."""
        Decoding(batch_size=batch_size)
        if isinstance(rows, str):
            raise UserError("Give a list of rows, not one string: write [text].")
        results: list[Classified] = []
        for window in windows(self._checked(number, row) for number, row in enumerate(rows, 1)):
            results += self._classify([self._encode(row) for row in window], batch_size)
        return results

    def embed(self, texts: Iterable[str], *, batch_size: int = Decoding.batch_size) -> Tensor:
        """Each text's sentence vector, as float32 [texts, width] on the CPU. An ensemble's are side by side."""
        Decoding(batch_size=batch_size)
        sentences = self._encode(checked_lines(texts))

        def work(batch: list[int]) -> list[Tensor]:
            tokens = padded([sentences[n] or [EOS] for n in batch], self._device)
            return list(torch.cat([model.sentences(tokens) for model in self._models], dim=1).float().cpu())

        width = sum(model.config.directions * model.config.hidden_size for model in self._models)
        vectors = in_order(list(map(len, sentences)), batch_size, work)
        return torch.stack(vectors) if vectors else torch.empty(0, width)

    def _checked(self, number: int, row: Any) -> list[str]:
        texts = list(row) if isinstance(row, tuple | list) else [row]
        if len(texts) != self._sides or not all(isinstance(text, str) for text in texts):
            form = "a pair of str, as in [(first, second)]" if self._sides == 2 else "one str; '' if it is missing"
            raise UserError(f"Row {number} is {row!r:.60}. This model takes {form}.")
        return texts

    def _encode(self, texts: Iterable[str]) -> list[list[int]]:
        return self._vocabulary.encode([self._tokenizer(text) for text in texts])

    def _classify(self, rows: list[list[list[int]]], batch_size: int) -> list[Classified]:
        def work(batch: list[int]) -> list[list[float]]:
            tokens = padded([side or [EOS] for n in batch for side in rows[n]], self._device)
            each = [model(tokens.unflatten(0, (len(batch), -1))).double().softmax(1) for model in self._models]
            return torch.stack(each).mean(0).tolist()

        results = []
        for row, own in zip(rows, in_order([max(map(len, row)) for row in rows], batch_size, work), strict=True):
            label, probabilities = self.labels[own.index(max(own))], dict(zip(self.labels, own, strict=True))
            results.append(Classified(label, probabilities, sum(map(len, row)), sum(side.count(UNK) for side in row)))
        return results
