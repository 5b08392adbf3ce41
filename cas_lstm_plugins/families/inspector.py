"""What `casctl inspect` shows: from a model's folder and raw lines to the views that the model has."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from cas_lstm_plugins.analysis import views
from cas_lstm_plugins.analysis.probing import Part, recording
from cas_lstm_plugins.analysis.views import View
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import Runtime, family_of
from cas_lstm_plugins.families.classification.classifier import Classifier
from cas_lstm_plugins.families.classification.info import ClassificationInfo
from cas_lstm_plugins.families.loading import origin_of
from cas_lstm_plugins.models.classifier import SentenceClassifier
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.vocabularies.subwords import EOS, UNK
from cas_lstm_plugins.text.vocabularies.symbols import Symbols, cut

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    """A line as the tokens that a model reads, with the names under which a picture shows them."""

    tokens: list[int]
    names: list[str]
    was_cut: bool


class LineReader:
    def __init__(self, folder: ModelFolder, max_tokens: int) -> None:
        length_limit = folder.config.get("length_limit")  # with the end-of-sentence
        self.max_tokens = min(max_tokens, length_limit - 1) if length_limit else max_tokens
        self._vocabulary = folder.vocabulary
        self._prepare = family_of(folder.manifest).line_preparer(folder.manifest)
        self._is_byte = folder.manifest.unit == "byte"

    def name(self, token: int) -> str:
        piece = self._vocabulary.pieces[token]
        return chr(int(piece[1:-1], 16)) if self._is_byte and "<0x21>" <= piece <= "<0x7E>" else piece

    def from_tokens(self, tokens: list[int]) -> Line:
        kept = tokens[: self.max_tokens]
        return Line(kept, [self.name(token) for token in kept], len(kept) < len(tokens))

    def from_text(self, text: str, side: int, prefix: Sequence[int] = ()) -> Line:
        """Side 0 is the source. An unknown word keeps its spelling, and is marked."""
        prepared = self._prepare(text, side)
        line = self.from_tokens([*prefix, *self._vocabulary.encode([prepared])[0]])
        if not isinstance(self._vocabulary, Symbols):
            return line
        written = zip(line.names, line.tokens, cut(prepared, self._vocabulary.unit), strict=False)
        names = [f"{word} (?)" if token == UNK and word != name else name for name, token, word in written]
        return Line(line.tokens, names, line.was_cut)


@dataclass(frozen=True, kw_only=True)
class _Recording:
    """The model's work on one line."""

    source: Line
    target: Line | None  # None if the model has only one side
    parts: list[Part]
    attention: torch.Tensor | None

    @property
    def decoder_input(self) -> Line:
        return self.target or self.source

    def name_of(self, part: Part, *suffixes: str) -> str:
        return part.name(self.target is not None, *suffixes)


