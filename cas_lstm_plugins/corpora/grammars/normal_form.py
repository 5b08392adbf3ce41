"""A grammar rewritten so that every rule has one or two children, none is empty, and unary rules form no cycle.

Every string but the empty one keeps its weight, which is the sum over all its derivations, even infinitely many. The
sums are made in decimals, which hold the user's probabilities exactly and do not underflow.
"""

import decimal
import graphlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from cas_lstm_plugins.corpora.grammars.pcfg import Grammar, Rule, Symbol, by_parent, derivable, finishing_rules
from cas_lstm_plugins.errors import UserError

# Newton's method can meet a double root, as in E -> E E [0.5] | [0.5]. It then needs twice the digits that it gives.
_ARITHMETIC = decimal.Context(prec=100, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
_CONVERGED = Decimal("1e-40")
_ZERO = Decimal(0)
_ONE = Decimal(1)


class Alternative(NamedTuple):
    weight: Decimal
    children: tuple[Hashable, ...]

    def log_weight(self) -> float:
        exponent = self.weight.adjusted()
        return math.log(self.weight.scaleb(-exponent, _ARITHMETIC)) + exponent * math.log(10)


Alternatives = dict[Hashable, list[Alternative]]  # a symbol with no entry is a terminal


@dataclass(frozen=True)
class _Tail:
    """A new symbol, for the children of a long rule after its first."""

    children: tuple[Symbol, ...]


@dataclass(frozen=True)
class _Exit:
    """A new symbol, for the ways in which a member of a unary cycle leaves that cycle."""

    member: Hashable


class _InfiniteSum(Exception):
    def __init__(self, symbols: Sequence[Hashable]) -> None:
        self.symbols = symbols


def _cycles(children: Mapping[Hashable, Iterable[Hashable]]) -> list[list[Hashable]]:
    """The keys in groups that lead to each other, each group after those that it leads to. A group may have one."""
    numbers = {symbol: number for number, symbol in enumerate(children)}
    edges = [(numbers[parent], numbers[child]) for parent in numbers for child in children[parent] if child in numbers]
    if not edges:
        return [[symbol] for symbol in numbers]
    graph = coo_matrix((np.ones(len(edges)), np.array(edges).T), shape=(len(numbers), len(numbers)))
    labels = connected_components(graph, connection="strong")[1].tolist()
    groups = defaultdict(list)
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for symbol, label in zip(numbers, labels, strict=True):
        groups[label].append(symbol)
        sorter.add(label)
    for parent, child in edges:
        if labels[parent] != labels[child]:
            sorter.add(labels[parent], labels[child])
    return [groups[label] for label in sorter.static_order()]


def largest_cycle(rules: Sequence[Rule]) -> int:
    """The most nonterminals that lead to each other without adding a terminal. The sums here are cubic in that."""
    may_be_empty = derivable((rule.parent, rule.children) for rule in rules)
    alone: dict[Hashable, list[Symbol]] = defaultdict(list)  # the children that can be all that a rule yields
    for rule in rules:
        needed = [child for child in rule.children if child not in may_be_empty]
        if len(needed) < 2:
            alone[rule.parent] += needed or rule.children
    return max(map(len, _cycles(alone)), default=0)


def _newton_step(group: Sequence[Hashable], rules: Alternatives, values: Mapping[Hashable, Decimal]) -> list[Decimal]:
    """Solves (I - J) step = f(values) - values for the symbols in `group`, where f sums each one's rules."""
    columns = {symbol: column for column, symbol in enumerate(group)}
    system = np.full((len(group), len(group) + 1), _ZERO, dtype=object)  # the last column is the right side
    for row, symbol in enumerate(group):
        system[row, row] = _ONE
        system[row, -1] = -values[symbol]
        for weight, children in rules[symbol]:
            factors = [values[child] for child in children]
            system[row, -1] += weight * math.prod(factors)
            for position, child in enumerate(children):
                if child in columns:
                    system[row, columns[child]] -= weight * math.prod(factors[:position] + factors[position + 1 :])
    for row in range(len(group)):
        if system[row, row] <= 0:
            raise _InfiniteSum(group)
        system[row] /= system[row, row]
        for other in np.flatnonzero(system[:, row]):
            if other != row:
                system[other, row:] -= system[other, row] * system[row, row:]
    return list(system[:, -1])


def _empty_weights(rules: Sequence[Rule]) -> dict[Hashable, Decimal]:
    """The weight with which each nonterminal yields nothing, for those that can: the least fixed point of its rules."""
    without_terminals = (rule for rule in rules if len(rule.nonterminals()) == len(rule.children))
    empty_rules: Alternatives = {
        parent: [Alternative(rule.probability, rule.children) for rule in group]
        for parent, group in by_parent(finishing_rules(without_terminals)).items()
    }
    values = dict.fromkeys(empty_rules, _ZERO)
    children = {parent: [child for rule in group for child in rule.children] for parent, group in empty_rules.items()}
    for group in _cycles(children):
        converged = False
        while not converged:
            steps = dict(zip(group, _newton_step(group, empty_rules, values), strict=True))
            for symbol, step in steps.items():
                values[symbol] += step
            converged = all(step <= _CONVERGED * values[symbol] for symbol, step in steps.items())
    return values


def _binarized(rules: Sequence[Rule]) -> Alternatives:
    """Rules with at most two children."""
    binary: Alternatives = defaultdict(list)
    for rule in rules:
        parent: Hashable = rule.parent
        weight = rule.probability
        children = rule.tokens()
        while len(children) > 2:
            tail = _Tail(children[1:])
            binary[parent] += [Alternative(weight, (children[0], tail))]
            if tail in binary:  # another rule ends in the same way
                break
            parent = tail
            weight = _ONE
            children = tail.children
        else:
            binary[parent] += [Alternative(weight, children)]
    return dict(binary)


def _without_empty_rules(binary: Alternatives, empty_weights: Mapping[Hashable, Decimal]) -> Alternatives:
    """Where one of two children can be empty, a unary rule for the other takes that weight."""

    def empty_weight(symbol: Hashable) -> Decimal:
        parts = symbol.children if isinstance(symbol, _Tail) else [symbol]
        return math.prod((empty_weights.get(part, _ZERO) for part in parts), start=_ONE)

    def variants(rule: Alternative) -> list[Alternative]:
        if len(rule.children) < 2:
            return [rule] if rule.children else []
        left, right = rule.children
        right_alone = Alternative(rule.weight * empty_weight(left), (right,))
        left_alone = Alternative(rule.weight * empty_weight(right), (left,))
        # In order of the left child's length. Another order would change the strings that a seed gives.
        return [variant for variant in (right_alone, rule, left_alone) if variant.weight]

    rules = {parent: [variant for rule in group for variant in variants(rule)] for parent, group in binary.items()}

    # A symbol that could only be empty now yields nothing at all, so the rules that use it go too.
    needs = ((parent, rules.keys() & rule.children) for parent, group in rules.items() for rule in group)
    barren = rules.keys() - derivable(needs)
    return {
        parent: [rule for rule in group if barren.isdisjoint(rule.children)]
        for parent, group in rules.items()
        if parent not in barren
    }


def _unary_children(rules: Alternatives) -> dict[Hashable, list[Hashable]]:
    return {parent: [rule.children[0] for rule in group if len(rule.children) == 1] for parent, group in rules.items()}


def _break_cycle(cycle: Sequence[Hashable], rules: Alternatives) -> None:
    """Gaussian elimination: each member in turn sums its loops, and the later members then bypass it."""
    members = set(cycle)
    unary: dict[Hashable, dict[Hashable, Decimal]] = {}
    for member in cycle:
        unary[member] = defaultdict(Decimal, {_Exit(member): _ONE})
        rules[_Exit(member)] = []
        for rule in rules[member]:
            if len(rule.children) == 1 and rule.children[0] in members:
                unary[member][rule.children[0]] += rule.weight
            else:
                rules[_Exit(member)].append(rule)
        if not rules[_Exit(member)]:
            del rules[_Exit(member)], unary[member][_Exit(member)]

    # Tails go first. Each has few neighbours, so that few rules are added.
    for member in sorted(cycle, key=lambda symbol: not isinstance(symbol, _Tail)):
        targets = unary.pop(member)
        loop = targets.pop(member, _ZERO)
        if loop >= 1:
            raise _InfiniteSum(cycle)
        rules[member] = [Alternative(weight / (1 - loop), (target,)) for target, weight in targets.items()]
        for later_targets in unary.values():
            if weight_to_member := later_targets.pop(member, _ZERO):
                for weight, [target] in rules[member]:
                    later_targets[target] += weight_to_member * weight


def _without_unary_cycles(rules: Alternatives) -> Alternatives:
    """Also puts each symbol after the children of its unary rules."""
    rules = dict(rules)
    children = _unary_children(rules)
    for group in _cycles(children):
        if len(group) > 1 or group[0] in children[group[0]]:
            _break_cycle(group, rules)
    return {symbol: rules[symbol] for [symbol] in _cycles(_unary_children(rules))}


@dataclass(frozen=True, kw_only=True)
class NormalForm:
    rules: Alternatives  # each symbol comes after the children of its unary rules
    has_empty_string: bool


def normal_form(grammar: Grammar) -> NormalForm:
    """The start symbol stays the same. It has no rules if the empty string is the only one."""
    useful = grammar.useful_rules()
    try:
        with decimal.localcontext(_ARITHMETIC):
            empty_weights = _empty_weights(useful)
            rules = _without_unary_cycles(_without_empty_rules(_binarized(useful), empty_weights))
    except _InfiniteSum as error:
        symbols = set(error.symbols)
        looping = [rule for rule in useful if rule.parent in symbols and not symbols.isdisjoint(rule.children)]
        rule = min(looping, key=lambda rule: len(rule.children) - len(rule.nonterminals()))
        raise UserError(
            f"{grammar.locate(rule)}: {rule.parent.name} can repeat without adding a terminal, and the probabilities "
            "of that have no finite sum. Make those of each symbol's rules sum to exactly 1."
        ) from None
    return NormalForm(rules=rules, has_empty_string=grammar.start in empty_weights)
