"""The five context-free tasks of the stack attention paper, as probabilistic grammars.

A rule is a probability and a right-hand side, with spaces between its symbols. Symbols with no rules are terminals,
and the first symbol is the start.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from cas_lstm_plugins.corpora.grammars.pcfg import Grammar, Nonterminal, Rule
from cas_lstm_plugins.errors import unknown_choice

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
