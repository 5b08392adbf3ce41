"""The constituents that a stack model's actions mark in each line, as text and against gold trees."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from cas_lstm_plugins.analysis.words import WordLine, WordReader, warning_of_unknown_words
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.records import optional
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.trees import ParseTree, Span, unescaped
from cas_lstm_plugins.text.vocabularies.subwords import EOS, split_words

if TYPE_CHECKING:  # torch comes late, since reading a saved result does not need it
    from torch import Tensor

    from cas_lstm_plugins.analysis.probing import StackTrace
    from cas_lstm_plugins.models.base import DecoderOnly

_SUPERPOSITION_ACTIONS = ("push", "pop", "no-op")
_QUOTES = {"``": '"', "''": '"'}


def spans_from_actions(actions: Sequence[str], ends: Sequence[int]) -> set[Span]:
    """The constituents of several words. A push opens one at its word, and the matching pop closes it after its word.

    Args:
        actions: For each token, "push", "pop", or anything else for neither.
        ends: For each word, the number of tokens up to its end.

    Example:
        >>> spans_from_actions(["push", "pop", "push", "replace"], ends=[1, 2, 3, 4]) == {(0, 2), (2, 4)}
        True
    """
    spans = set()
    open_starts: list[int] = []
    token = 0
    for word, end in enumerate(ends):
        start = word
        for action in actions[token:end]:
            if action == "push":
                open_starts.append(start)
            elif action == "pop" and open_starts:
                opened = open_starts.pop()
                spans.add((opened, word + 1))
                if opened < word:
                    start = word + 1  # this word is taken, and brackets may not cross
        token = end
    spans |= {(start, len(ends)) for start in open_starts}
    return {(start, end) for start, end in spans if end - start > 1}


def _leaf(word: str) -> str:
    """Readers of trees take brackets and any kind of space for syntax, and some a backslash for an escape."""
    text = "_".join(word.replace("(", "-LRB-").replace(")", "-RRB-").split())
    return f"(T {text} )" if text.endswith("\\") else f"(T {text})"


def bracketed(words: Sequence[str], spans: Iterable[Span]) -> str:
    """A tree in the Penn Treebank's form, with X for every constituent and T for every word's tag.

    Example:
        >>> bracketed(["the", "dog", "runs"], {(0, 2)})
        '(X (X (T the) (T dog)) (T runs))'
    """
    if not words:
        return "(X)"
    with_root = {*spans, (0, len(words))}
    opening = Counter(start for start, _ in with_root)
    closing = Counter(end - 1 for _, end in with_root)
    return " ".join("(X " * opening[n] + _leaf(word) + ")" * closing[n] for n, word in enumerate(words))


@dataclass(frozen=True, kw_only=True)
class ParseMetrics(Metrics):
    """Unlabelled bracket F1 in per cent, as Kim, Dyer and Rush (2019) have it.

    Attributes:
        f1: The mean of each sentence's F1.
        corpus_f1: From the counts of all sentences together.
        left_branching_f1: `f1` for trees that always branch to the left.
        right_branching_f1: `f1` for those that branch to the right.
        sentences: How many were scored. Those of one word are not.
    """

    f1: float
    corpus_f1: float
    left_branching_f1: float
    left_branching_corpus_f1: float
    right_branching_f1: float
    right_branching_corpus_f1: float
    sentences: int
    warm_start: bool | None = optional()  # if lines on their own start in the state that follows an end of line

    def reported(self) -> list[str]:
        return ["f1"]

    def signature_of(self, metric: str) -> str:
        left, right = (getattr(self, f"{side}_branching_{metric}") for side in ("left", "right"))
        return f"left-branching {left:.2f}, right-branching {right:.2f}"

    def summary(self, source: str) -> Summary:
        rows = [
            ("Model", self.f1, self.corpus_f1),
            ("Left-branching", self.left_branching_f1, self.left_branching_corpus_f1),
            ("Right-branching", self.right_branching_f1, self.right_branching_corpus_f1),
        ]
        table = Table(["Trees", "Sentence F1", "Corpus F1"], [[name, f"{a:.1f}", f"{b:.1f}"] for name, a, b in rows])
        return [f"{source}: {self.sentences:,} sentences of two words or more, without punctuation", table]


def _scored_spans(spans: Iterable[Span], punctuation: Sequence[bool]) -> tuple[set[Span], int]:
    """The spans that count, over the words that are not punctuation, and the number of those words."""
    before = list(itertools.accumulate((not is_mark for is_mark in punctuation), initial=0))
    length = before[-1]
    moved = ((before[start], before[end]) for start, end in spans)
    return {(start, end) for start, end in moved if 1 < end - start < length}, length


def _f1(pairs: Sequence[tuple[set[Span], set[Span]]]) -> float:
    """From the pooled counts of (predicted, gold) sets."""
    shared = sum(len(predicted & gold) for predicted, gold in pairs)
    total = sum(len(predicted) + len(gold) for predicted, gold in pairs)
    return 100 * 2 * shared / total if total else 100.0


def _sentence_f1(pairs: Sequence[tuple[set[Span], set[Span]]]) -> float:
    return fmean(_f1([pair]) for pair in pairs)


def bracket_f1(predicted: Sequence[set[Span]], gold: Sequence[ParseTree]) -> ParseMetrics:
    """`predicted` has each tree's spans, over all of its words."""
    ours, left, right = [], [], []
    for spans, tree in zip(predicted, gold, strict=True):
        punctuation = tree.punctuation()
        gold_spans, length = _scored_spans(tree.spans, punctuation)
        if length > 1:
            ours.append((_scored_spans(spans, punctuation)[0], gold_spans))
            left.append(({(0, end) for end in range(2, length)}, gold_spans))
            right.append(({(start, length) for start in range(1, length - 1)}, gold_spans))
    if not ours:
        raise UserError("No gold tree has two words or more. Give trees such as (S (PRP It) (VBZ rains)).")
    return ParseMetrics(
        split="gold trees",
        f1=_sentence_f1(ours),
        corpus_f1=_f1(ours),
        left_branching_f1=_sentence_f1(left),
        left_branching_corpus_f1=_f1(left),
        right_branching_f1=_sentence_f1(right),
        right_branching_corpus_f1=_f1(right),
        sentences=len(ours),
    )


