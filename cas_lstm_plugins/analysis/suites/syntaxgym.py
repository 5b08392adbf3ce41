"""SyntaxGym's suites, and their formulas such as `(5;%ambiguous%) > (5;%plain%)`, which are never run as code."""

import functools
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cas_lstm_plugins.corpora.benchmarks import SYNTAXGYM, SYNTAXGYM_SUITES, Item
from cas_lstm_plugins.errors import UserError

if TYPE_CHECKING:
    from pyparsing import ParserElement, ParseResults

Regions = Mapping[int, str]  # a sentence's parts by number, in order
Surprisals = Mapping[str, Mapping[int, float]]  # in bits, by condition and then by region

UNSCORED = ("fgd-embed3", "fgd-embed4", "nn-nv-rpl")  # the published score leaves these out
_FIRST_FORMULA_ONLY = ("fgd_hierarchy",)  # its second contradicts its first, which alone fits the published figures
_CIRCUITS = {  # Hu et al.'s groups, by the start of a suite's name
    "center_embed": "center_embedding",
    "cleft": "long_distance_dependencies",
    "fgd": "long_distance_dependencies",
    "mvrr": "garden_path_effects",
    "nn-nv": "garden_path_effects",
    "npz": "garden_path_effects",
    "npi": "licensing",
    "reflexive": "licensing",
    "number": "agreement",
    "subordination": "gross_syntactic_state",
}
_ARITHMETIC = "+-"
_COMPARISONS = "<>="
_LOGIC = "&|"
_MOST_CHARACTERS = 10_000  # in a formula, as is the next
_MOST_OPERATORS = 150  # evaluating is recursive


def _is_close(left: float, right: float) -> bool:
    return abs(left - right) <= 1e-3 + 1e-5 * abs(right)


_OPERATIONS: Mapping[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "=": _is_close,
    "&": operator.and_,
    "|": operator.or_,
}


@dataclass(frozen=True)
class Region:
    condition: str
    number: int | None  # None for the sum of all


@dataclass(frozen=True)
class Formula:
    """An operator with its two sides. Its value is a number for + and -, and otherwise true or false."""

    symbol: str
    left: "_Node"
    right: "_Node"

    def regions(self) -> list[Region]:
        """All that it refers to."""
        sides = (side for formula in self.parts() for side in (formula.left, formula.right))
        return [side for side in sides if isinstance(side, Region)]

    def holds(self, surprisals: Surprisals) -> bool:
        return bool(_value(self, surprisals))

    def has_tie(self, surprisals: Surprisals) -> bool:
        """Whether some < or > has equal sides."""
        strict = (formula for formula in self.parts() if formula.symbol in "<>")
        return any(_value(formula.left, surprisals) == _value(formula.right, surprisals) for formula in strict)

    def parts(self) -> Iterator["Formula"]:
        """Itself, and every formula in it."""
        yield self
        for side in (self.left, self.right):
            if isinstance(side, Formula):
                yield from side.parts()


_Node = Formula | Region | float


def _value(node: _Node, surprisals: Surprisals) -> float:
    if isinstance(node, Formula):
        return _OPERATIONS[node.symbol](_value(node.left, surprisals), _value(node.right, surprisals))
    if isinstance(node, Region):
        by_region = surprisals[node.condition]
        return sum(by_region.values()) if node.number is None else by_region[node.number]
    return node


def _is_claim(node: _Node) -> bool:
    return isinstance(node, Formula) and node.symbol not in _ARITHMETIC


def _from_left_to_right(parts: "ParseResults") -> _Node:
    """Operands with operators of one level between them."""
    node = parts[0]
    for symbol, right in zip(parts[1::2], parts[2::2], strict=True):
        joins_claims = symbol in _LOGIC
        if _is_claim(node) != joins_claims or _is_claim(right) != joins_claims:
            raise ValueError(f"'{symbol}' needs {'a comparison' if joins_claims else 'a number'} on each side")
        node = Formula(symbol, node, right)
    return node


