"""From a model's folder and raw lines to the views that the model has."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cas_lstm_plugins.corpora.subwords import EOS, UNK
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.building import build_all
from cas_lstm_plugins.pipeline.decoding import DEFAULT_BEAM
from cas_lstm_plugins.pipeline.inspection import views
from cas_lstm_plugins.pipeline.inspection.recording import Part, recording
from cas_lstm_plugins.pipeline.inspection.tokens import Line, LineReader
from cas_lstm_plugins.pipeline.inspection.views import View
from cas_lstm_plugins.pipeline.loading import classifier_of
from cas_lstm_plugins.pipeline.model_folder import ModelFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pass:
    """The model's work on one line."""

    source: Line
    written: Line  # what its decoder read
    parts: list[Part]
    attention: torch.Tensor | None


class Inspector:
    """Works on the CPU, a line at a time, each from the zero state."""

    def __init__(self, folder: ModelFolder, most_tokens: int) -> None:
        [model] = build_all([folder], "cpu", None)
        self._model: Any = model
        self._folder, self._task, self._reader = folder, folder.manifest["task"], LineReader(folder, most_tokens)
        self._has_sides = self._task in ("translation", "reverse-copy")

    def _written(self, source: Line, target: str | None) -> Line:
        from cas_lstm_plugins.pipeline.ensemble import Ensemble

        if not self._has_sides:
            return source
        if self._task == "reverse-copy":
            return self._reader.from_tokens(source.tokens[::-1])
        if target is not None:
            return self._reader.from_text(target, 1)
        [hypotheses] = Ensemble([self._model]).search([source.tokens], DEFAULT_BEAM, 1)
        return self._reader.from_tokens(max(hypotheses, key=lambda own: own[1] / (len(own[0]) + 1))[0])

    def _run(self, text: str, target: str | None) -> _Pass | None:
        """None if the text has no token."""
        if not (source := self._reader.from_text(text, 0)).tokens:
            return None
        written, attention = self._written(source, target), None
        ended, previous = torch.tensor([[*source.tokens, EOS]]), torch.tensor([[EOS, *written.tokens]])
        with recording(self._model) as parts:
            if self._task == "classification":
                self._model.sentences(ended[:, :-1])
            elif not self._has_sides:
                self._model(previous)
            elif extra := self._model(ended, torch.tensor([ended.size(1)]), previous)[1]:
                attention = extra["attn"][0][0]
        return _Pass(source, written, parts, attention)

    def _by_token(self, done: _Pass) -> Iterator[View]:
        read = {
            "sentences": done.source.names,
            "encoder": self._ended(done.source),
            "decoder": ["<s>", *done.written.names],
        }
        for part in done.parts:
            # The recurrent stack models do not read the start symbol.
            tokens = read[part.path.partition(".")[0]][-len(part.given) :]
            for view in views.recurrent_views(part.layers, part.backwards):
                yield {"part": part.name(self._has_sides), "tokens": tokens} | view
            for n, actions in enumerate(part.heads, 1):
                name = part.name(self._has_sides, *[f"head {n}"] * (len(part.heads) > 1))
                yield {"part": name, "tokens": tokens} | views.stack_view(actions, tokens)

    def _ended(self, line: Line) -> list[str]:
        return [*line.names, self._reader.name(EOS)]

    def _histograms(self, passes: Iterable[_Pass | None]) -> Iterator[View]:
        totals: dict[str, torch.Tensor] = {}
        lines = 0
        for done in filter(None, passes):
            lines += 1
            for part in done.parts:
                for layer, counts in views.gate_counts(part.layers).items():
                    name = part.name(self._has_sides, f"layer {layer}")
                    totals[name] = totals.get(name, 0) + counts
        for name, counts in totals.items():
            rows = dict(zip(("gate", "range", "distance"), counts.tolist(), strict=True))
            yield {"view": "histograms", "part": name, "lines": lines, "counts": rows}

    def _label(self, text: str) -> View:
        """Of the whole line, as `classify` gives it."""
        [own] = classifier_of(self._folder, [self._model]).classify([text])
        return {"view": "label", "part": "", "label": own.label, "probabilities": own.probabilities}

    def views(self, lines: Sequence[str], targets: Sequence[str | None], shown: int) -> list[View]:
        """Those by token are of line number `shown`, from 0, and the histograms of all lines that have text."""
        if not (done := self._run(lines[shown], targets[shown])):
            raise UserError(f"'{lines[shown]}' has no token to show. Give a line of text.")
        if done.source.was_cut or done.written.was_cut:
            logger.warning("Only the first %d tokens are shown. --max-tokens raises that.", self._reader.most)
        if unknown := done.source.tokens.count(UNK):
            logger.warning(
                "The model reads %d of the tokens as unknown. They are shown with (?), or as <unk>.", unknown
            )
        found = list(self._by_token(done))
        if any(view["view"] == "gates" for view in found):
            others = (self._run(*row) for n, row in enumerate(zip(lines, targets, strict=True)) if n != shown)
            found += self._histograms(itertools.chain([done], others))
        if done.attention is not None:
            sides = {"tokens": self._ended(done.source), "target": self._ended(done.written)}
            found.append({"view": "attention", "part": "", **sides, "weights": done.attention.tolist()})
        if self._task == "classification" and self._folder.manifest["sides"] == 1:
            found.insert(0, self._label(lines[shown]))
        return found
