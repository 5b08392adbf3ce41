"""A probabilistic grammar's strings given their length: exact probabilities, and exact samples."""

import functools
import graphlib
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cas_lstm_plugins.corpora.grammars import GRAMMARS, Rules
from cas_lstm_plugins.errors import UserError, unknown_choice

Array = np.ndarray[Any, Any]
_Rule = tuple[float, str, str]

# Our grammars spend 0 to 2.8 nats on a symbol. Giving each a weight of 4, which cancels given the length, keeps the
# sums within float64 up to this length.
MAX_LENGTH = 400
_TERMINAL_WEIGHT = 4.0
_EMPTY = ""
_MOST_CELLS = 1 << 19  # for each symbol in one inside pass


def _binarize(rules: Rules) -> dict[str, list[_Rule]]:
    """Rules with exactly two children. A longer tail is a symbol, named by its text; `_EMPTY` fills a shorter one."""
    binary: dict[str, list[_Rule]] = {}

    def split(text: str) -> tuple[str, str]:
        first, _, rest = text.partition(" ")
        if " " in rest:
            binary[rest] = [(1.0, *split(rest))]
        return first, rest

    for symbol, options in rules.items():
        binary[symbol] = [(probability, *split(text)) for probability, text in options]
    return binary


class Language:
    def __init__(self, rules: Rules) -> None:
        self._start, self._rules = next(iter(rules)), _binarize(rules)
        children = {child for options in self._rules.values() for _, *pair in options for child in pair}
        self.alphabet = sorted(children - self._rules.keys() - {_EMPTY})
        nullable = {_EMPTY}
        for _ in self._rules:
            nullable |= {s for s, options in self._rules.items() if any({a, b} <= nullable for _, a, b in options)}
        # Beside an empty sibling, a child spans all that its parent does, and so must be summed first.
        needs = {
            symbol: [child for _, a, b in options for child, other in ((a, b), (b, a)) if other in nullable]
            for symbol, options in self._rules.items()
        }
        self._order = [symbol for symbol in graphlib.TopologicalSorter(needs).static_order() if symbol in self._rules]
        self._totals: Mapping[str, Array] = {self._start: np.zeros(0)}
        self._expansions = functools.cache(self._list_expansions)

    def _totals_up_to(self, length: int) -> Mapping[str, Array]:
        """For each symbol, the summed weight of its strings by length."""
        if length > MAX_LENGTH:
            raise UserError(
                f"Context-free strings can have at most {MAX_LENGTH} symbols, not {length}. Use shorter ones."
            )
        if length >= len(self._totals[self._start]):
            totals = {symbol: np.zeros(length + 2) for symbol in (*self._rules, *self.alphabet, _EMPTY)}
            totals[_EMPTY][0] = 1
            for terminal in self.alphabet:
                totals[terminal][1] = _TERMINAL_WEIGHT
            for n, symbol in itertools.product(range(length + 2), self._order):
                totals[symbol][n] = sum(p * (totals[a][: n + 1] @ totals[b][n::-1]) for p, a, b in self._rules[symbol])
            self._totals = totals
        return self._totals

    def lengths(self, shortest: int, longest: int) -> list[int]:
        """Those from `shortest` to `longest` that have strings."""
        totals = self._totals_up_to(longest)[self._start]
        return [length for length in range(shortest, longest + 1) if totals[length] > 0]

    def _list_expansions(self, symbol: str, length: int) -> tuple[list[tuple[str, str, int]], list[float]]:
        """Each way to expand: the children and the first one's length; and the running sum of their weights."""
        ways = [
            ((a, b, n), weight)
            for p, a, b in self._rules[symbol]
            for n in range(length + 1)
            if (weight := p * self._totals[a][n] * self._totals[b][length - n]) > 0
        ]
        return [way for way, _ in ways], list(itertools.accumulate(float(weight) for _, weight in ways))

    def sample(self, length: int, draw: random.Random) -> str:
        """A string from p(w | its length), for one of `lengths`."""
        self._totals_up_to(length)
        text, pending = [], [(self._start, length)]
        while pending:
            symbol, length = pending.pop()
            if symbol not in self._rules:
                text.append(symbol)
            elif length:
                ways, weights = self._expansions(symbol, length)
                [(first, second, n)] = draw.choices(ways, cum_weights=weights)
                pending += [(second, length - n), (first, n)]
        return "".join(text)

    def _inside(self, strings: Sequence[str]) -> Array:
        """The weight of each of these equally long strings, summed over all its parses."""
        n, totals = len(strings[0]), self._totals
        text = np.array([[ord(character) for character in string] for string in strings]).reshape(len(strings), n).T
        # [span length, position, string], with spans placed by their start and by their end, so that splits are slices.
        starting, ending = ({symbol: np.zeros((n + 2, n + 1, len(strings))) for symbol in totals} for _ in range(2))
        starting[_EMPTY][0] = ending[_EMPTY][0] = 1
        for terminal in self.alphabet:
            starting[terminal][1, :n] = ending[terminal][1, 1:] = _TERMINAL_WEIGHT * (text == ord(terminal))
        for length, symbol in itertools.product(range(n + 1), self._order):
            spans = starting[symbol][length, : n + 1 - length]
            for p, a, b in self._rules[symbol]:
                splits = np.flatnonzero((totals[a][: length + 1] > 0) & (totals[b][length::-1] > 0))
                if len(splits):
                    low, high = splits[0], splits[-1]
                    left = starting[a][low : high + 1, : n + 1 - length]
                    right = ending[b][length - high : length - low + 1, length:][::-1]
                    spans += p * np.einsum("kis,kis->is", left, right)
            ending[symbol][length, length:] = spans
        return starting[self._start][n, 0]

    def log_probs(self, strings: Sequence[str]) -> list[float]:
        """log p(w | its length) of each string; minus infinity if it is not in the language."""
        totals = self._totals_up_to(max(map(len, strings), default=0))[self._start]
        by_length = defaultdict(list)
        for string in set(strings):
            by_length[len(string)].append(string)
        found = {}
        for length, group in by_length.items():
            size = max(1, _MOST_CELLS // (length + 1) ** 2)
            for batch in (group[start : start + size] for start in range(0, len(group), size)):
                for string, weight in zip(batch, self._inside(batch), strict=True):
                    found[string] = math.log(weight) - math.log(totals[length]) if weight > 0 else -math.inf
        return [found[string] for string in strings]


@functools.cache
def find_language(name: str) -> Language:
    if name not in GRAMMARS:
        raise unknown_choice("context-free task", name, GRAMMARS)
    return Language(GRAMMARS[name])
