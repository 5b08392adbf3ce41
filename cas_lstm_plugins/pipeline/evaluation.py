"""A model's figures on a stored split or on given text."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.corpora.segments import read_pairs
from cas_lstm_plugins.corpora.subwords import UNK
from cas_lstm_plugins.corpora.text import STDIN, name_of
from cas_lstm_plugins.corpora.units import prepare, read_lm_lines
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline import reverse_copy_evaluation
from cas_lstm_plugins.pipeline.building import build_all
from cas_lstm_plugins.pipeline.decoding import Decoding
from cas_lstm_plugins.pipeline.loading import load_language_model, load_translator
from cas_lstm_plugins.pipeline.model_folder import ModelFolder
from cas_lstm_plugins.pipeline.splits import split_lines, split_pairs, training_folder
from cas_lstm_plugins.pipeline.stream_options import StreamOptions

Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Request:
    split: str | None = None
    data: Path | None = None
    source: Path | None = None  # files, in place of a split
    reference: Path | None = None
    encoding: str = "utf-8"
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    device: str = "auto"
    length_limit: int | None = None


def evaluate_translation(
    folders: Sequence[ModelFolder], request: Request, tokenize: str | None, lowercase: bool
) -> tuple[Figures, list[str]]:
    """The figures, and the translations."""
    from cas_lstm_plugins.analysis.translation_metrics import TranslationMetrics, tokenized_bleu

    if request.reference:
        split, pairs = None, list(read_pairs(request.source or STDIN, request.reference, request.encoding))
    elif request.source:
        raise UserError("BLEU needs a reference translation. Name it with --reference.")
    else:
        split, pairs = split_pairs(folders[0], request.split, request.data)
    languages, form = folders[0].manifest["languages"], folders[0].text_form
    metrics = TranslationMetrics(languages[1], tokenize, lowercase or form.tokenised)
    sources, references = zip(*pairs, strict=True)
    decoding, translator = request.decoding, load_translator(folders, request.device, request.length_limit)
    found = [best.text for block in translator.translate_blocks([sources], 1, decoding, False) for [best] in block]
    hypotheses = list(map(form.restore, found))
    figures = metrics(hypotheses, references)
    if form.tokenised:
        figures["tokenized_bleu"] = tokenized_bleu(found, [form.prepare(line, 1) for line in references])
    settings = {"split": split, "beam": decoding.beam_for(1), "length_penalty": decoding.length_penalty}
    return figures | settings, hypotheses


def _lines(model: ModelFolder, request: Request) -> tuple[str | None, str, list[str], Any]:
    """The split's name, what messages call the text, its lines, and its record of a context-free task."""
    if request.source:
        split, name, cfl = None, name_of(request.source), model.manifest.get("cfl")
        lines = list(read_lm_lines(request.source, model.manifest["unit"], request.encoding))
    else:
        split, lines, cfl = split_lines(model, request.split, request.data)
        name = f"The '{split}' split"
    if not lines:
        raise UserError(f"{name} is empty. Give one sentence on each line.")
    return split, name, lines, cfl


def reads_streams(folders: Sequence[ModelFolder]) -> bool:
    """Whether these models are evaluated with their state running from line to line, unless told otherwise."""
    architectures = [ARCHITECTURES.get(folder.config["_name"]) for folder in folders]
    recurrent = all(architecture and architecture.model == "mogrifier_lm" for architecture in architectures)
    return recurrent and not folders[0].manifest["cfl"]


def evaluate_lines(folders: Sequence[ModelFolder], request: Request) -> Figures:
    """A language model's figures with each line on its own."""
    from cas_lstm_plugins.analysis.lm_metrics import LowerBound, perplexity_figures

    unit, (split, name, lines, cfl) = folders[0].manifest["unit"], _lines(folders[0], request)
    bound = None
    if cfl:
        bound = LowerBound(cfl["grammar"], [prepare(line, unit) for line in lines], cfl["lengths"].get(split), name)
    model = load_language_model(folders, request.device, request.length_limit)
    blocks = model.score_blocks([lines], request.decoding, warn=False)
    scores = [(line.log_prob, line.tokens, line.unknown) for block in blocks for line in block]
    log_probs, tokens, unknown = zip(*scores, strict=True)
    figures = perplexity_figures(math.fsum(log_probs), sum(tokens), unit)
    figures |= {"unknown": sum(unknown), "sentences": len(lines), "state_across_lines": False, "split": split}
    return figures | (bound.figures(log_probs) if bound else {})


def evaluate_stream(
    folders: Sequence[ModelFolder],
    request: Request,
    options: StreamOptions | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Figures:
    """The figures of the last method in `options`, and under "methods" those of each."""
    from cas_lstm_plugins.analysis.lm_metrics import perplexity_figures

    first = folders[0]
    unit, (split, _, lines, _) = first.manifest["unit"], _lines(first, request)
    model = load_language_model(folders, request.device, request.length_limit)
    from cas_lstm_plugins.pipeline.stream_evaluation import StreamEvaluation
    from cas_lstm_plugins.tasks.windows import Corpus

    evaluation = StreamEvaluation(
        [own.decoder for own in model.models],
        options or StreamOptions(),
        characters=unit in ("char", "byte"),
        validation=lambda: model.stream(split_lines(first, "valid", request.data)[1]),
        training=lambda: Corpus(training_folder(first, request.data) / "train").tokens,
        announce=announce,
    )
    tokens, methods = model.stream(lines), {}
    for name, settings, log_probs in evaluation.methods(tokens):
        methods[name] = perplexity_figures(log_probs.double().sum().item(), len(log_probs), unit)
        last = methods[name] | {"method": name, "settings": settings}
    counts = {"unknown": int((tokens == UNK).sum()), "sentences": len(lines)}
    return last | counts | {"state_across_lines": True, "split": split, "methods": methods}


def evaluate_reverse_copy(folders: Sequence[ModelFolder], request: Request) -> Figures:
    split, name, lines, _ = _lines(folders[0], request)
    sources = folders[0].vocabulary.encode([prepare(line, "word") for line in lines])
    models = build_all(folders, request.device, request.length_limit)
    return reverse_copy_evaluation.measure(models, sources, request.decoding.batch_size, name) | {"split": split}
