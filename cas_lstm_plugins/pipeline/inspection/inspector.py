"""From a model's folder and raw lines to the views that the model has."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cas_lstm_plugins.corpora.subwords import EOS, UNK
from cas_lstm_plugins.corpora.symbols import Symbols, cut
from cas_lstm_plugins.corpora.text_forms import text_form
from cas_lstm_plugins.corpora.units import prepare
from cas_lstm_plugins.corpora.words import Tokenizer
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.nn.tracing import trace
from cas_lstm_plugins.pipeline.decoding import DEFAULT_BEAM
from cas_lstm_plugins.pipeline.inspection import views
from cas_lstm_plugins.pipeline.inspection.recording import Part, recording
from cas_lstm_plugins.pipeline.inspection.views import View
from cas_lstm_plugins.pipeline.loading import build_all
from cas_lstm_plugins.pipeline.model_folder import ModelFolder

logger = logging.getLogger(__name__)

Tokens = list[int]


class Inspector:
    """Works on the CPU, a line at a time, each from the zero state."""

    def __init__(self, folder: ModelFolder, most_tokens: int) -> None:
        [model] = build_all([folder], "cpu", None)
        self._model: Any = model
        self._folder, self._task = folder, folder.manifest["task"]
        self._has_sides = self._task in ("translation", "reverse-copy")
        self._most = min(most_tokens, folder.config.get("length_limit", most_tokens + 1) - 1)
        self._cut_lines = 0

    def _prepare(self, line: str, side: int) -> str:
        manifest = self._folder.manifest
        if self._task == "translation":
            return text_form(manifest.get("text_form"), manifest["languages"]).prepare(line, side)
        if self._task == "classification":
            return Tokenizer(manifest["tokenizer"], manifest["cased"])(line)
        return prepare(line, manifest["unit"])

    def _encode(self, line: str, side: int) -> Tokens:
        return self._folder.vocabulary.encode([self._prepare(line, side)])[0]

    def _cut(self, tokens: Tokens) -> Tokens:
        self._cut_lines += len(tokens) > self._most
        return tokens[: self._most]

    def _target(self, source: Tokens, given: str | None) -> Tokens:
        from cas_lstm_plugins.pipeline.ensemble import Ensemble

        if self._task == "reverse-copy":
            return source[::-1]
        if given is not None:
            return self._cut(self._encode(given, 1))
        [hypotheses] = Ensemble([self._model]).search([source], DEFAULT_BEAM, 1)
        return self._cut(max(hypotheses, key=lambda own: own[1] / (len(own[0]) + 1))[0])

    def _names(self, tokens: Tokens) -> list[str]:
        vocabulary, is_byte = self._folder.vocabulary, self._folder.manifest.get("unit") == "byte"
        names = [vocabulary.pieces[token] for token in tokens]
        return [chr(int(own[1:-1], 16)) if is_byte and "<0x21>" <= own <= "<0x7E>" else own for own in names]

    def _own_names(self, line: str, tokens: Tokens) -> list[str]:
        """`_names` for a line's own tokens, with what an unknown one stands for."""
        names, vocabulary = self._names(tokens), self._folder.vocabulary
        if not isinstance(vocabulary, Symbols):
            return names
        written = zip(names, tokens, cut(self._prepare(line, 0), vocabulary.unit), strict=False)
        return [f"{own} (?)" if token == UNK and own != name else name for name, token, own in written]

    def _run(self, line: str, target: str | None) -> tuple[list[tuple[Part, list[str]]], list[View]]:
        """Each part with the tokens that it read, and the attention if there is any."""
        if not (tokens := self._cut(self._encode(line, 0))):
            raise UserError(f"'{line}' has no token to show. Give a line of text.")
        written = self._target(tokens, target) if self._has_sides else tokens
        source, previous = torch.tensor([[*tokens, EOS]]), torch.tensor([[EOS, *written]])
        names = self._own_names(line, tokens)
        read = {"sentences": names, "encoder": [*names, *self._names([EOS])]}
        read["decoder"], extra = ["<s>", *(self._names(written) if self._has_sides else names)], None
        with recording(self._model) as parts:
            if self._task == "classification":
                self._model.sentences(source[:, :-1])
            elif self._has_sides:
                extra = self._model(source, torch.tensor([source.size(1)]), previous)[1]
            else:
                self._model(previous)
        attention = []
        if extra:
            sides = {"tokens": read["encoder"], "target": self._names([*written, EOS])}
            attention.append({"view": "attention", "part": "", **sides, "weights": extra["attn"][0][0].tolist()})
        # The recurrent stack models do not read the start symbol.
        return [(own, read[own.path.partition(".")[0]][-sum(map(len, own.pieces)) :]) for own in parts], attention

    def _views(self, part: Part, tokens: list[str]) -> Iterator[View]:
        given = torch.cat(part.pieces)
        if part.states:
            for view in views.recurrent_views(trace(part.module, given, part.states), part.backwards):
                yield {"part": part.name(self._has_sides), "tokens": tokens} | view
            return
        heads = given.unflatten(1, (-1, *part.module.action_shape)).unbind(1)
        for n, actions in enumerate(heads, 1):
            name = part.name(self._has_sides, *[f"head {n}"] * (len(heads) > 1))
            yield {"part": name, "tokens": tokens} | views.stack_view(actions, tokens)

    def _histograms(self, lines: Sequence[str], targets: Sequence[str | None]) -> Iterator[View]:
        totals: dict[str, torch.Tensor] = {}
        for line, target in zip(lines, targets, strict=True):
            for part, _ in self._run(line, target)[0]:
                layers = trace(part.module, torch.cat(part.pieces), part.states) if part.states else []
                for layer, counts in views.gate_counts(layers).items():
                    name = part.name(self._has_sides, f"layer {layer}")
                    totals[name] = totals.get(name, 0) + counts
        for name, counts in totals.items():
            rows = dict(zip(("gate", "range", "distance"), counts.tolist(), strict=True))
            yield {"view": "histograms", "part": name, "lines": len(lines), "counts": rows}

    def views(self, lines: Sequence[str], targets: Sequence[str | None], shown: int) -> list[View]:
        """Those by token are of line number `shown`, from 0, and the histograms of all lines that have text."""
        parts, attention = self._run(lines[shown], targets[shown])
        if self._cut_lines:
            logger.warning("Only the first %d tokens are shown. --max-tokens raises that.", self._most)
        if unknown := self._encode(lines[shown], 0)[: self._most].count(UNK):
            logger.warning(
                "The model reads %d of the tokens as unknown. They are shown with (?), or as <unk>.", unknown
            )
        found = [view for part, tokens in parts for view in self._views(part, tokens)]
        if any(view["view"] == "gates" for view in found):
            filled = [(line, target) for line, target in zip(lines, targets, strict=True) if self._encode(line, 0)]
            found += self._histograms(*zip(*filled, strict=True))
        return found + attention
