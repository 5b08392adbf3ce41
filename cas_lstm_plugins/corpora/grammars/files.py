"""Reading and checking a grammar in NLTK's notation for PCFGs."""

from __future__ import annotations

import difflib
import functools
import logging
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from cas_lstm_plugins.corpora.grammars.pcfg import (
    MAX_LENGTH,
    Grammar,
    Nonterminal,
    Rule,
    Symbol,
    by_parent,
    finishing_rules,
    reachable,
)
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import name_of, read_lines
from cas_lstm_plugins.text.vocabularies.subwords import tidy

if TYPE_CHECKING:
    from pyparsing import ParserElement, ParseResults

logger = logging.getLogger(__name__)

_EXAMPLE = "S -> 'a' S 'b' [0.8] | 'a' 'b' [0.2]"
_TOLERANCE = Decimal("0.01")  # NLTK's, for the sum of a symbol's probabilities
_QUOTED = r"""'[^']*'|"[^"]*\""""
_COMMENT = re.compile(rf"({_QUOTED})|#.*")
_SHOWN = 200  # characters of a faulty line
_MOST_NONTERMINALS = 1000
_MOST_ENDINGS = 10_000
_LARGEST_CYCLE = 100


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each rule or directive with no comments and on one line, and the number of the line on which it starts."""
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        text = _COMMENT.sub(r"\1", line).strip()
        parts.append(text.removesuffix("\\"))
        if text.endswith("\\"):
            continue
        if statement := " ".join(parts).strip():
            yield number - len(parts) + 1, statement
        parts = []


@functools.cache
def _notation() -> ParserElement:
    """Reads one statement: a directive as its symbol alone, and a rule as its symbol and then its alternatives."""
    import pyparsing as pp  # late: only a user's grammar needs it

    name = pp.Regex(r"[\w/][\w/^<>-]*").set_name("a symbol").set_parse_action(lambda found: Nonterminal(found[0]))
    terminal = pp.Regex(_QUOTED).set_parse_action(lambda found: [found[0][1:-1]])
    probability = pp.Regex(r"\[(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\]").set_name("a probability such as [0.5]")
    probability.set_parse_action(lambda found: float(found[0][1:-1]))
    children = pp.ZeroOrMore(terminal | name)
    alternative = pp.Group(children - probability("probability") + children)  # after `-`, a failure is final
    end = pp.StringEnd().set_name("a | or the end of the line")
    rule = name + pp.Suppress("->").set_name("an arrow with spaces round it") - pp.DelimitedList(alternative, "|") - end
    directive = pp.Suppress("%") - pp.Suppress("start").set_name("%start, the only directive") - name - pp.StringEnd()
    return (directive | rule).parse_with_tabs()


def _fault(place: str, statement: str, cause: str) -> UserError:
    shown = statement if len(statement) <= _SHOWN else statement[:_SHOWN] + "..."
    return UserError(f"{place}, rule {shown}: {cause}")


def _parse(statement: str, place: str) -> ParseResults:
    from pyparsing import ParseBaseException

    try:
        return _notation().parse_string(statement)
    except ParseBaseException as error:
        rest = statement[error.loc :][:20]
        cause = (
            f"{error.msg.replace('Expected', 'it needs')} {f'before {rest}' if rest else 'at its end'}. Put straight "
            f"quotes round terminals, and a backslash at the end of a line that continues. An example is {_EXAMPLE}"
        )
        raise _fault(place, statement, cause) from None


def _children(alternative: ParseResults, statement: str, place: str) -> Iterator[Symbol]:
    for child in alternative:
        if isinstance(child, Nonterminal):
            yield child
        elif isinstance(child, float):
            if child > 1:
                raise _fault(place, statement, f"the probability {child:g} is greater than 1. Lower it.")
        elif terminal := tidy(child, keep_markers=True):
            yield terminal
        elif child:
            cause = f"the terminal {child!r} is blank, so a model cannot see it. Remove it, or use one such as '_'."
            raise _fault(place, statement, cause)


def parse_grammar(lines: Iterable[str], name: str) -> Grammar:
    """The grammar in these lines, of which only the notation is checked. `name` is for messages."""
    start = None
    rules = []
    for number, statement in _statements(lines):
        place = f"{name}, line {number}"
        symbol, *alternatives = _parse(statement, place)
        if not alternatives:
            start = symbol
        for alternative in alternatives:
            children = tuple(_children(alternative, statement, place))
            probability = Decimal(repr(alternative["probability"]))
            rules.append(Rule(parent=symbol, children=children, probability=probability, line=number))
    if not rules:
        raise UserError(f"{name} has no rules. Write one on each line, such as {_EXAMPLE}")
    return Grammar(name=name, start=start or rules[0].parent, rules=rules)


def _check_size(grammar: Grammar) -> None:
    """Each nonterminal, and each different ending of a long rule, costs time and memory at every length."""
    from cas_lstm_plugins.corpora.grammars.normal_form import largest_cycle  # late: it imports SciPy

    symbols = len(by_parent(grammar.rules))
    if symbols > _MOST_NONTERMINALS:
        raise UserError(
            f"{grammar.name} has {symbols:,} nonterminals, and the limit is {_MOST_NONTERMINALS:,}. Merge some; "
            "a word needs no symbol of its own."
        )
    endings: set[tuple[Symbol, ...]] = set()
    for rule in grammar.rules:
        tokens = rule.tokens()
        if len(tokens) > MAX_LENGTH:
            raise UserError(f"{grammar.locate(rule)}: has {len(tokens):,} symbols, and the limit is {MAX_LENGTH}.")
        endings.update(tokens[start:] for start in range(1, len(tokens) - 1))
        if len(endings) > _MOST_ENDINGS:
            raise UserError(
                f"{grammar.name} has too many long rules: without their first symbols they end in more than "
                f"{_MOST_ENDINGS:,} different ways, which is the limit. Remove the rarest."
            )
    if (cycle := largest_cycle(grammar.rules)) > _LARGEST_CYCLE:
        raise UserError(
            f"In {grammar.name}, {cycle:,} nonterminals lead to each other without adding a terminal, and the limit "
            f"is {_LARGEST_CYCLE}. Remove some unary or empty rules."
        )


def _check_defined(grammar: Grammar) -> None:
    defined = {rule.parent.name for rule in grammar.rules}
    if grammar.start.name not in defined:
        raise UserError(f"{grammar.name}: %start {grammar.start.name} names a symbol that has no rules. Name another.")
    for rule in grammar.rules:
        for child in rule.nonterminals():
            if child.name not in defined:
                nearest = difflib.get_close_matches(child.name, sorted(defined), n=1)
                hint = f" Did you mean {nearest[0]}?" if nearest else ""
                raise UserError(
                    f"{grammar.locate(rule)}: {child.name} has no rules.{hint} "
                    f"Add some, or write '{child.name}' in quotes if it is a terminal."
                )


def _check_sums(grammar: Grammar) -> None:
    for parent, rules in by_parent(grammar.rules).items():
        total = sum((rule.probability for rule in rules), Decimal(0))
        if abs(total - 1) > _TOLERANCE:
            raise UserError(
                f"{grammar.locate(rules[0])}: the probabilities of all the rules for {parent.name} sum to {total}. "
                "Make them sum to 1."
            )


def _check_used(grammar: Grammar) -> None:
    """Refuse a grammar with no strings, and warn of symbols that are in none."""
    first_rules = {parent: rules[0] for parent, rules in by_parent(grammar.rules).items()}
    finishing = {rule.parent for rule in finishing_rules(grammar.rules)}
    reached = reachable(grammar.start, grammar.rules)
    endless = [parent for parent in first_rules if parent in reached and parent not in finishing]
    unreached = [parent for parent in first_rules if parent not in reached]
    if endless:
        names = ", ".join(parent.name for parent in endless[:10])
        fault = f"{grammar.locate(first_rules[endless[-1]])}: no derivation from {names} ever ends"
        if grammar.start in endless:
            raise UserError(f"{fault}, so the grammar has no strings. Add an alternative that ends the recursion.")
        logger.warning("%s, so the rules that lead there are never used.", fault)
    if unreached:
        logger.warning(
            "%s: the start symbol %s does not lead to %s, so those rules are never used. %%start names another start.",
            grammar.locate(first_rules[unreached[0]]),
            grammar.start.name,
            ", ".join(parent.name for parent in unreached[:10]),
        )


def read_grammar_file(path: Path, encoding: str = "utf-8") -> Grammar:
    """A user's grammar. A fault raises `UserError`, which names the line and the rule."""
    grammar = parse_grammar(read_lines(path, encoding), name_of(path))
    _check_size(grammar)
    _check_defined(grammar)
    _check_sums(grammar)
    _check_used(grammar)
    return grammar