@functools.cache
def _grammar() -> "ParserElement":
    """`a - b` is `a + b` with no going back, so time is linear, and a fault is reported where it stands."""
    from pyparsing import Char, Forward, Regex, Suppress

    region = Regex(r"\(\s*(?P<number>\d+|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)")
    region.set_parse_action(lambda found: Region(found.condition, None if found.number == "*" else int(found.number)))
    number = Regex(r"(?:- *)?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
    number.set_parse_action(lambda found: float(found[0].replace(" ", "")))
    formula = Forward()
    bracketed = Suppress("(") - formula - Suppress(")") | Suppress("[") - formula - Suppress("]")
    level = (region | number | bracketed).set_name("a region, a number or a bracket")
    for symbols in (_ARITHMETIC, _COMPARISONS, _LOGIC):  # from the tightest
        level = (level + (Char(symbols) - level)[...]).set_parse_action(_from_left_to_right)
    formula <<= level
    return formula


def parse_formula(text: str, place: str) -> Formula:
    """`place` names the formula's file, for messages.

    Example:
        >>> parse_formula("(1;%bad%) - (1;%good%) > 0", "suite.json").holds({"bad": {1: 9.5}, "good": {1: 4.0}})
        True
    """
    from pyparsing import ParseBaseException

    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it has more than {_MOST_CHARACTERS:,} characters")
        [formula] = _grammar().parse_string(text, parse_all=True)
        if not _is_claim(formula):
            raise ValueError("it compares nothing")
        if len(list(formula.parts())) > _MOST_OPERATORS:
            raise ValueError(f"it has more than {_MOST_OPERATORS} operators")
        return formula
    except ParseBaseException as error:
        cause = f"character {error.loc + 1} should be {error.msg.removeprefix('Expected ')}"
    except RecursionError:
        cause = "it has too many operators or nested brackets"
    except ValueError as error:
        cause = str(error)
    raise UserError(
        f"{place}: the formula {text[:200]!r} cannot be read: {cause}. Write it as in (5;%bad%) > (5;%good%)."
    )


@dataclass(frozen=True, kw_only=True)
class RegionItem(Item):
    """Is right if every formula holds of the surprisals of its sentences' regions."""

    conditions: Mapping[str, Regions]
    formulas: Sequence[Formula]


def _phenomenon(suite: str) -> str:
    if suite not in SYNTAXGYM_SUITES:
        return suite
    return next(circuit for start, circuit in _CIRCUITS.items() if suite.startswith(start))


def _regions(condition: Any, place: str) -> Regions:
    numbered = sorted((int(region["region_number"]), region["content"].strip()) for region in condition["regions"])
    if len(dict(numbered)) < len(numbered):
        raise UserError(f"{place}: two regions of '{condition['condition_name']}' have one number. Renumber them.")
    return dict(numbered)


def _conditions(item: Any, formulas: Sequence[Formula], place: str) -> dict[str, Regions]:
    conditions = {condition["condition_name"]: _regions(condition, place) for condition in item["conditions"]}
    if len(conditions) < len(item["conditions"]):
        raise UserError(f"{place}: two conditions have one name. Rename one.")
    for region in (region for formula in formulas for region in formula.regions()):
        if region.condition not in conditions:
            raise UserError(f"{place}: has no condition '{region.condition}', which a formula names. Add it.")
        if region.number is not None and region.number not in conditions[region.condition]:
            raise UserError(
                f"{place}: '{region.condition}' has no region {region.number}, which a formula names. "
                "Add it, with no content if it is empty."
            )
    return conditions


def _items(suite: Any, name: str, default_name: str) -> Iterator[RegionItem]:
    meta = suite.get("meta", {})
    suite_name = str(meta.get("name") or default_name)
    if meta.get("metric", "sum") != "sum":
        raise UserError(f"{name} has the metric {meta['metric']!r}, but a region's value here is a sum. Make it 'sum'.")
    texts = [entry if isinstance(entry, str) else entry["formula"] for entry in suite["predictions"]]
    if not texts:
        raise UserError(f"{name} has no prediction. Add one, with a formula such as (5;%bad%) > (5;%good%).")
    formulas = [parse_formula(text, name) for text in texts]
    if suite_name in _FIRST_FORMULA_ONLY:
        del formulas[1:]
    for number, item in enumerate(suite["items"], 1):
        place = f"{name}, item {item.get('item_number', number)}"
        yield RegionItem(
            benchmark=SYNTAXGYM,
            suite=suite_name,
            phenomenon=_phenomenon(suite_name),
            place=place,
            conditions=_conditions(item, formulas, place),
            formulas=formulas,
        )


def read_syntaxgym(text: str, name: str, default_name: str) -> list[RegionItem]:
    """The items in the `text` of the file `name`. The suite is called `default_name` unless it names itself."""
    try:
        return list(_items(json.loads(text), name, default_name))
    except UserError:
        raise
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}). Mend that line.") from None
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        fault = f"lacks the key {error}" if isinstance(error, KeyError) else "has a value of the wrong type"
        raise UserError(
            f"{name} {fault}. A SyntaxGym suite has predictions[].formula, and items[].conditions[] with a "
            "condition_name and regions[], each with a region_number and its content."
        ) from None
