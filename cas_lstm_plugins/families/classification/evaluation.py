"""A classifier's metrics on stored splits or on a labelled file."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family, Runtime
from cas_lstm_plugins.families.classification.info import ClassificationInfo, LabelledRows, labelled_rows, read_split
from cas_lstm_plugins.families.classification.metrics import ClassificationMetrics, calibration_error, label_agreement
from cas_lstm_plugins.inference.evaluation import EvalConfig, EvalInput
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import StoredSplit, choose_split, split_names
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.labelled.examples import BINARY_LABELS, read_labelled
from cas_lstm_plugins.text.labelled.labels import label_key

if TYPE_CHECKING:
    from cas_lstm_plugins.families.classification.classifier import Classifier

logger = logging.getLogger(__name__)


def _read_file(path: Path, text: EvalInput, info: ClassificationInfo) -> LabelledRows:
    name = name_of(path)
    is_binary = set(map(label_key, info.labels)) == set(BINARY_LABELS.values())
    examples = read_labelled(path, info.with_known_columns(text.columns), text.encoding, is_binary).examples
    labelled = [example for example in examples if example.label]
    if not labelled:
        raise UserError(f"{name} has no labelled rows. For text with no labels, use `casctl classify`.")
    if left_out := len(examples) - len(labelled):
        logger.warning("%d rows of %s have no label, or a neutral one, and are left out.", left_out, name)
    return labelled_rows(labelled, info.labels, None, name)


def _splits_to_read(first: StoredSplit, was_asked_for: bool) -> list[StoredSplit]:
    """With no test split and none asked for, all that there are, validation first."""
    if was_asked_for or first.name == "test":
        return [first]
    others = [name for name in split_names(first.folder, first.endings) if name != first.name]
    return [first, *(choose_split(first.folder, name, first.endings) for name in others)]


def _measure(classifier: Classifier, test_set: LabelledRows, batch_size: int) -> ClassificationMetrics:
    results = classifier.classify(test_set.rows, batch_size=batch_size)
    losses = [
        -math.log(max(result.probabilities[label], math.ulp(0)))
        for result, label in zip(results, test_set.true_labels, strict=True)
    ]
    confidences = [result.probabilities[result.label] for result in results]
    is_right = [result.label == label for result, label in zip(results, test_set.true_labels, strict=True)]
    agreement = label_agreement(test_set.true_labels, [result.label for result in results], classifier.labels)
    return ClassificationMetrics(
        **vars(agreement),
        tokens=sum(result.tokens for result in results),
        unknown=sum(result.unknown for result in results),
        cross_entropy=math.fsum(losses) / len(losses),
        calibration_error=calibration_error(confidences, is_right),
        temperatures=classifier.temperatures,
        split=test_set.split,
    )


def evaluate_classifier(family: Family, folders: Sequence[ModelFolder], config: EvalConfig) -> ClassificationMetrics:
    info = folders[0].manifest.info(ClassificationInfo)
    text = config.text
    if text.source:
        test_sets = [_read_file(text.source, text, info)]
    else:
        splits = _splits_to_read(family.find_split(folders[0], text), was_asked_for=bool(text.split))
        test_sets = [read_split(split, info) for split in splits]
    classifier = family.load(folders, Runtime(config.device, config.length_limit))
    results = [_measure(classifier, test_set, config.decoding.batch_size) for test_set in test_sets]
    if len(results) == 1:
        return results[0]
    return dataclasses.replace(results[0], splits={str(result.split): result for result in results})
