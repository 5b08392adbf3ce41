"""A classifier's figures on stored splits or on a labelled file."""

import dataclasses
import json
import logging
import math
from collections.abc import Sequence
from typing import Any

from cas_lstm_plugins.analysis.classification_metrics import classification_figures
from cas_lstm_plugins.corpora.labelled import stored
from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.corpora.labelled.examples import BINARY_LABELS, Example, label_key, parse
from cas_lstm_plugins.corpora.labelled.labels import label_numbers
from cas_lstm_plugins.corpora.text import name_of, read_lines
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline import data_folder, splits
from cas_lstm_plugins.pipeline.evaluation import Figures, Request
from cas_lstm_plugins.pipeline.loading import load_classifier
from cas_lstm_plugins.pipeline.model_folder import ModelFolder

logger = logging.getLogger(__name__)


def wanted_for(model: ModelFolder, wanted: Wanted) -> Wanted:
    """With what the model knows of its columns."""
    return dataclasses.replace(wanted, sides=model.manifest["sides"], usual=model.manifest["columns"])


def _from_file(model: ModelFolder, request: Request, wanted: Wanted) -> list[Example]:
    assert request.source
    name, binary = name_of(request.source), set(map(label_key, model.manifest["labels"])) == set(BINARY_LABELS.values())
    read = parse(read_lines(request.source, request.encoding), name, wanted_for(model, wanted), binary).examples
    if not (examples := [example for example in read if example.label]):
        raise UserError(f"{name} has no labelled rows. For text with no labels, use `casctl classify`.")
    if len(examples) < len(read):
        logger.warning(
            "%d rows of %s have no label, or a neutral one, and are left out.", len(read) - len(examples), name
        )
    return examples


def _from_splits(model: ModelFolder, request: Request) -> dict[str | None, list[Example]]:
    """With no test split and none asked for, all that there are, validation first."""
    folder, first = splits.find(model, request.split, request.data)
    others = [] if request.split or first == "test" else splits.names_in(folder, model)
    found: dict[str | None, list[Example]] = {}
    for split in dict.fromkeys([first, *others]):
        records = map(
            json.loads, data_folder.stored_lines(data_folder.text_paths(folder, split, [stored.TEXT_ENDING])[0])
        )
        found[split] = [Example(n, tuple(record["texts"]), record["label"]) for n, record in enumerate(records, 1)]
    return found


def evaluate_classifier(folders: Sequence[ModelFolder], request: Request, wanted: Wanted) -> Figures:
    """The figures of the first set, and under "splits" those of each if there are several."""
    first, labels = folders[0], folders[0].manifest["labels"]
    sets = {None: _from_file(first, request, wanted)} if request.source else _from_splits(first, request)
    true = {
        split: label_numbers(examples, labels, name_of(request.source) if request.source else f"The '{split}' split")
        for split, examples in sets.items()
    }
    classifier, results = load_classifier(folders, request.device, request.length_limit), {}
    for split, examples in sets.items():
        found = classifier.classify([example.texts for example in examples], batch_size=request.decoding.batch_size)
        right = [labels[number] for number in true[split]]
        nats = [-math.log(max(row.probabilities[label], math.ulp(0))) for row, label in zip(found, right, strict=True)]
        counts: dict[str, Any] = {key: sum(getattr(row, key) for row in found) for key in ("tokens", "unknown")}
        figures = classification_figures(right, [row.label for row in found], labels)
        results[split] = figures | counts | {"cross_entropy": math.fsum(nats) / len(nats), "split": split}
    return next(iter(results.values())) | ({"splits": results} if len(results) > 1 else {})
