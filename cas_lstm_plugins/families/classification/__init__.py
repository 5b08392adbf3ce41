"""Classification of sentences and of sentence pairs."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, ClassVar

from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family, Runtime, require_preset, selecting
from cas_lstm_plugins.families.classification.evaluation import (
    ClassificationEvalOptions,
    ClassificationMetrics,
    LabelAgreement,
    label_agreement,
    read_test_sets,
)
from cas_lstm_plugins.families.classification.info import TASK, ClassificationInfo
from cas_lstm_plugins.families.loaded import Origin
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.inference.metrics import METRICS
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.labelled import stored
from cas_lstm_plugins.text.vocabularies.tokenizers import TOKENIZERS
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown

if TYPE_CHECKING:
    from cas_lstm_plugins.families.classification.classifier import Classifier

_LOGGED_PLACES = 3  # of the metrics of a validation


class ClassificationFamily(Family[ClassificationEvalOptions, "Classifier"]):
    name = TASK
    title = "classification"
    main_command = "classify"
    metrics_type = ClassificationMetrics
    options_type = ClassificationEvalOptions
    info_type = ClassificationInfo
    row_name = "row"
    selection_metrics: ClassVar[Mapping[str, Settings]] = {
        field.name: selecting(field.name) for field in fields(LabelAgreement) if field.name in METRICS
    }
    has_python_api = True

    def text_endings(self, manifest: Manifest) -> Sequence[str]:
        return [stored.TEXT_ENDING]

    def drop_reasons(self, data: DataManifest) -> Mapping[str, str]:
        return {"no_text": "no text", "no_label": "no label", "neutral": "neutral"}

    def data_notes(self, data: DataManifest) -> list[str]:
        info = data.info(ClassificationInfo)
        notes = []
        if info.columns:
            notes.append(f"Text from {' and '.join(map(repr, info.columns[:-1]))}, labels from {info.columns[-1]!r}.")
        counts = zip(info.labels, data.splits["train"].labels or (), strict=True)
        notes.append(f"Labels in train: {', '.join(f'{label} {count:,}' for label, count in counts)}.")
        notes.append(f"Text is cut {TOKENIZERS[info.tokenizer]} (--tokenizer {info.tokenizer}).")
        if vectors := info.vectors:
            shares = ", ".join(f"{name} {share:.1f}%" for name, share in vectors.percent_of_tokens.items())
            words = f"{vectors.words:,} of {vectors.of_words:,} words"
            notes.append(f"Vectors of width {vectors.width} for {words}, which cover these shares of tokens: {shares}.")
        return notes

    def unknown_text_remedy(self, manifest: Manifest) -> str:
        if manifest.unit == "char":
            return "Check that it is in the training text's language, or preprocess more training text."
        return "If it lacks spaces or its words have many forms, preprocess with --tokenizer characters; else add text."

    def model_defaults(self, data: DataManifest, architecture: Architecture) -> Settings:
        vectors = data.info(ClassificationInfo).vectors
        return {"embed_dim": vectors.width} if vectors else architecture.without_vectors

    def validation_metrics(self, args: Namespace) -> list[str]:
        return ["loss", *self.selection_metrics]

    def check_training(self, args: Namespace, data: DataManifest) -> None:
        from cas_lstm_plugins.plugin.tasks.classification import check_classification

        require_preset(args, "task")
        require_preset(args, "criterion")
        if args.max_tokens:
            raise UserError(
                "A classifier's batches and schedule go by rows. Give --batch-size in place of --max-tokens."
            )
        check_classification(args, data, getattr(args, "embed_dim", model_config(args.arch).embed_dim))

    def check_fine_tuning(self, parent: ModelFolder, data: DataManifest) -> None:
        before = parent.manifest.info(ClassificationInfo)
        now = data.info(ClassificationInfo)
        if before.labels != now.labels or before.sides != now.sides:
            raise UserError(
                f"{data.folder} has other labels or another number of texts than {parent.path}. Train afresh."
            )

    def training_notes(self, run: Manifest, args: Namespace) -> list[str]:
        if not args.train_length:
            return []
        return [f"Training reads only the first {args.train_length} tokens of each text (--train-length)."]

    def training_warnings(
        self, data: DataManifest, split: str, selected_by: str, best: Mapping[str, float]
    ) -> list[str]:
        metric = selected_by if selected_by in self.selection_metrics else "accuracy"
        labels = data.info(ClassificationInfo).labels
        counts = Counter(dict(zip(labels, data.splits[split].labels or (), strict=True)))
        [(majority, _)] = counts.most_common(1)
        true = list(counts.elements())
        baseline = getattr(label_agreement(true, [majority] * len(true), labels), metric)
        if best[metric] > round(baseline, _LOGGED_PLACES):
            return []
        return [
            f"The best model does no better than always answering {majority!r}, the majority class of {split}: "
            f"{metric} {best[metric]:.2f} against {baseline:.2f}. It may need longer training, another --lr or more "
            "rows." + (" With uneven classes, try --select-by macro_f1." if metric == "accuracy" else "")
        ]

    def loss_unit(self, manifest: Manifest, args: Namespace) -> str:
        return self.row_name

    def card_facts(self, manifest: Manifest) -> Mapping[str, str]:
        info = manifest.info(ClassificationInfo)
        return {"Labels": "; ".join(info.labels), "Texts in a row": str(info.sides)}

    def export_details(self, folder: ModelFolder) -> dict[str, object]:
        [temperature] = self.load([folder], Runtime("cpu")).temperatures
        return folder.manifest.details | {"temperature": temperature}

    def ensemble_key(self, manifest: Manifest) -> object:
        info = manifest.info(ClassificationInfo)
        return info.labels, info.sides, info.tokenizer, info.cased

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> Classifier:
        from cas_lstm_plugins.families.classification.classifier import Classifier

        return Classifier(Origin(self, folders, runtime), runtime.build(folders))

    def evaluate(
        self,
        folders: Sequence[ModelFolder],
        options: ClassificationEvalOptions,
        load: Callable[[], Classifier],
        announce: Announce,
    ) -> Evaluation:
        test_sets = read_test_sets(self, folders[0], options)
        classifier = load()
        results = [classifier.measure(test_set, options.batch_size) for test_set in test_sets]
        remedy = self.unknown_text_remedy(folders[0].manifest)
        for result in results:
            name = f"the '{result.split}' split" if result.split else "this text"
            warn_if_many_unknown(name, result.unknown, result.tokens, remedy)
        by_split = {str(result.split): result for result in results} if len(results) > 1 else None
        return Evaluation(metrics=replace(results[0], splits=by_split))

    def is_outdated(self, manifest: Manifest, evaluation: Evaluation, method: Mapping[str, object]) -> bool:
        return "calibration_error" not in evaluation.metrics.values()

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        tokenizer = manifest.info(ClassificationInfo).make_tokenizer()
        return lambda line, side: tokenizer(line)


CLASSIFICATION = ClassificationFamily()
