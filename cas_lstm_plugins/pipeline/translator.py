"""Raw text in, raw text out: what `cas_lstm_plugins.load` returns for a translation model."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cas_lstm_plugins.corpora.splitting import split_line
from cas_lstm_plugins.corpora.subwords import SPECIALS, UNK, Subwords
from cas_lstm_plugins.corpora.text_forms import TextForm
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import Decoding, Scored
from cas_lstm_plugins.pipeline.ensemble import Ensemble, Tokens
from cas_lstm_plugins.pipeline.lines import checked_lines, windows
from cas_lstm_plugins.pipeline.notices import Notices
from cas_lstm_plugins.pipeline.spreading import Spread


class Translator:
    """Results come in the order of the input. The keyword options are the fields of `Decoding`.

    `translate`, `nbest` and `score` are the public interface. The rest serves casctl, and may change.
    """

    def __init__(
        self, ensemble: Ensemble | Spread, subwords: Subwords, form: TextForm, max_length: int, longest_source: int
    ) -> None:
        self._ensemble, self._subwords, self._max_length = ensemble, subwords, max_length
        self._form, self._longest_source = form, longest_source

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each line. A blank line gives a blank line."""
        return [hypotheses[0].text for hypotheses in self.nbest(lines, 1, **options)]

    def nbest(self, lines: Iterable[str], n: int, **options: Any) -> list[list[Scored]]:
        """The `n` best translations of each line, best first. A blank line has just one, which is blank."""
        blocks = self.translate_blocks(windows(checked_lines(lines)), n, Decoding(**options))
        return list(itertools.chain.from_iterable(blocks))

    def score(self, sources: Iterable[str], targets: Iterable[str], **options: Any) -> list[Scored]:
        """How likely each target is as the translation of its source."""
        sources, targets = list(checked_lines(sources)), list(checked_lines(targets))
        if len(sources) != len(targets):
            raise UserError(f"There are {len(sources)} sources but {len(targets)} targets. Give one of each per pair.")
        return list(self.score_pairs(zip(sources, targets, strict=True), Decoding(**options)))

    def translate_blocks(
        self, blocks: Iterable[Sequence[str]], n: int, decoding: Decoding, restored: bool = True
    ) -> Iterator[list[list[Scored]]]:
        """`nbest` for a stream: each block is answered before the next is read.

        Translations that are not `restored` stay in the model's text form.
        """
        beam, most = decoding.beam_for(n), len(self._subwords.pieces) - SPECIALS
        if beam > most:
            raise UserError(f"A beam of {beam} is wider than the vocabulary. Give at most {most}.")
        numbers = itertools.count(1)
        with Notices() as notices:
            for block in itertools.chain.from_iterable(map(windows, blocks)):
                numbered = [(next(numbers), self._form.prepare(line, 0)) for line in block]
                parts = [self._parts(number, line, decoding, notices) for number, line in numbered]
                found = iter(self._search([part for line in parts for part in line], beam, decoding))
                results = []
                for (number, _), line in zip(numbered, parts, strict=True):
                    hypotheses = [next(found) for _ in line]
                    if any(cut for _, cut in hypotheses):
                        notices.warn(number, "reached the output limit", "its translation may be cut short.")
                    results.append(decoding.join([ranked[:n] for ranked, _ in hypotheses]))
                yield [[self._restored(own) for own in ranked] for ranked in results] if restored else results

    def _restored(self, scored: Scored) -> Scored:
        return dataclasses.replace(scored, text=self._form.restore(scored.text))

    def _encode(self, number: int, line: str, notices: Notices) -> Tokens:
        tokens = self._subwords.encode([line])[0]
        if UNK in tokens:
            listing = ", ".join(map(repr, self._subwords.unknown(line)[:10]))
            notices.warn(number, "has characters that the model never saw", f"it reads {listing} as unknown.")
        return tokens

    def _parts(self, number: int, line: str, decoding: Decoding, notices: Notices) -> list[Tokens]:
        tokens = self._encode(number, line, notices)
        limit = min(decoding.max_length or self._max_length, self._ensemble.most_tokens)
        # Well before the limit, a model drops most of a paragraph if it was trained on single sentences.
        if len(tokens) <= min(limit, decoding.max_length or self._longest_source):
            return [tokens] if tokens else []
        parts = split_line(line, self._subwords, limit)
        if len(tokens) > limit:
            kind, usual = "is over the model's length limit", limit
        else:
            kind, usual = "is longer than any training sentence", self._longest_source
        outcome = f"it is split and translated in {len(parts)} parts" if len(parts) > 1 else "words may be left out"
        notices.warn(number, kind, f"{len(tokens)} subwords against {usual}, so {outcome}.")
        return parts

    def _search(self, sources: list[Tokens], beam: int, decoding: Decoding) -> list[tuple[list[Scored], bool]]:
        """Each source's ranked hypotheses, and whether the best one was stopped by the output limit."""
        results = []
        found = self._ensemble.search(sources, beam, decoding.batch_size)
        texts = [[self._subwords.decode(tokens) for tokens, _ in hypotheses] for hypotheses in found]
        most = self._ensemble.most_tokens
        spellings = [
            [
                usual if len(usual) <= most else tokens  # beyond that, it could not be scored
                for usual, (tokens, _) in zip(self._subwords.encode(own), hypotheses, strict=True)
            ]
            for own, hypotheses in zip(texts, found, strict=True)
        ]
        # The search can spell a text with unusual subwords. Those are scored again as `score` would spell them, so
        # that a text has one score wherever it is met.
        unusual = [
            (source, usual)
            for source, hypotheses, own in zip(sources, found, spellings, strict=True)
            for (tokens, _), usual in zip(hypotheses, own, strict=True)
            if tokens != usual
        ]
        rescored = iter(self._ensemble.log_probs(unusual, decoding.batch_size))
        for source, *own in zip(sources, found, texts, spellings, strict=True):
            candidates = [
                (decoding.scored(text, log_prob if tokens == usual else next(rescored), len(usual) + 1), len(tokens))
                for (tokens, log_prob), text, usual in zip(*own, strict=True)
            ]
            candidates.sort(key=lambda candidate: -candidate[0].score)
            results.append(
                ([scored for scored, _ in candidates], candidates[0][1] >= self._ensemble.output_limit(len(source)))
            )
        return results

    def score_pairs(self, pairs: Iterable[tuple[str, str]], decoding: Decoding) -> Iterator[Scored]:
        """`score` for a stream."""
        most = self._ensemble.output_limit(decoding.max_length or self._max_length)
        most = min(max(1024, most), self._ensemble.most_tokens)
        with Notices() as notices:
            for window in windows(enumerate(pairs, 1)):
                encoded = []
                for number, pair in window:
                    source, target = (
                        self._encode(number, self._form.prepare(line, side), notices) for side, line in enumerate(pair)
                    )
                    if (length := max(len(source), len(target))) > most:
                        raise UserError(
                            f"Line {number} has {length} subwords, and at most {most} can be scored. "
                            "Split that pair into sentences."
                        )
                    encoded.append((source, target))
                log_probs = self._ensemble.log_probs(encoded, decoding.batch_size)
                for (_, (_, text)), (_, target), log_prob in zip(window, encoded, log_probs, strict=True):
                    yield decoding.scored(text, log_prob, len(target) + 1)
