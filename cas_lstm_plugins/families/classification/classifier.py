"""What `cas_lstm_plugins.load` returns for a classifier."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.analysis.embedding import Embedding, embed_lines
from cas_lstm_plugins.analysis.words import WordReader
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.calibration import find_temperature
from cas_lstm_plugins.families.classification.evaluation import (
    ClassificationEvalOptions,
    ClassificationMetrics,
    calibration_error,
    label_agreement,
)
from cas_lstm_plugins.families.classification.info import ClassificationInfo, LabelledRows
from cas_lstm_plugins.families.loaded import LoadedModel, Origin, with_keywords_of
from cas_lstm_plugins.inference.batching import inference, map_batches, padded
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.models.classifier import SentenceClassifier
from cas_lstm_plugins.records import checked_options
from cas_lstm_plugins.storage.manifest import ExportManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.lines import checked_lines, chunks, rows_of
from cas_lstm_plugins.text.vocabularies.subwords import EOS, UNK

_EncodedRow = list[list[int]]  # the tokens of each of its texts


@dataclass(frozen=True)
class Classified:
    """One row's likeliest label, and the probability of every label."""

    label: str
    probabilities: dict[str, float]
    tokens: int
    unknown: int  # those of them that are not in the vocabulary


class Classifier(LoadedModel):
    """Labels raw sentences or pairs. The probabilities are calibrated, and several models average theirs.

    Example:
        >>> classifier = cas_lstm_plugins.load("run")
        >>> [result] = classifier.classify(["A lovely film."])
        >>> result.label
        'positive'
    """

    def __init__(self, origin: Origin, models: Sequence[SentenceClassifier]) -> None:
        super().__init__(origin)
        folders = origin.folders
        info = folders[0].manifest.info(ClassificationInfo)
        self.labels = info.labels
        self._models = models
        self._vocabulary = folders[0].vocabulary
        self._tokenizer = info.make_tokenizer()
        self._sides = info.sides
        self._device = next(models[0].parameters()).device
        # What each model's logits are divided by. Found now, while the folders are sure to be there.
        self.temperatures = list(map(self._temperature, folders, models))

    def classify(
        self, rows: Iterable[str | Sequence[str]], *, batch_size: int = Decoding.batch_size
    ) -> list[Classified]:
        """The label of each row.

        Args:
            rows: Each is a raw text, or for a model of pairs two of them. They may be in an array or a data frame.
            batch_size: Rows at once. It changes speed and memory, not results.
        """
        decoding = Decoding(batch_size=batch_size)
        results: list[Classified] = []
        for chunk in chunks(self._checked(number, row) for number, row in enumerate(rows_of(rows), 1)):
            results += self._classify([self._encode(row) for row in chunk], decoding.batch_size)
        return results

    @with_keywords_of(ClassificationEvalOptions)
    def evaluate(self, options: ClassificationEvalOptions) -> ClassificationMetrics:
        """Accuracy, F1 and calibration, as `casctl evaluate` gives them. The arguments are `ClassificationEvalOptions`.

        Example:
            >>> classifier.evaluate(["A lovely film.", "Dull."], ["positive", "negative"]).accuracy
            100.0
        """
        return self._evaluate(options, ClassificationMetrics)

    def embed(
        self, texts: Iterable[str], *, batch_size: int = Decoding.batch_size, **options: Any
    ) -> Tensor | list[Tensor]:
        """Each text's sentence vector, as float32 [texts, width] on the CPU. An ensemble's are side by side.

        Args:
            texts: Raw texts, one at a time even for a model of pairs.
            batch_size: Texts at once.
            **options: The fields of `Embedding`, to give any layer's states in place of that. With `pool="word"`, the
                result is a list of [words, width].
        """
        embedding = checked_options(Embedding, options | {"batch_size": batch_size})
        if embedding != Embedding(batch_size=batch_size):
            reader = WordReader(self._vocabulary, self._tokenizer.unit, self._tokenizer)
            return embed_lines([model.sentences for model in self._models], reader, checked_lines(texts), embedding)
        sentences = self._encode(checked_lines(texts))

        def embed_batch(batch: list[int]) -> list[Tensor]:
            tokens = padded([sentences[n] or [EOS] for n in batch], self._device)
            with inference(next(self._models[0].parameters()), tokens.numel()):
                return list(torch.cat([model.sentences(tokens) for model in self._models], dim=1).float().cpu())

        width = sum(model.config.directions * model.config.hidden_size for model in self._models)
        vectors = map_batches([len(sentence) for sentence in sentences], batch_size, embed_batch)
        return torch.stack(vectors) if vectors else torch.empty(0, width)

    def measure(self, test_set: LabelledRows, batch_size: int) -> ClassificationMetrics:
        """`evaluate` for rows that have been read."""
        results = self.classify(test_set.rows, batch_size=batch_size)
        losses = [
            -math.log(max(result.probabilities[label], math.ulp(0)))
            for result, label in zip(results, test_set.true_labels, strict=True)
        ]
        confidences = [result.probabilities[result.label] for result in results]
        is_right = [result.label == label for result, label in zip(results, test_set.true_labels, strict=True)]
        agreement = label_agreement(test_set.true_labels, [result.label for result in results], self.labels)
        return ClassificationMetrics(
            **vars(agreement),
            tokens=sum(result.tokens for result in results),
            unknown=sum(result.unknown for result in results),
            cross_entropy=math.fsum(losses) / len(losses),
            calibration_error=calibration_error(confidences, is_right),
            temperatures=self.temperatures,
            split=test_set.split,
        )

    def _checked(self, number: int, row: object) -> list[str]:
        cells = row if isinstance(row, tuple | list) else [row]
        texts = [cell for cell in cells if isinstance(cell, str)]
        if not len(texts) == len(cells) == self._sides:
            form = "a pair of str, as in [(first, second)]" if self._sides == 2 else "one str; '' if it is missing"
            raise UserError(f"Row {number} is {row!r:.60}. This model takes {form}.")
        return texts

    def _encode(self, texts: Iterable[str]) -> _EncodedRow:
        return self._vocabulary.encode([self._tokenizer(text) for text in texts])

    def _logits(self, model: torch.nn.Module, rows: list[_EncodedRow], batch_size: int) -> Tensor:
        """[rows, labels], in float64 on the CPU."""

        def run_batch(batch: list[int]) -> list[Tensor]:
            tokens = padded([text or [EOS] for n in batch for text in rows[n]], self._device)
            with inference(next(model.parameters()), tokens.numel()):
                return list(model(tokens.unflatten(0, (len(batch), -1))).cpu())

        return torch.stack(map_batches([max(map(len, row)) for row in rows], batch_size, run_batch)).double()

    def _temperature(self, folder: ModelFolder, model: torch.nn.Module) -> float:
        if self.origin.runtime.precision != "fp32" and not isinstance(folder.manifest, ExportManifest):
            # Fitted in float32, as that of the run's export is.
            [model] = dataclasses.replace(self.origin.runtime, device="cpu", precision="fp32").build([folder])

        def logits_of(rows: list[Sequence[str]]) -> Tensor:
            return self._logits(model, [self._encode(row) for row in rows], Decoding.batch_size)

        return find_temperature(folder, model, logits_of)

    def _classify(self, rows: list[_EncodedRow], batch_size: int) -> list[Classified]:
        by_model = [
            (self._logits(model, rows, batch_size) / temperature).softmax(1)
            for model, temperature in zip(self._models, self.temperatures, strict=True)
        ]
        distributions = torch.stack(by_model).mean(0).tolist()
        return [self._result(row, distribution) for row, distribution in zip(rows, distributions, strict=True)]

    def _result(self, row: _EncodedRow, distribution: list[float]) -> Classified:
        return Classified(
            label=self.labels[distribution.index(max(distribution))],
            probabilities=dict(zip(self.labels, distribution, strict=True)),
            tokens=sum(len(text) for text in row),
            unknown=sum(text.count(UNK) for text in row),
        )
