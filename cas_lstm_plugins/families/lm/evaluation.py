"""A language model's perplexity, with each line on its own or with all read as one stream."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from cas_lstm_plugins.corpora.streams import read_tokens
from cas_lstm_plugins.corpora.subwords import UNK
from cas_lstm_plugins.corpora.units import prepare
from cas_lstm_plugins.corpora.word_forms import WordForm
from cas_lstm_plugins.families.base import Announce
from cas_lstm_plugins.families.lm.continuations import continuation_probabilities, continuation_start
from cas_lstm_plugins.families.lm.eval_text import EvalText
from cas_lstm_plugins.families.lm.info import LMInfo
from cas_lstm_plugins.families.lm.language_model import LanguageModel, load_language_model
from cas_lstm_plugins.families.lm.lower_bound import LowerBound
from cas_lstm_plugins.families.lm.metrics import LMMetrics, perplexity_of
from cas_lstm_plugins.families.lm.scorer import warm_start
from cas_lstm_plugins.families.lm.stream_evaluation import StreamEvaluation
from cas_lstm_plugins.families.lm.word_surprisal import WordScorer
from cas_lstm_plugins.inference.evaluation import EvalConfig
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import training_folder


def _lower_bound(folder: ModelFolder, text: EvalText) -> LowerBound | None:
    """None unless the text is of a context-free task."""
    manifest = read_manifest(text.folder, DataManifest, RunManifest) if text.folder else folder.manifest
    cfl = manifest.info(LMInfo).cfl
    if cfl is None:
        return None
    strings = [prepare(line, manifest.unit) for line in text.lines]
    return LowerBound(cfl, strings, cfl.lengths.get(text.split or ""), text.name)


def _line_metrics(
    folder: ModelFolder, model: LanguageModel, text: EvalText, log_probs: list[float], tokens: int, unknown: int
) -> LMMetrics:
    return LMMetrics(
        **vars(perplexity_of(math.fsum(log_probs), tokens, folder.manifest.unit)),
        unknown=unknown,
        sentences=len(text.lines),
        state_across_lines=False,
        warm_start=warm_start(model.models),
        split=text.split,
        text_form=WordForm.from_name(folder.manifest.text_form).name,
    )


def evaluate_lines(folders: Sequence[ModelFolder], text: EvalText, config: EvalConfig) -> LMMetrics:
    bound = _lower_bound(folders[0], text)
    model = load_language_model(folders, config.device, config.length_limit)
    log_probs = []
    tokens = unknown = 0
    for block in model.score_blocks([text.lines], config.decoding, warn=False):
        log_probs += [line.log_prob for line in block]
        tokens += sum(line.tokens for line in block)
        unknown += sum(line.unknown for line in block)
    metrics = _line_metrics(folders[0], model, text, log_probs, tokens, unknown)
    return bound.added_to(metrics, log_probs) if bound else metrics


def evaluate_continuations(folders: Sequence[ModelFolder], text: EvalText, config: EvalConfig) -> LMMetrics:
    """`evaluate_lines`, with the probability of what follows each line's marker."""
    places = [f"{text.name}, line {number}" for number in range(1, len(text.lines) + 1)]
    model = load_language_model(folders, config.device, config.length_limit)
    lines = model.reader.read(text.lines, places)
    starts = [continuation_start(line.words, config.markers, place) for line, place in zip(lines, places, strict=True)]
    scored = WordScorer(model.models, model.reader, config.decoding.batch_size)(lines)
    tokens = sum(len(line.tokens) + 1 for line in lines)
    unknown = sum(line.tokens.count(UNK) for line in lines)
    metrics = _line_metrics(folders[0], model, text, [line.log_prob for line in scored], tokens, unknown)
    whole, first_word = continuation_probabilities(scored, starts)
    return dataclasses.replace(metrics, continuation_probability=whole, first_word_probability=first_word)


def evaluate_stream(
    folders: Sequence[ModelFolder],
    text: EvalText,
    config: EvalConfig,
    validation_lines: Callable[[], list[str]],
    announce: Announce,
) -> LMMetrics:
    """By each of the methods in `config.streaming`. Validation text is read only if a method has to be tuned."""
    unit = folders[0].manifest.unit
    model = load_language_model(folders, config.device, config.length_limit)
    evaluation = StreamEvaluation(
        [member.decoder for member in model.models],
        config.streaming,
        characters=unit in ("char", "byte"),
        validation=lambda: model.stream(validation_lines()),
        training=lambda: read_tokens(training_folder(folders[0], config.text.data) / "train"),
        announce=announce,
    )
    tokens = model.stream(text.lines)
    results = {}
    settings = {}
    for method, method_settings, log_probs in evaluation.methods(tokens):
        results[method] = perplexity_of(log_probs.double().sum().item(), len(log_probs), unit)
        settings[method] = method_settings
    last = list(results)[-1]
    return LMMetrics(
        **vars(results[last]),
        unknown=int((tokens == UNK).sum()),
        sentences=len(text.lines),
        state_across_lines=True,
        split=text.split,
        text_form=WordForm.from_name(folders[0].manifest.text_form).name,
        method=last,
        settings=settings[last],
        methods=results,
    )
