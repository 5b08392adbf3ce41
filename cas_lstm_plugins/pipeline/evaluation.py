"""A model's figures on a stored split or on given text."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.segments import read_pairs
from cas_lstm_plugins.corpora.text import STDIN, name_of
from cas_lstm_plugins.corpora.units import prepare, read_lm_lines
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import Decoding
from cas_lstm_plugins.pipeline.loading import load_language_model, load_translator
from cas_lstm_plugins.pipeline.model_folder import ModelFolder
from cas_lstm_plugins.pipeline.splits import split_lines, split_pairs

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
    from cas_lstm_plugins.analysis.translation_metrics import TranslationMetrics

    if request.reference:
        split, pairs = None, list(read_pairs(request.source or STDIN, request.reference, request.encoding))
    elif request.source:
        raise UserError("BLEU needs a reference translation. Name it with --reference.")
    else:
        split, pairs = split_pairs(folders[0], request.split, request.data)
    metrics = TranslationMetrics(folders[0].manifest["languages"][1], tokenize, lowercase)
    sources, references = zip(*pairs, strict=True)
    decoding, translator = request.decoding, load_translator(folders, request.device, request.length_limit)
    hypotheses = translator.translate(sources, **dataclasses.asdict(decoding))
    settings = {"split": split, "beam": decoding.beam_for(1), "length_penalty": decoding.length_penalty}
    return metrics(hypotheses, references) | settings, hypotheses


def evaluate_language_model(folders: Sequence[ModelFolder], request: Request) -> Figures:
    from cas_lstm_plugins.analysis.lm_metrics import LowerBound, perplexity_figures

    unit, cfl = folders[0].manifest["unit"], folders[0].manifest["cfl"]
    if request.source:
        split, name, lines = None, name_of(request.source), list(read_lm_lines(request.source, unit, request.encoding))
    else:
        split, lines, cfl = split_lines(folders[0], request.split, request.data)
        name = f"The '{split}' split"
    if not lines:
        raise UserError(f"{name} is empty. Give one sentence on each line.")
    bound = None
    if cfl:
        bound = LowerBound(cfl["grammar"], [prepare(line, unit) for line in lines], cfl["lengths"].get(split), name)
    model = load_language_model(folders, request.device, request.length_limit)
    blocks = model._score_blocks([lines], request.decoding, warn=False)
    scores = [(line.log_prob, line.tokens, line.unknown) for block in blocks for line in block]
    log_probs, tokens, unknown = zip(*scores, strict=True)
    figures = perplexity_figures(math.fsum(log_probs), sum(tokens), unit)
    figures |= {"unknown": sum(unknown), "sentences": len(lines), "state_across_lines": False, "split": split}
    return figures | (bound.figures(log_probs) if bound else {})
