"""Language modelling, of real text and of the context-free tasks."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from cas_lstm_plugins.analysis.parsing import ParseMetrics
from cas_lstm_plugins.analysis.suites.scoring import SuiteMetrics
from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family, Runtime, read_eval_text, require_preset
from cas_lstm_plugins.families.lm.info import TASK, LMInfo
from cas_lstm_plugins.families.lm.metrics import LMMetrics
from cas_lstm_plugins.families.lm.options import LMEvalOptions
from cas_lstm_plugins.families.loaded import Origin
from cas_lstm_plugins.inference.building import is_trained_on_a_stream
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest, ModelManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.vocabularies.units import WordForm
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown

if TYPE_CHECKING:
    from cas_lstm_plugins.families.lm.language_model import LanguageModel


def _check_all_known(args: Namespace, data: DataManifest) -> None:
    for split in (args.train_subset, *args.valid_subset.split(",")):
        if split in data.splits and any(data.splits[split].unknown):
            raise UserError(
                f"The '{split}' split has unknown tokens, and the model's vocabulary is closed. Remove them."
            )


class LMFamily(Family[LMEvalOptions, "LanguageModel"]):
    name = TASK
    title = "language modelling"
    models_title = "language models"
    main_command = "generate"
    metrics_type = LMMetrics
    options_type = LMEvalOptions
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
        from cas_lstm_plugins.plugin.tasks import sentence_lm, stream_lm

        task = require_preset(args, "task")
        sentence_lm.check_criterion(args)
        if task == "cas_sentence_lm":
            sentence_lm.check_task(args)
            sentence_lm.check_goal(args)
        if task == "cas_stream_lm":
            stream_lm.check_streams(args)
            stream_lm.check_batch(args.max_tokens)
        if args.sentence_avg and args.criterion == "cas_sequence_loss":
            raise UserError("This loss is already a mean over sequences. Leave out --sentence-avg.")
        if getattr(args, "closed_vocabulary", False):
            _check_all_known(args, data)

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> LanguageModel:
        from cas_lstm_plugins.families.lm.language_model import load_language_model

        return load_language_model(Origin(self, folders, runtime))

    def evaluate(
        self,
        folders: Sequence[ModelFolder],
        options: LMEvalOptions,
        load: Callable[[], LanguageModel],
        announce: Announce,
    ) -> Evaluation:
        text = read_eval_text(self, folders[0], options)
        from cas_lstm_plugins.families.lm.evaluation import evaluate_continuations, evaluate_lines, evaluate_stream

        def validation_lines() -> list[str]:
            return self.find_split(folders[0], "valid", options.data_folder).lines()

        if options.reads_a_stream(folders):
            metrics = evaluate_stream(folders[0], load(), text, options, validation_lines, announce)
        elif options.marker:
            metrics = evaluate_continuations(folders[0], load(), text, options)
        else:
            metrics = evaluate_lines(folders[0], load(), text, options)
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

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        form = WordForm.from_name(manifest.text_form)
        return lambda line, side: form.prepare(line, manifest.unit)


LANGUAGE_MODELLING = LMFamily()
