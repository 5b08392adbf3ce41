"""A language model's perplexity: of lines on their own, against a grammar's lower bound, or of one stream."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean

from cas_lstm_plugins.analysis.surprisal import ScoredWords, WordScorer
from cas_lstm_plugins.corpora.grammars.lower_bound import LowerBound
from cas_lstm_plugins.corpora.streams import read_tokens
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import EvalText
from cas_lstm_plugins.families.lm.info import LMInfo
from cas_lstm_plugins.families.lm.language_model import LanguageModel
from cas_lstm_plugins.families.lm.metrics import LengthMetrics, LMMetrics, perplexity_of
from cas_lstm_plugins.families.lm.options import LMEvalOptions
from cas_lstm_plugins.families.lm.stream_evaluation import StreamEvaluation
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.inference.evaluation import listed
from cas_lstm_plugins.inference.scoring import warm_start
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import training_folder
from cas_lstm_plugins.text.vocabularies.subwords import UNK
from cas_lstm_plugins.text.vocabularies.units import WordForm, prepare


def _with_bound(metrics: LMMetrics, bound: LowerBound, log_probs: Sequence[float]) -> LMMetrics:
    """`metrics` with the bound and the distance from it, given the model's log-probability of each string."""
    # Within one length the bound knows the length, so these also charge the model for not knowing it.
    gaps_by_length = defaultdict(list)
    for length, true, model in zip(bound.lengths, bound.log_probs, log_probs, strict=True):
        gaps_by_length[length].append((true - model) / (length + 1))
    by_length = [
        LengthMetrics(length=length, strings=len(gaps), cross_entropy_difference=math.fsum(gaps) / len(gaps))
        for length, gaps in sorted(gaps_by_length.items())
    ]
    difference = metrics.cross_entropy - bound.cross_entropy
    return dataclasses.replace(
        metrics, lower_bound=bound.cross_entropy, cross_entropy_difference=difference, by_length=by_length
    )


def continuation_start(words: Sequence[str], markers: Collection[str], place: str) -> int:
    """The number of words up to the first marker, which is included."""
    start = next((position for position, word in enumerate(words, 1) if word in markers), None)
    if start is None:
        listing = " or ".join(map(repr, markers))
        raise UserError(f"{place} does not have the word {listing}. Give a --marker for every kind of line.")
    return start


def continuation_probabilities(lines: Sequence[ScoredWords], starts: Sequence[int]) -> tuple[float, float]:
    """The mean probability of all that follows `starts` words, with the line's end, and that of its first word."""
    continuations = [[*line.surprisals[start:], line.end_surprisal] for line, start in zip(lines, starts, strict=True)]
    whole = fmean(2 ** -math.fsum(bits) for bits in continuations)
    first_word = fmean(2 ** -bits[0] for bits in continuations)
    return whole, first_word


def _lower_bound(folder: ModelFolder, text: EvalText) -> LowerBound | None:
    """None unless the text is of a context-free task."""
    manifest = read_manifest(text.folder, DataManifest, RunManifest) if text.folder else folder.manifest
    cfl = manifest.info(LMInfo).cfl
    if cfl is None:
        return None
    strings = [prepare(line, manifest.unit) for line in text.lines]
    span = cfl.lengths.get(text.split or "")
    return LowerBound(strings, grammar=cfl.grammar, rules=cfl.rules, span=span, source=text.name)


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


def evaluate_lines(folder: ModelFolder, model: LanguageModel, text: EvalText, options: LMEvalOptions) -> LMMetrics:
    bound = _lower_bound(folder, text)
    log_probs = []
    tokens = unknown = 0
    for block in model.score_blocks([text.lines], Decoding(batch_size=options.batch_size), warn=False):
        log_probs += [line.log_prob for line in block]
        tokens += sum(line.tokens for line in block)
        unknown += sum(line.unknown for line in block)
    metrics = _line_metrics(folder, model, text, log_probs, tokens, unknown)
    return _with_bound(metrics, bound, log_probs) if bound else metrics


def evaluate_continuations(
    folder: ModelFolder, model: LanguageModel, text: EvalText, options: LMEvalOptions
) -> LMMetrics:
    """`evaluate_lines`, with the probability of what follows each line's marker."""
    places = [f"{text.name}, line {number}" for number in range(1, len(text.lines) + 1)]
    lines = model.reader.read(text.lines, places)
    markers = listed(options.marker)
    starts = [continuation_start(line.words, markers, place) for line, place in zip(lines, places, strict=True)]
    scored = WordScorer(model.models, model.reader, options.batch_size)(lines)
    tokens = sum(len(line.tokens) + 1 for line in lines)
    unknown = sum(line.tokens.count(UNK) for line in lines)
    metrics = _line_metrics(folder, model, text, [line.log_prob for line in scored], tokens, unknown)
    whole, first_word = continuation_probabilities(scored, starts)
    return dataclasses.replace(metrics, continuation_probability=whole, first_word_probability=first_word)


def evaluate_stream(
    folder: ModelFolder,
    model: LanguageModel,
    text: EvalText,
    options: LMEvalOptions,
    validation_lines: Callable[[], list[str]],
    announce: Announce,
) -> LMMetrics:
    """By each of the methods in `options`. Validation text is read only if a method has to be tuned."""
    unit = folder.manifest.unit
    evaluation = StreamEvaluation(
        [member.decoder for member in model.models],
        options,
        characters=unit in ("char", "byte"),
        validation=lambda: model.stream(validation_lines()),
        training=lambda: read_tokens(training_folder(folder, options.data_folder) / "train"),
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
        text_form=WordForm.from_name(folder.manifest.text_form).name,
        method=last,
        settings=settings[last],
        methods=results,
    )
