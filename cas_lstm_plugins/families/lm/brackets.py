"""Trees as sets of spans: from a stack's actions, to text, and against gold trees."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from cas_lstm_plugins.corpora.parse_trees import ParseTree, Span
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.records import optional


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

    higher_is_better = ("f1", "corpus_f1")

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