def _chosen_actions(scores: Tensor, window: int | None) -> list[str]:
    """Logits [n, 3] give the likeliest action at each step, and log-weights [n, Q, G, 2QG + Q] the best run."""
    from cas_lstm_plugins.ops.stack.viterbi import best_run

    if scores.dim() == 2:
        return [_SUPERPOSITION_ACTIONS[action] for action in scores.argmax(1).tolist()]
    return [move.action for move in best_run(scores, window)]


def _spans_of(line: WordLine, scores: Tensor, stack: StackTrace) -> set[Span]:
    actions = _chosen_actions(scores[: stack.lead + len(line.tokens)], stack.bound)
    ends = [stack.lead + end for end in line.ends]  # a step on the start symbol goes with the first word
    return spans_from_actions(actions, ends)


class Parser:
    """Reads trees off one stack of a language model: number `head`, from 1, in `layer` or the first that has any."""

    def __init__(
        self, models: Sequence[DecoderOnly], reader: WordReader, layer: int | None, head: int, batch_size: int
    ) -> None:
        from cas_lstm_plugins.inference.scoring import warm_start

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
        from cas_lstm_plugins.inference.batching import map_batches

        lengths = [len(line.tokens) for line in lines]
        return map_batches(lengths, self._batch_size, lambda batch: self._parse_batch([lines[n] for n in batch]))

    @functools.cached_property
    def _stack(self) -> tuple[int, StackTrace]:
        """The number of the chosen layer, and its stacks on a blank line."""
        from cas_lstm_plugins.analysis.embedding import choose_stack, probe_lines

        probed = probe_lines(self._decoder, self._reader.read([""], ["A blank line"]))
        stack = choose_stack(probed, self._layer)
        heads = stack.actions.size(1)
        if not 1 <= self._head <= heads:
            raise UserError(f"The layer has no stack number {self._head}. Give --head from 1 to {heads}.")
        return next((number, trace) for number, trace in probed.stacks.items() if trace is stack)

    def _parse_batch(self, lines: Sequence[WordLine]) -> list[set[Span]]:
        from cas_lstm_plugins.analysis.probing import stack_actions
        from cas_lstm_plugins.inference.batching import inference, padded

        number, stack = self._stack
        weight = next(self._decoder.parameters())
        tokens = padded([line.tokens or [EOS] for line in lines], weight.device)
        with inference(weight, tokens.numel()):
            by_line = stack_actions(self._decoder, tokens, number)[:, self._head - 1].cpu()
            return [_spans_of(line, scores, stack) for line, scores in zip(lines, by_line, strict=True)]
