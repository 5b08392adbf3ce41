"""The words of parse trees in the Penn Treebank's bracketed form."""

import re
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.text import name_of, read_lines
from cas_lstm_plugins.errors import UserError

WSJ_TRAINING_TREES = 39_832  # in sections 2 to 21
_TOKEN = re.compile(r"[()]|[^ \t()]+")
_TRACE = "-NONE-"


def read_leaves(path: Path, encoding: str = "utf-8") -> Iterator[list[str]]:
    """Each tree's words, less traces. A tree may run over several lines."""
    words: list[str] = []
    labels: list[str] = []  # what has come since the last bracket
    depth, opened, leaf = 0, 0, False
    for number, line in enumerate(read_lines(path, encoding), 1):
        for token in _TOKEN.findall(line) if depth or not line.startswith("*x*") else ():  # the copyright notice
            if token == "(" and len(labels) <= leaf:
                depth, opened, labels, leaf = depth + 1, opened if depth else number, [], True
            elif token == ")" and depth and len(labels) == 2 * leaf:
                words += labels[1:] if labels[:1] != [_TRACE] else []
                depth, labels, leaf = depth - 1, [], False
                if not depth:
                    yield words
                    words = []
            elif token not in "()" and leaf and len(labels) < 2:
                labels.append(token)
            else:
                raise UserError(
                    f"{name_of(path)}, line {number}: not a tree such as (S (PRP It) (VBZ rains)). "
                    "Give Penn Treebank trees, with a tag for each word."
                )
    if depth:
        raise UserError(f"{name_of(path)}, line {opened}: this tree is never closed. The file may be cut short.")
