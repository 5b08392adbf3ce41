"""The constituents that a stack model's actions mark in each line."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from cas_lstm_plugins.corpora.lines import chunks
from cas_lstm_plugins.corpora.parse_trees import ParseTree, Span, unescaped
from cas_lstm_plugins.corpora.subwords import split_words
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.lm.brackets import ParseMetrics, bracket_f1, bracketed, spans_from_actions
from cas_lstm_plugins.families.lm.scorer import warm_start
from cas_lstm_plugins.inference.batching import map_batches
from cas_lstm_plugins.inference.embedding import choose_stack, probe_lines
from cas_lstm_plugins.inference.words import WordLine, WordReader, warning_of_unknown_words
from cas_lstm_plugins.ops.stack.viterbi import best_run

_SUPERPOSITION_ACTIONS = ("push", "pop", "no-op")
_QUOTES = {"``": '"', "''": '"'}


def _chosen_actions(scores: Tensor, window: int | None) -> list[str]:
    """Logits [n, 3] give the likeliest action at each step, and log-weights [n, Q, G, 2QG + Q] the best run."""
    if scores.dim() == 2:
        return [_SUPERPOSITION_ACTIONS[action] for action in scores.argmax(1).tolist()]
    return [move.action for move in best_run(scores, window)]


class Parser:
    """Reads trees off one stack of a language model: number `head`, from 1, in `layer` or the first that has any."""

    def __init__(
        self, models: Sequence[Any], reader: WordReader, layer: int | None, head: int, batch_size: int
    ) -> None:
        if len(models) > 1:
            raise UserError("A tree comes from one model's stack, so an ensemble has none. Name one model.")
        self._decoder = models[0].decoder
        self._warm_start = warm_start(models)
        self._reader = reader
        self._pieces = frozenset(reader.vocabulary.pieces)
        self._layer = layer
        self._head = head
        self._batch_size = batch_size

    def parse_blocks(self, blocks: Iterable[Iterable[str]]) -> Iterator[list[str]]:
        """The trees of raw lines, as text. Each block is answered before the next is read."""
        for lines in self._reader.read_numbered(itertools.chain.from_iterable(map(chunks, blocks))):
            yield [bracketed(line.words, spans) for line, spans in zip(lines, self._spans(lines), strict=True)]

    def against_gold(self, gold: Sequence[ParseTree], name: str) -> tuple[ParseMetrics, list[str]]:
        """The F1 on the trees of the file `name`, and the model's own. It reads their words with the punctuation."""
        words = [tree.bare_words() for tree in gold]
        places = [f"{name}, line {tree.line}" for tree in gold]
        [lines] = warning_of_unknown_words([self._reader.read(list(map(self._as_text, words)), places)])
        spans = self._spans(lines)
        metrics = dataclasses.replace(bracket_f1(spans, gold), warm_start=self._warm_start)
        return metrics, list(map(bracketed, words, spans))

    def _as_text(self, words: Sequence[str]) -> str:
        """A model that was trained on a treebank's words keeps their escapes. Each must stay one word."""
        known = self._pieces
        plain = (word if word in known else _QUOTES.get(word, unescaped(word)) for word in words)
        return " ".join("_".join(split_words(word)) or "_" for word in plain)

    def _spans(self, lines: Sequence[WordLine]) -> list[set[Span]]:
        lengths = [len(line.tokens) for line in lines]
        return map_batches(lengths, self._batch_size, lambda batch: self._parse_batch([lines[n] for n in batch]))

    def _parse_batch(self, lines: Sequence[WordLine]) -> list[set[Span]]:
        stack = choose_stack(probe_lines(self._decoder, lines), self._layer)
        heads = stack.actions.size(1)
        if not 1 <= self._head <= heads:
            raise UserError(f"The layer has no stack number {self._head}. Give --head from 1 to {heads}.")
        spans = []
        for line, scores in zip(lines, stack.actions[:, self._head - 1].cpu(), strict=True):
            actions = _chosen_actions(scores[: stack.lead + len(line.tokens)], stack.bound)
            ends = [stack.lead + end for end in line.ends]  # a step on the start symbol goes with the first word
            spans.append(spans_from_actions(actions, ends))
        return spans
