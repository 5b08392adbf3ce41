"""Translation: from parallel text to a translator and its BLEU."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from cas_lstm_plugins.architectures import Settings
from cas_lstm_plugins.families.base import Family, Runtime, selecting
from cas_lstm_plugins.families.loaded import Origin
from cas_lstm_plugins.families.translation.evaluation import (
    TranslationEvalOptions,
    TranslationMetrics,
    evaluate_translator,
    own_test_set,
    stored_test_set,
)
from cas_lstm_plugins.families.translation.info import TASK, TranslationInfo, habits_of, known_tags, text_form_of
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import to_json
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.bleu_tokenizers import DEFAULT_TOKENIZER, choose_bleu_tokenizer, make_bleu

if TYPE_CHECKING:
    from cas_lstm_plugins.families.translation.translator import Translator


def _languages(manifest: Manifest) -> list[str]:
    return manifest.info(TranslationInfo).languages


class TranslationFamily(Family[TranslationEvalOptions, "Translator"]):
    name = TASK
    title = "translation"
    main_command = "translate"
    metrics_type = TranslationMetrics
    options_type = TranslationEvalOptions
    info_type = TranslationInfo
    row_name = "pair"
    selection_metrics: ClassVar[Mapping[str, Settings]] = {
        "bleu": {
            "eval_bleu": True,
            "eval_bleu_args": '{"beam": 1, "max_len_a": 3, "max_len_b": 10}',
            "eval_bleu_remove_bpe": "sentencepiece",
            **selecting("bleu"),
        }
    }
    length_options = ("max_source_positions", "max_target_positions")
    has_python_api = True

    def text_endings(self, manifest: Manifest) -> Sequence[str]:
        return _languages(manifest)

    def drop_reasons(self, data: DataManifest) -> Mapping[str, str]:
        if data.settings["protocol"]:
            filters = {"too_long": "too long", "ratio": "lengths too unequal", "not_sampled": "not sampled"}
        else:
            filters = {"too_long": "over --max-length", "ratio": "over --max-ratio"}
        return {"empty": "blank on a side", **filters}

    def data_notes(self, data: DataManifest) -> list[str]:
        info = data.info(TranslationInfo)
        ends = "every script's sentence ends" if info.sentence_ends is None else f"any of {info.sentence_ends!r}"
        most = info.habits.sentences if info.habits else 1
        paragraphs = f", if they have more sentences than the {most} that training lines may have" if most > 1 else ""
        return [
            f"BLEU will use sacreBLEU's tokeniser {info.bleu_tokenizer} (--bleu-tokenizer).",
            f"Lines will be split at {ends} (--sentence-ends){paragraphs}.",
        ]

    def data_contents(self, data: DataManifest) -> str:
        return f"{' to '.join(_languages(data))}, {super().data_contents(data)}"

    def data_flags(self, data: DataManifest) -> Settings:
        source, target = _languages(data)
        return {"source_lang": source, "target_lang": target}

    def validation_metrics(self, args: Namespace) -> list[str]:
        metrics = super().validation_metrics(args)
        return [*metrics, "bleu"] if getattr(args, "eval_bleu", False) else metrics

    def check_training(self, args: Namespace, data: DataManifest) -> None:
        if tokenizer := getattr(args, "eval_bleu_tokenizer", None):
            make_bleu(tokenizer)

    def run_details(self, data: DataManifest, earlier: Sequence[Manifest], args: Namespace) -> dict[str, object]:
        # A fine-tuned model still knows the long sentences that its parent was trained on.
        longest = max(manifest.info(TranslationInfo).longest_source for manifest in (data, *earlier))
        tokenizer = getattr(args, "eval_bleu_tokenizer", None) or data.info(TranslationInfo).bleu_tokenizer
        return data.details | {
            "longest_source": longest,
            "bleu_tokenizer": tokenizer,
            "tags": known_tags(data, *earlier),
        }

    def stock_run_details(self, manifest: Manifest, task_options: Mapping[str, Any]) -> dict[str, object]:
        info = manifest.info(TranslationInfo)
        # fairseq-train can read a data folder in either direction, and what was chosen for one does not suit the other.
        given = [task_options.get("source_lang"), task_options.get("target_lang")]
        languages = [str(language) for language in given] if all(given) else info.languages  # Hydra may name none
        if languages != info.languages:
            info = dataclasses.replace(
                info, languages=languages, bleu_tokenizer=None, sentence_ends=None, habits=None, tags=None
            )
        tokenizer = task_options.get("eval_bleu_tokenizer") or info.bleu_tokenizer
        return to_json(dataclasses.replace(info, bleu_tokenizer=tokenizer))

    def training_notes(self, run: Manifest, args: Namespace) -> list[str]:
        if not getattr(args, "eval_bleu", False) or args.eval_tokenized_bleu:
            return []
        tokenizer = run.info(TranslationInfo).bleu_tokenizer or "that suits the references"
        return [f"Validation BLEU uses the tokeniser {tokenizer}."]

    def card_facts(self, manifest: Manifest) -> Mapping[str, str]:
        tags = ", ".join(filter(None, manifest.info(TranslationInfo).tags or ()))
        return {"Languages": " to ".join(_languages(manifest))} | ({"Tags, for --tag": tags} if tags else {})

    def export_details(self, folder: ModelFolder) -> dict[str, object]:
        return to_json(dataclasses.replace(folder.manifest.info(TranslationInfo), habits=habits_of(folder)))

    def ensemble_key(self, manifest: Manifest) -> object:
        return _languages(manifest)

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> Translator:
        from cas_lstm_plugins.families.translation.loading import load_translator

        return load_translator(Origin(self, folders, runtime))

    def evaluate(
        self,
        folders: Sequence[ModelFolder],
        options: TranslationEvalOptions,
        load: Callable[[], Translator],
        announce: Announce,
    ) -> Evaluation:
        if options.source:
            test_set = own_test_set(options.source, options)
        else:
            test_set = stored_test_set(self.find_split(folders[0], options.split, options.data_folder))

        def translate() -> list[tuple[str, str]]:
            translations = load().translate_lines(test_set.sources, test_set.tags(options.tag), options.decoding())
            return [(best.scored.text, best.as_written) for best in translations]

        return evaluate_translator(folders[0], test_set, options, translate)

    def is_outdated(self, manifest: Manifest, evaluation: Evaluation, method: Mapping[str, object]) -> bool:
        assert isinstance(evaluation.metrics, TranslationMetrics)
        if not manifest.text_form and evaluation.metrics.by_sentence is None:
            return True
        # Where the language's code did not tell it better, version 0.1.0 cut text that has no spaces at spaces.
        was_chosen = method.get("tokenize") or manifest.info(TranslationInfo).bleu_tokenizer
        if was_chosen or f"|tok:{DEFAULT_TOKENIZER}|" not in evaluation.metrics.signature:
            return False
        return choose_bleu_tokenizer(evaluation.references) != DEFAULT_TOKENIZER

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        return text_form_of(manifest).prepare

    def output_for(self, model: Any, source: list[int]) -> list[int]:
        from cas_lstm_plugins.families.translation.ensemble import Ensemble

        [hypotheses] = Ensemble([model]).search([source], DEFAULT_BEAM, batch_size=1)
        best = max(hypotheses, key=lambda hypothesis: hypothesis.log_prob / (len(hypothesis.tokens) + 1))
        return best.tokens


TRANSLATION = TranslationFamily()
