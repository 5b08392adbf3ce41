"""A probabilistic grammar's strings given their length: exact probabilities, and exact samples."""

import bisect
import functools
import math
import random
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cas_lstm_plugins.corpora.grammars.normal_form import normal_form
from cas_lstm_plugins.corpora.grammars.pcfg import MAX_LENGTH, Grammar, built_in_grammar
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies.subwords import tidy

Array = np.ndarray[Any, Any]

_NOTHING = -1  # the second child of a unary rule


class _Rules(NamedTuple):
    """An entry for each rule. Children are given by their numbers."""

    lefts: Array
    rights: Array
    log_weights: Array

    @classmethod
    def of(cls, rows: Sequence[tuple[int, int, float]]) -> "_Rules":
        return cls(
            lefts=np.array([row[0] for row in rows], np.int64),
            rights=np.array([row[1] for row in rows], np.int64),
            log_weights=np.array([row[2] for row in rows], np.float64),
        )


def _stays_a_character(terminal: str) -> bool:
    """Whether a terminal is one character, which tidying a line neither removes nor joins to its neighbour."""
    if len(terminal) > 1 or tidy(terminal) != terminal:
        return False
    is_mark = unicodedata.category(terminal).startswith("M")
    return not is_mark and not "\u1100" <= terminal <= "\u11ff"  # Hangul's letters join into syllables


class Language:
    """The strings of a probabilistic context-free grammar. A string is a line of text, and its length counts tokens.

    Attributes:
        unit: "char" if every terminal is one character, and otherwise "word", with spaces between the tokens.
        alphabet: The tokens, sorted.

    Example:
        >>> language = Language(parse_grammar(["S -> 'a' S 'b' [0.5] | [0.5]"], "the example"))
        >>> language.lengths(1, 4), language.sample(4, random.Random(1)), language.log_probs(["ab", "ba"])
        ([2, 4], 'aabb', [0.0, -inf])
    """

    def __init__(self, grammar: Grammar) -> None:
        form = normal_form(grammar)
        if grammar.start not in form.rules:
            first = next(rule for rule in grammar.rules if rule.parent == grammar.start)
            raise UserError(f"{grammar.locate(first)}: the grammar gives only the empty string. Add a terminal.")
        terminals = {child for rule in grammar.useful_rules() for child in rule.children if isinstance(child, str)}
        self.unit = "char" if all(map(_stays_a_character, terminals)) else "word"
        children = {child for rules in form.rules.values() for rule in rules for child in rule.children}
        self.alphabet = sorted(child for child in children if isinstance(child, str))
        self._has_empty_string = form.has_empty_string

        # Tokens have the lowest numbers, and a unary rule's child has a lower one than its parent.
        numbers = {symbol: number for number, symbol in enumerate([*self.alphabet, *form.rules])}
        self._start = numbers[grammar.start]
        self._rules: dict[int, _Rules] = {}
        self._phrase_rules: dict[int, _Rules] = {}  # without those that yield a single token, which may be thousands
        for symbol, rules in form.rules.items():
            rows = []
            for rule in rules:
                right = numbers[rule.children[1]] if len(rule.children) == 2 else _NOTHING
                rows.append((numbers[rule.children[0]], right, rule.log_weight()))
            self._rules[numbers[symbol]] = _Rules.of(rows)
            phrase_rows = [row for row in rows if row[0] >= len(self.alphabet) or row[1] != _NOTHING]
            self._phrase_rules[numbers[symbol]] = _Rules.of(phrase_rows)

        # [symbol, length]: the log of the summed weight of all its strings. The last row is that of _NOTHING.
        self._totals = np.full((len(numbers) + 1, MAX_LENGTH + 1), -np.inf)
        self._totals[_NOTHING, 0] = 0
        self._totals[: len(self.alphabet), 1] = 0
        self._summed_up_to = 0
        self._expansions = functools.cache(self._list_expansions)

    def tokens(self, string: str) -> Sequence[str]:
        return string.split(" ") if string and self.unit == "word" else string

    def _expansion_weights(self, symbol: int, length: int) -> tuple[_Rules, Array]:
        """A symbol's rules, and the log weight [rules, length] of each if its left child has 1, 2, ... tokens."""
        rules = self._rules[symbol] if length == 1 else self._phrase_rules[symbol]
        left_totals = self._totals[rules.lefts, 1 : length + 1]
        right_totals = self._totals[rules.rights, length - 1 :: -1]
        return rules, rules.log_weights[:, None] + left_totals + right_totals

    def _extend_totals(self, longest: int) -> None:
        """Make `_totals` reach this length."""
        if longest > MAX_LENGTH:
            raise UserError(
                f"Context-free strings can have at most {MAX_LENGTH} symbols, not {longest}. Use shorter ones."
            )
        for length in range(self._summed_up_to + 1, longest + 1):
            for symbol in self._rules:
                _, log_weights = self._expansion_weights(symbol, length)
                largest = log_weights.max(initial=-np.inf)
                if largest > -np.inf:
                    self._totals[symbol, length] = largest + math.log(np.exp(log_weights - largest).sum())
            self._summed_up_to = length

    def lengths(self, shortest: int, longest: int) -> list[int]:
        """The lengths from `shortest` to `longest`, both included, at which the language has strings."""
        self._extend_totals(longest)
        possible = self._totals[self._start] > -np.inf
        possible[0] = self._has_empty_string
        return [length for length in range(shortest, longest + 1) if possible[length]]

    def length_log_weight(self, length: int) -> float:
        """The log of the grammar's probability of giving any string of this length, which is at least 1."""
        self._extend_totals(length)
        return float(self._totals[self._start, length])

    def _list_expansions(self, symbol: int, length: int) -> tuple[Array, list[float]]:
        """Each way for a symbol to yield this many tokens, as left, right and left length, and their running weight."""
        rules, log_weights = self._expansion_weights(symbol, length)
        rows, columns = np.nonzero(log_weights > -np.inf)
        expansions = np.stack([rules.lefts[rows], rules.rights[rows], columns + 1], axis=1)
        return expansions, np.exp(log_weights[rows, columns] - self._totals[symbol, length]).cumsum().tolist()

    def sample(self, length: int, generator: random.Random) -> str:
        """Draw a string from p(w | its length). `length` must be one of `lengths`."""
        self._extend_totals(length)
        tokens = []
        pending = [(self._start, length)] if length else []
        while pending:
            symbol, length = pending.pop()
            if symbol < len(self.alphabet):
                tokens.append(self.alphabet[symbol])
                continue
            expansions, running_weights = self._expansions(symbol, length)
            chosen = bisect.bisect(running_weights, generator.random() * running_weights[-1], hi=len(expansions) - 1)
            left, right, left_length = expansions[chosen].tolist()
            if right != _NOTHING:
                pending.append((right, length - left_length))
            pending.append((left, left_length))
        return (" " if self.unit == "word" else "").join(tokens)

    @functools.cached_property
    def _parser(self) -> "_Parser":
        return _Parser(self.alphabet, self._rules, self._phrase_rules, self._start)

    def log_probs(self, strings: Sequence[str]) -> list[float]:
        """The natural logarithm of p(w | its length) for each string; minus infinity if it is not in the language."""
        log_probs = {"": 0.0 if self._has_empty_string else -math.inf}
        for string in strings:
            if string not in log_probs:
                tokens = self.tokens(string)
                total = self.length_log_weight(len(tokens))
                log_probs[string] = self._parser.log_weight(tokens) - total if total > -math.inf else total
        return [log_probs[string] for string in strings]


