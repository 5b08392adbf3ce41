"""Language modelling, of real text and of the context-free tasks."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from cas_lstm_plugins.analysis.parsing import ParseMetrics
from cas_lstm_plugins.analysis.suites.scoring import SuiteMetrics
from cas_lstm_plugins.architectures import ARCHITECTURES, Architecture, Settings
from cas_lstm_plugins.families.base import Family, Runtime
from cas_lstm_plugins.families.lm.eval_text import read_eval_text
from cas_lstm_plugins.families.lm.info import TASK, LMInfo
from cas_lstm_plugins.families.lm.metrics import LMMetrics
from cas_lstm_plugins.inference.building import is_trained_on_a_stream
from cas_lstm_plugins.inference.evaluation import EvalConfig, EvalInput, Evaluation
from cas_lstm_plugins.inference.stream_options import StreamOptions
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest, ModelManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.vocabularies.units import WordForm, read_lm_lines
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown

if TYPE_CHECKING:
    from cas_lstm_plugins.families.lm.language_model import LanguageModel


def _carries_state(folder: ModelFolder) -> bool:
    architecture = ARCHITECTURES.get(folder.config["_name"])
    return bool(folder.config.get("carry_state") or (architecture and architecture.model == "mogrifier_lm"))


def _reads_a_stream(folders: Sequence[ModelFolder], config: EvalConfig) -> bool:
    """Whether these models are evaluated with their state running on from line to line."""
    if config.streaming.each_line or config.markers or folders[0].manifest.info(LMInfo).cfl:
        return False
    return all(_carries_state(folder) for folder in folders)


class LMFamily(Family):
    name = TASK
    title = "language modelling"
    models_title = "language models"
    main_command = "generate"
    metrics_type = LMMetrics
    other_metrics: ClassVar = {"syntax": SuiteMetrics, "parse": ParseMetrics}
    info_type = LMInfo
    has_python_api = True

    def data_notes(self, data: DataManifest) -> list[str]:
        token = "character" if data.unit == "char" else data.unit
        cfl = data.info(LMInfo).cfl
        if cfl is None:
            return [f"A token is a {token} (--unit {data.unit})."]
        if cfl.rules is None:
            return []
        spans = "--lengths {} {} --test-lengths {} {}".format(*cfl.lengths["train"], *cfl.lengths["test"])
        return [f"A token is a {token}, and lengths count those ({spans})."]

    def warn_of_unknown_text(self, data: DataManifest) -> None:
        if not data.info(LMInfo).cfl:  # a grammar's <unk> is a word like any other
            super().warn_of_unknown_text(data)

    def unknown_text_remedy(self, manifest: Manifest) -> str:
        if manifest.unit == "subword":
            return super().unknown_text_remedy(manifest)
        units = "--unit subword, char or byte" if manifest.unit == "word" else "--unit subword or byte"
        return f"Perplexity then looks better than it is. Preprocess more training text, or with {units}."

    def model_defaults(self, data: DataManifest, architecture: Architecture) -> Settings:
        cfl = data.info(LMInfo).cfl
        if cfl:
            return {"closed_vocabulary": not cfl.gives_unknown(), **architecture.by_grammar.get(cfl.grammar, {})}
        return {"closed_vocabulary": data.unit == "byte"}

    def check_training(self, args: Namespace, data: DataManifest) -> None:
        from cas_lstm_plugins.families.lm.checks import check_training

        check_training(args, data)

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> LanguageModel:
        from cas_lstm_plugins.families.lm.language_model import load_language_model

        return load_language_model(folders, runtime.device, runtime.length_limit)

    def eval_options(self, folders: Sequence[ModelFolder], config: EvalConfig) -> set[str]:
        if _reads_a_stream(folders, config):
            return {field.name for field in dataclasses.fields(StreamOptions)}
        return {"each_line", "marker"}

    def evaluate(self, folders: Sequence[ModelFolder], config: EvalConfig, announce: Announce) -> Evaluation:
        text = read_eval_text(self, folders[0], config.text)
        from cas_lstm_plugins.families.lm.evaluation import evaluate_continuations, evaluate_lines, evaluate_stream

        def validation_lines() -> list[str]:
            return self.find_split(folders[0], EvalInput(split="valid", data=config.text.data)).lines()

        if _reads_a_stream(folders, config):
            metrics = evaluate_stream(folders, text, config, validation_lines, announce)
        elif config.markers:
            metrics = evaluate_continuations(folders, text, config)
        else:
            metrics = evaluate_lines(folders, text, config)
        manifest = folders[0].manifest
        if not manifest.info(LMInfo).cfl:
            text_tokens = metrics.tokens - metrics.sentences  # the end of a line is never unknown
            warn_if_many_unknown("this text", metrics.unknown, text_tokens, self.unknown_text_remedy(manifest))
        return Evaluation(metrics=metrics)

    def is_outdated(self, manifest: Manifest, evaluation: Evaluation, method: Mapping[str, object]) -> bool:
        # Version 0.1.0 read a line on its own from the zero state, whatever the model was trained on.
        metrics = evaluation.metrics
        assert isinstance(manifest, ModelManifest)
        assert isinstance(metrics, LMMetrics | SuiteMetrics | ParseMetrics)
        is_of_a_stream = isinstance(metrics, LMMetrics) and metrics.state_across_lines
        return is_trained_on_a_stream(manifest.arch) and not is_of_a_stream and not metrics.warm_start

    def read_lines(self, manifest: Manifest, path: Path, encoding: str, layout: TextLayout) -> Iterable[str]:
        return read_lm_lines(path, manifest.unit, encoding, layout=layout)

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        form = WordForm.from_name(manifest.text_form)
        return lambda line, side: form.prepare(line, manifest.unit)


LANGUAGE_MODELLING = LMFamily()
