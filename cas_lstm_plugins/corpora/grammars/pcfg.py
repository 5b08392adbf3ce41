"""What a probabilistic context-free grammar is."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from cas_lstm_plugins.text.vocabularies.subwords import tidy

MAX_LENGTH = 400  # a string's probability takes time cubic in its length


class Nonterminal(NamedTuple):
    name: str


Symbol = Nonterminal | str  # a string is a terminal


def _written(symbol: Symbol) -> str:
    if isinstance(symbol, Nonterminal):
        return symbol.name
    return f'"{symbol}"' if "'" in symbol else f"'{symbol}'"


@dataclass(frozen=True, kw_only=True)
class Rule:
    parent: Nonterminal
    children: tuple[Symbol, ...]
    probability: Decimal  # as written, so that 0.1 + 0.2 + 0.7 is exactly 1
    line: int = 0  # of its file

    def __str__(self) -> str:
        """The rule in NLTK's notation."""
        return " ".join([self.parent.name, "->", *map(_written, self.children), f"[{self.probability:f}]"])

    def nonterminals(self) -> list[Nonterminal]:
        return [child for child in self.children if isinstance(child, Nonterminal)]

    def tokens(self) -> tuple[Symbol, ...]:
        """The children, with a terminal of several words as several terminals."""
        tokens: list[Symbol] = []
        for child in self.children:
            if isinstance(child, Nonterminal):
                tokens.append(child)
            else:
                words = (tidy(word, keep_markers=True) for word in child.split(" "))
                tokens += filter(None, words)
        return tuple(tokens)


@dataclass(frozen=True, kw_only=True)
class Grammar:
    name: str  # what messages call it
    start: Nonterminal
    rules: Sequence[Rule]

    def lines(self) -> list[str]:
        """The grammar in NLTK's notation."""
        return [f"%start {self.start.name}", *map(str, self.rules)]

    def locate(self, rule: Rule) -> str:
        """The start of a message about this rule."""
        return f"{self.name}, line {rule.line}, rule {rule!s:.200}"

    def useful_rules(self) -> list[Rule]:
        """The rules that take part in some string of the language."""
        finishing = finishing_rules(self.rules)
        reached = reachable(self.start, finishing)
        return [rule for rule in finishing if rule.parent in reached]


def by_parent(rules: Iterable[Rule]) -> dict[Nonterminal, list[Rule]]:
    groups = defaultdict(list)
    for rule in rules:
        groups[rule.parent].append(rule)
    return dict(groups)


def derivable(rules: Iterable[tuple[Hashable, Iterable[Hashable]]]) -> set[Hashable]:
    """The parents that have a rule whose needs are all such parents too. A rule is its parent and its needs.

    A rule waits for one need at a time, so the time is linear in the size of the rules.
    """
    found: set[Hashable] = set()
    waiting: dict[Hashable, list[tuple[Hashable, Iterator[Hashable]]]] = defaultdict(list)
    pending = [(parent, iter(needs)) for parent, needs in rules]
    while pending:
        parent, needs = pending.pop()
        unmet = next((need for need in needs if need not in found), None)
        if unmet is None:
            found.add(parent)
            pending += waiting.pop(parent, [])
        else:
            waiting[unmet].append((parent, needs))
    return found


def finishing_rules(rules: Iterable[Rule]) -> list[Rule]:
    """Those of the rules from which, using only these rules, a derivation can come to an end."""
    possible = [rule for rule in rules if rule.probability > 0]
    finishing = derivable((rule.parent, rule.nonterminals()) for rule in possible)
    return [rule for rule in possible if finishing.issuperset(rule.nonterminals())]


def reachable(start: Nonterminal, rules: Iterable[Rule]) -> set[Nonterminal]:
    """`start`, and all the nonterminals that it leads to."""
    alternatives = by_parent(rules)
    reached = {start}
    pending = [start]
    while pending:
        for rule in alternatives.get(pending.pop(), ()):
            new = set(rule.nonterminals()) - reached
            reached |= new
            pending += new
    return reached
