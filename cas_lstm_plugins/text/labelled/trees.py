"""The Stanford Sentiment Treebank's trees, in which every phrase has a label from 0 to 4."""

import re
from collections.abc import Iterable

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.labelled.example import Example, Labelled
from cas_lstm_plugins.text.trees import leaves_and_nodes, trees_in, unescaped

BINARY_LABELS = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}
_START = re.compile(r"\s*\([0-4] (\([0-4] .*|[^ ()]+\)\s*)")
_LABELS = set("01234")
_MAX_CHARACTERS = 100_000  # each word is stored again for every bracket round it


def is_tree(line: str) -> bool:
    """Whether a line begins as such a tree does."""
    return bool(_START.fullmatch(line))


def phrases(line: str, place: str) -> list[tuple[str, str]]:
    """Each node's text and label, the whole sentence last. `place` is for messages."""
    trees = trees_in(line, place)
    if len(line) > _MAX_CHARACTERS:
        raise UserError(f"{place}: has more than {_MAX_CHARACTERS:,} characters. Put one sentence's tree on each line.")
    words, nodes = leaves_and_nodes(trees[0]) if len(trees) == 1 else ([], [])
    if not nodes or not all(node.label in _LABELS and node.tree for node in nodes):
        raise UserError(f"{place}: not a tree such as (3 (2 It) (4 shines)). Put one whole tree on each line.")
    words = list(map(unescaped, words))
    return [(" ".join(words[node.start : node.end]), node.label) for node in nodes]


def read_trees(lines: Iterable[str], name: str, binary: bool) -> Labelled:
    """An example for each tree. With `binary`, a label becomes negative, positive, or none if it is neutral."""
    examples = []
    rows = []
    for number, line in enumerate(lines, 1):
        rows.append(number)
        if not line.strip():
            continue
        nodes = phrases(line, f"{name}, line {number}")
        if binary:
            nodes = [(text, BINARY_LABELS.get(label, "")) for text, label in nodes]
        sentence, label = nodes.pop()
        examples.append(Example(line=number, texts=(sentence,), label=label, parts=nodes))
    return Labelled(examples, columns=[], rows=rows)