class _Parser:
    """Weighs strings. Its chart leaves out the tokens that only a lexicon names, so a lexicon's size costs nothing."""

    def __init__(
        self, alphabet: Sequence[str], rules: dict[int, _Rules], phrase_rules: dict[int, _Rules], start: int
    ) -> None:
        phrases = _Rules(*map(np.concatenate, zip(*phrase_rules.values(), strict=True)))
        symbols = sorted({*rules, *phrases.lefts.tolist(), *phrases.rights.tolist()} - {_NOTHING})
        columns = np.full(len(alphabet) + len(rules) + 1, _NOTHING)
        columns[symbols] = range(len(symbols))
        self._phrases = _Rules(columns[phrases.lefts], columns[phrases.rights], phrases.log_weights)
        counts = [len(phrase_rules[symbol].lefts) if symbol in rules else 0 for symbol in symbols]
        self._offsets = np.cumsum([0, *counts])
        self._start = columns[start]
        self._symbols = len(symbols)

        # For each token, the log weight with which each column yields it directly.
        self._lexicon: dict[str, dict[int, float]] = defaultdict(dict)
        for column, symbol in enumerate(symbols):
            if symbol not in rules:
                self._lexicon[alphabet[symbol]][column] = 0.0
                continue
            for left, right, log_weight in zip(*rules[symbol], strict=True):
                if left < len(alphabet) and right == _NOTHING:
                    entries = self._lexicon[alphabet[left]]
                    entries[column] = np.logaddexp(entries.get(column, -np.inf), log_weight)

    def log_weight(self, tokens: Sequence[str]) -> float:
        """The log of the summed probability of all the parses of at least one token."""
        from cas_lstm_plugins.corpora.grammars.inside_numba import fill_chart  # late: sampling needs no compiler

        size = len(tokens)
        chart = np.empty((size, size + 1, self._symbols))
        for position, token in enumerate(tokens):
            chart[position, position + 1] = -np.inf
            for column, log_weight in self._lexicon.get(token, {}).items():
                chart[position, position + 1, column] = log_weight
        reach = np.empty((4, size + 1, self._symbols), np.int32)
        fill_chart(chart, reach, self._offsets, *self._phrases)
        return float(chart[0, size, self._start])


@functools.cache
def find_language(name: str) -> Language:
    """The language of one of the tasks in `GRAMMARS`."""
    return Language(built_in_grammar(name))