class Inspector:
    """Works on the CPU, a line at a time, each on its own. `prefix` has the tokens of a source's tag."""

    def __init__(
        self, folder: ModelFolder, max_tokens: int, precision: str = "fp32", prefix: Sequence[int] = ()
    ) -> None:
        self._prefix = prefix
        self._origin = origin_of([folder], Runtime("cpu", precision=precision))
        [self._model] = self._origin.runtime.build([folder])
        self._folder = folder
        self._family = family_of(folder.manifest)
        self._reader = LineReader(folder, max_tokens)

    def _target(self, source: Line, given: str | None) -> Line | None:
        if given is not None:
            return self._reader.from_text(given, 1)
        tokens = self._family.output_for(self._model, source.tokens)
        return None if tokens is None else self._reader.from_tokens(tokens)

    def _run(self, source: list[int], target: list[int] | None) -> torch.Tensor | None:
        """Run the model once, so that its layers can be recorded. Returns its attention [target, source], if any."""
        model = self._model
        if isinstance(model, SentenceClassifier):
            model.sentences(torch.tensor([source]))
            return None
        if target is None:
            model(torch.tensor([[EOS, *source]]))
            return None
        encoded = model.encoder(torch.tensor([[*source, EOS]]))
        _, attention = model.decoder.attend(torch.tensor([[EOS, *target]]), encoded)
        return None if attention is None else attention[0]

    def _label_views(self, line: str) -> list[View]:
        """What a classifier of single texts makes of the line."""
        if not isinstance(self._model, SentenceClassifier) or self._folder.manifest.info(ClassificationInfo).sides != 1:
            return []
        [result] = Classifier(self._origin, [self._model]).classify([line])
        return [{"view": "label", "part": "", "label": result.label, "probabilities": result.probabilities}]

    def _record(self, text: str, given_target: str | None) -> _Recording | None:
        """None if the text has no token."""
        source = self._reader.from_text(text, 0, self._prefix)
        if len(source.tokens) <= len(self._prefix):
            return None
        target = self._target(source, given_target)
        with recording(self._model) as parts:
            attention = self._run(source.tokens, target.tokens if target else None)
        return _Recording(source=source, target=target, parts=parts, attention=attention)

    def _with_end(self, line: Line) -> list[str]:
        return [*line.names, self._reader.name(EOS)]

    def _views_by_token(self, recorded: _Recording) -> Iterator[View]:
        tokens_by_module = {
            "sentences": recorded.source.names,
            "encoder": self._with_end(recorded.source),
            "decoder": ["<s>", *recorded.decoder_input.names],
        }
        for part in recorded.parts:
            # The recurrent stack models do not read the start symbol.
            tokens = tokens_by_module[part.path.partition(".")[0]][-part.steps :]
            for view in views.recurrent_views(part.layers, part.backwards):
                yield {"part": recorded.name_of(part), "tokens": tokens} | view
            for head, actions in enumerate(part.heads, 1):
                name = recorded.name_of(part, f"head {head}") if len(part.heads) > 1 else recorded.name_of(part)
                yield {"part": name, "tokens": tokens} | views.stack_view(actions, tokens, part.module.bound)

    def _histograms(self, recordings: Iterable[_Recording | None]) -> Iterator[View]:
        totals: dict[str, torch.Tensor] = {}
        lines = 0
        for recorded in filter(None, recordings):
            lines += 1
            for part in recorded.parts:
                for layer, counts in views.gate_counts(part.layers).items():
                    name = recorded.name_of(part, f"layer {layer}")
                    totals[name] = totals.get(name, 0) + counts
        for name, counts in totals.items():
            rows = dict(zip(("gate", "range", "distance"), counts.tolist(), strict=True))
            yield {"view": "histograms", "part": name, "lines": lines, "counts": rows}

    def _warn(self, recorded: _Recording) -> None:
        if recorded.source.was_cut or recorded.decoder_input.was_cut:
            logger.warning("Only the first %d tokens are shown. --max-tokens raises that.", self._reader.max_tokens)
        if unknown := recorded.source.tokens.count(UNK):
            logger.warning(
                "The model reads %d of the tokens as unknown. They are shown with (?), or as <unk>.", unknown
            )

    def views(self, lines: Sequence[str], targets: Sequence[str | None], shown: int) -> list[View]:
        """Those by token are of line number `shown`, from 0, and the histograms of all lines that have text."""
        recorded = self._record(lines[shown], targets[shown])
        if recorded is None:
            raise UserError(f"'{lines[shown]}' has no token to show. Give a line of text.")
        self._warn(recorded)
        result = [*self._label_views(lines[shown]), *self._views_by_token(recorded)]
        if any(view["view"] == "gates" for view in result):
            others = (self._record(lines[n], targets[n]) for n in range(len(lines)) if n != shown)
            result += self._histograms(itertools.chain([recorded], others))
        if recorded.attention is not None:
            result.append(
                {
                    "view": "attention",
                    "part": "",
                    "tokens": self._with_end(recorded.source),
                    "target": self._with_end(recorded.decoder_input),
                    "weights": recorded.attention.tolist(),
                }
            )
        return result
