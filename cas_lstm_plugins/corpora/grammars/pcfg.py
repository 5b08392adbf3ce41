"""What a probabilistic context-free grammar is, and the five of the stack attention paper."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from cas_lstm_plugins.errors import unknown_choice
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


# The paper's grammars. A rule is a probability and a right-hand side, with spaces between its symbols. Symbols with no
# rules are terminals, and the first symbol is the start.

Rules = Mapping[str, Sequence[tuple[float, str]]]

_MIRROR = [(30 / 61, "0 S 0"), (30 / 61, "1 S 1")]

# The authors' samplers lose the unary rules of their start symbol, so that, for one, a Dyck string has at least two
# top-level groups. The START rules give that same distribution.
GRAMMARS: Mapping[str, Rules] = {
    "marked-reversal": {"S": [*_MIRROR, (1 / 61, "#")]},
    "unmarked-reversal": {"S": [*_MIRROR, (1 / 61, "")]},
    "padded-reversal": {
        "START": [(1 / 2, "0 S 0"), (1 / 2, "1 S 1")],
        "S": [*_MIRROR, (1 / 122, "T0"), (1 / 122, "T1")],
        "T0": [(30 / 31, "0 T0"), (1 / 31, "")],
        "T1": [(30 / 31, "1 T1"), (1 / 31, "")],
    },
    "dyck": {
        "START": [(1, "S T")],
        "S": [(1 / 2, "S T"), (1 / 2, "T")],
        "T": [(39 / 80, "( S )"), (39 / 80, "[ S ]"), (1 / 80, "( )"), (1 / 80, "[ ]")],
    },
    "hardest-cfl": {
        "START": [(1, "R $ Q S L ;")],
        "L": [(1, "L' , U")],
        "R": [(1, "U , R'")],
        "L'": [(1 / 3, ", V L'"), (2 / 3, "")],
        "R'": [(1 / 3, "R' V ,"), (2 / 3, "")],
        "U": [(1 / 3, "W U"), (2 / 3, "")],
        "V": [(1 / 2, "W V"), (1 / 2, "W")],
        "W": [(1 / 5, terminal) for terminal in "()[]$"],
        "Q": [(1 / 4, "L ; R"), (3 / 4, "")],
        "S": [(3 / 5, "S Q T"), (2 / 5, "T")],
        "T": [(3 / 8, "( Q S Q )"), (3 / 8, "[ Q S Q ]"), (1 / 8, "( Q )"), (1 / 8, "[ Q ]")],
    },
}


def built_in_grammar(name: str) -> Grammar:
    if name not in GRAMMARS:
        raise unknown_choice("context-free task", name, GRAMMARS)
    table = GRAMMARS[name]
    rules = []
    for parent, alternatives in table.items():
        for probability, text in alternatives:
            children = tuple(Nonterminal(word) if word in table else word for word in text.split())
            rules.append(Rule(parent=Nonterminal(parent), children=children, probability=Decimal(repr(probability))))
    return Grammar(name=name, start=rules[0].parent, rules=rules)
