import operator
import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis.suites.syntaxgym import parse_formula

CONDITIONS = ("a", "no-gap_2")
OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "=": lambda a, b: abs(a - b) <= 1e-3 + 1e-5 * abs(b),
    "&": lambda a, b: a and b,
    "|": lambda a, b: a or b,
}


def joined(draw, parts, symbols):
    """Each part is its text and its value. They are combined from left to right, with stray spaces."""
    text, value = parts[0]
    for more_text, more_value in parts[1:]:
        symbol = draw.choice(symbols)
        text += " " * draw.randrange(3) + symbol + " " * draw.randrange(2) + more_text
        value = OPERATIONS[symbol](value, more_value)
    return text, value


def bracketed(draw, part):
    opening, closing = draw.choice(["()", "[]", ("[ ", " ]")])
    return opening + part[0] + closing, part[1]


def term(draw, surprisals, depth):
    condition = draw.choice(CONDITIONS)
    kind = draw.randrange(4 if depth else 3)
    if kind == 0:
        number = draw.choice([0, 2, 0.5, 0.0005])
        return str(number), number
    if kind == 1:
        return f"(*;%{condition}%)", sum(surprisals[condition].values())
    if kind == 2:
        region = draw.choice([1, 12])
        return f"({region};%{condition}%)", surprisals[condition][region]
    return bracketed(draw, total(draw, surprisals, depth - 1))


def total(draw, surprisals, depth):
    return joined(draw, [term(draw, surprisals, depth) for _ in range(draw.randint(1, 3))], "+-")


def claim(draw, surprisals, depth):
    def part():
        if depth and draw.random() < 0.3:
            return bracketed(draw, claim(draw, surprisals, depth - 1))
        return joined(draw, [total(draw, surprisals, depth), total(draw, surprisals, depth)], "<>=")

    return joined(draw, [part() for _ in range(draw.randint(1, 3))], "&|")


def test_a_random_formula_has_the_value_that_it_was_built_with():
    draw = random.Random(0)
    values = []
    for _ in range(300):
        surprisals = {name: {1: float(draw.randrange(3)), 12: float(draw.randrange(3))} for name in CONDITIONS}
        text, value = claim(draw, surprisals, depth=1)
        assert parse_formula(text, "suite").holds(surprisals) == value, text
        values.append(value)
    assert 60 < sum(values) < 240


@pytest.mark.parametrize(
    ("text", "holds", "is_tie"),
    [("1 < 1", False, True), ("1.0009 = 1", True, False), ("1.0011 = 1", False, False), ("2 - 3 > -2", True, False)],
)
def test_strictness_and_tolerance(text, holds, is_tie):
    formula = parse_formula(text, "suite")
    assert (formula.holds({}), formula.has_tie({})) == (holds, is_tie)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').getcwd() > 0", "character 1 should be a region"),
        ("(1;%a%)", "compares nothing"),
        ("[1 > 0)", "character 7 should be ']'"),
        ("1 > 0 0", "character 7 should be end of text"),
        ("1 & 2 > 0", "needs a comparison"),
        ("1 < 2 < 3", "needs a number"),
        ("", "character 1 should be"),
        ("(" * 5000, "nested brackets"),
        ("1" + " + 1" * 200 + " > 0", "more than 150 operators"),
        ("1 + " * 10**6, "more than 10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_formula_is_refused_with_its_cause(text, cause):
    with pytest.raises(UserError, match=r"^my\.json: the formula") as refusal:
        parse_formula(text, "my.json")
    assert cause in str(refusal.value)


PIECES = st.sampled_from([*"()[]+-<>=&|;%* \n1.e", "(1;%a%)", "(*;%b%)", "1e999", "1 > 0", "9" * 5000, "[" * 99, "٣"])


@given(st.lists(PIECES | st.text(max_size=2), max_size=12).map("".join))
def test_any_text_is_a_formula_or_is_refused(text):
    try:
        formula = parse_formula(text, "my.json")
    except UserError as error:
        assert str(error).startswith("my.json: ")
        return
    surprisals = defaultdict(lambda: defaultdict(float))
    assert {formula.holds(surprisals), formula.has_tie(surprisals)} <= {True, False}
