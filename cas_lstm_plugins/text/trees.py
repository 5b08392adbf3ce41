"""Trees in the Penn Treebank's bracketed form, which NLTK parses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import regex

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.processes import import_nltk
from cas_lstm_plugins.text.files.reading import name_of, read_lines

if TYPE_CHECKING:
    from nltk import Tree

WSJ_TRAINING_TREES = 39_832  # in sections 2 to 21
MAX_DEPTH = 400  # of brackets; trees are walked by recursion
Span = tuple[int, int]  # the numbers of the words before a constituent's start and before its end

_TRACE = "-NONE-"
_COPYRIGHT_NOTICE = "*x*"
_ID_COLUMN = re.compile(r"^[^()\t]+\t(?=\()")
_STORY_POSITION = re.compile(r"/\d+\.\d+(\.\w+)?$")  # which Natural Stories' aligned trees add to each word
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", "\\/": "/", "\\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))

# The tags of the Penn Treebank, of Universal Dependencies, and of the Chinese, French and German treebanks.
_PUNCTUATION_TAG = re.compile(r"[,.:#]|``|''|-[LR]RB-|HYPH|PUNCT?|PU|PONCT|\$.*")
_PENN_WORD_TAG = re.compile(r"CC|CD|DT|EX|FW|IN|JJ[RS]?|LS|MD|NNP?S?|PDT|POS|PRP\$?|RB[RS]?|RP|SYM|TO|UH|VB[DGNPZ]?")
_FOREIGN_STOP = regex.compile(r"[^\P{Terminal_Punctuation}\p{ASCII}]")  # no tag makes a word of it
_MARKS = regex.compile(r"(?:(?![%&@‰])[\p{P}`])+")  # the excepted ones are read aloud as words


class Node(NamedTuple):
    """A bracket, which holds the leaves from `start` to `end`."""

    label: str
    start: int
    end: int
    tree: Tree


@dataclass(frozen=True, kw_only=True)
class ParseTree:
    """A tree without its traces and labels."""

    line: int  # where it starts in its file
    words: list[str]
    tags: list[str]
    spans: set[Span]

    def bare_words(self) -> list[str]:
        """The words, without their positions if all have one."""
        if all(map(_STORY_POSITION.search, self.words)):
            return [_STORY_POSITION.sub("", word) or word for word in self.words]
        return self.words

    def punctuation(self) -> list[bool]:
        """Which words are punctuation: by their tags, and under tags that we do not know, by their characters."""
        return list(map(_is_punctuation, self.bare_words(), self.tags))


def _is_punctuation(word: str, tag: str) -> bool:
    if _PUNCTUATION_TAG.fullmatch(tag) or word == "$" or _FOREIGN_STOP.fullmatch(word):
        return True
    return not _PENN_WORD_TAG.fullmatch(tag) and bool(_MARKS.fullmatch(unescaped(word)))


def unescaped(text: str) -> str:
    """Without the treebank's stand-ins for brackets and slashes, which ordinary text would not have."""
    return _ESCAPE.sub(lambda found: _ESCAPES[found[0]], text)


def trees_in(text: str, place: str) -> list[Tree]:
    """The trees in a line. There are none if anything else stands there too, or if the brackets do not match."""
    import_nltk()
    from nltk import Tree

    depths = itertools.accumulate((character == "(") - (character == ")") for character in text)
    if text.count("(") > MAX_DEPTH and max(depths) > MAX_DEPTH:
        raise UserError(f"{place}: this tree is more than {MAX_DEPTH} brackets deep. Split its sentence, or remove it.")
    # NLTK's own pattern is faster, but would end a word at a no-break space, and not at a bracket after a backslash.
    symbol = None if text.isprintable() and "\\" not in text else r"[^ \t()]+"
    try:
        trees = Tree.fromstring(f"(line {text})", node_pattern=symbol, leaf_pattern=symbol)
    except ValueError:
        return []
    return list(trees) if all(isinstance(tree, Tree) for tree in trees) else []


def leaves_and_nodes(tree: Tree) -> tuple[list[str], list[Node]]:
    """A tree's leaves, less traces, and its nodes, each after those in it.

    Example:
        `(S (N It) (V rains))` gives `["It", "rains"]`, and nodes that span (0, 1), (1, 2) and (0, 2).
    """
    leaves: list[str] = []
    nodes = []

    def visit(node: Tree) -> None:
        start, label = len(leaves), node.label()
        for child in node:
            if not isinstance(child, str):
                visit(child)
            elif label != _TRACE:
                leaves.append(child)
        nodes.append(Node(label, start, len(leaves), node))

    visit(tree)
    return leaves, nodes


def _not_a_tree(place: str) -> UserError:
    return UserError(
        f"{place}: not a tree such as (S (PRP It) (VBZ rains)). Give Penn Treebank trees, with a label for each "
        "bracket and a tag for each word. X will do for any of them."
    )


def _parse_tree(tree: Tree, line: int, place: str) -> ParseTree:
    words, nodes = leaves_and_nodes(tree)
    tags = []
    for node in nodes:
        has_word = str in map(type, node.tree)
        if not node.tree or (has_word and len(node.tree) > 1):
            raise _not_a_tree(place)
        if has_word and node.label != _TRACE:
            tags.append(node.label)
    # In ((the dog) (runs fast)), words would pass for tags. A treebank's bare brackets have only capitals in them.
    has_bare_bracket = any(not node.label and len(node.tree) > 1 for node in nodes)
    if has_bare_bracket and not all(node.label.isascii() and node.label == node.label.upper() for node in nodes):
        raise _not_a_tree(place)
    return ParseTree(line=line, words=words, tags=tags, spans={(node.start, node.end) for node in nodes})


def read_trees(path: Path, encoding: str = "utf-8") -> Iterator[ParseTree]:
    """A file's trees. One may run over several lines, or follow an id and a tab."""
    lines: list[str] = []
    open_brackets = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not lines:
            if not line.strip() or line.startswith(_COPYRIGHT_NOTICE):
                continue
            line = _ID_COLUMN.sub("", line)
            first, place = number, f"{name_of(path)}, line {number}"
        lines.append(line)
        open_brackets += line.count("(") - line.count(")")
        if open_brackets <= 0:
            if not (trees := trees_in(" ".join(lines), place)):
                raise _not_a_tree(place)
            yield from (_parse_tree(tree, first, place) for tree in trees)
            lines = []
    if lines:
        raise UserError(f"{place}: this tree is never closed. A bracket is missing, or the file is cut short.")


def read_leaves(path: Path, encoding: str = "utf-8") -> Iterator[list[str]]:
    """Each tree's words, less traces."""
    return (tree.words for tree in read_trees(path, encoding))
