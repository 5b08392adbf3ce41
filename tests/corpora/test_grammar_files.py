"""A user's own grammar: its notation, its faults, and its distribution against independent sums."""

import contextlib
import itertools
import math
import random
import re
from collections import Counter, defaultdict

import nltk
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora.grammars.cfl import Language, find_language
from cas_lstm_plugins.corpora.grammars.files import parse_grammar, read_grammar_file
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS, MAX_LENGTH, built_in_grammar
from cas_lstm_plugins.families.lm.preprocess_cfl import lengths_in, longer_span, usual_span

ENGLISH = """
S -> NP VP [1.0]
NP -> 'the' N [0.5] | NP PP [0.2] | 'Zoë' [0.3]
VP -> V NP [0.6] | VP PP [0.2] | V [0.2]
PP -> 'with' NP [1.0]
N -> 'dog' [0.7] | 'saw' [0.3]
V -> 'saw' [0.9] | 'ran' [0.1]
"""
HARD = {
    "nested empties": "S -> S S [0.3] | 'a' [0.2] | 'b' S [0.1] | [0.4]",
    "improper": "S -> S S [0.7] | 'a' [0.1] | 'b' 'a' [0.1] | [0.1]",
    "unary cycles": "S -> A [0.5] | S [0.2] | 'a' S [0.3]\nA -> B [1.0]\nB -> S [0.4] | A [0.1] | 'b' [0.3] | A B [.2]",
    "cycle in a long rule": "S -> A S A A [0.4] | 'b' [0.3] | 'b' [0.1] | [0.2]\nA -> 'a' [0.3] | [0.5] | S [0.2]",
    "only empty": "S -> E 'a' E S [0.5] | E 'b' [0.2] | S 'b' [0.3]\nE -> E E [0.6] | [0.4]",
}


def language_of(text):
    return Language(parse_grammar(text.splitlines(), "grammar"))


def sum_derivations(text, longest):
    """The probability of each short string, by summing ever deeper derivations of NLTK's own reading of the text."""
    grammar = nltk.PCFG.fromstring(text)
    strings = {}
    while True:
        deeper = defaultdict(Counter)
        for rule in grammar.productions():
            prefixes = {"": rule.prob()}
            for child in rule.rhs():
                endings = {child: 1} if isinstance(child, str) else strings.get(child, {})
                extended = Counter()
                for (prefix, p), (ending, q) in itertools.product(prefixes.items(), endings.items()):
                    if len(prefix + ending) <= longest:
                        extended[prefix + ending] += p * q
                prefixes = extended
            deeper[rule.lhs()].update(prefixes)
        if all(p < strings.get(s, {}).get(w, 0) * (1 + 1e-12) for s in deeper for w, p in deeper[s].items()):
            return deeper[grammar.start()]
        strings = deeper


def given_length(probabilities, length):
    total = sum(p for string, p in probabilities.items() if len(string) == length)
    return {string: p / total for string, p in probabilities.items() if len(string) == length}


def check_probabilities(text, longest):
    language = language_of(text)
    probabilities = sum_derivations(text, longest)
    assert language.lengths(0, longest) == sorted({len(string) for string in probabilities})
    for length in range(longest + 1):
        expected = given_length(probabilities, length)
        strings = ["".join(letters) for letters in itertools.product("ab", repeat=length)]
        found = [math.exp(log_prob) for log_prob in language.log_probs(strings)]
        assert found == pytest.approx([expected.get(string, 0) for string in strings], rel=1e-8, abs=0), text
    return language, given_length(probabilities, longest)


def check_samples(language, expected, length, size):
    generator = random.Random(0)
    counts = Counter(language.sample(length, generator) for _ in range(size))
    assert counts.keys() <= expected.keys()
    chi_square = sum((counts[string] - size * p) ** 2 / (size * p) for string, p in expected.items())
    assert chi_square < len(expected) + 5 * math.sqrt(2 * len(expected))


@pytest.mark.parametrize("name", HARD)
def test_empty_and_unary_rules_give_the_sum_over_derivations(name):
    language, expected = check_probabilities(HARD[name], 3)
    check_samples(language, expected, 3, 3000)


def random_grammar(generator):
    lines = []
    for parent in "SABC":
        sides = [generator.choices(["S", "A", "B", "C", "'a'", "'b'"], k=generator.choice([0, 1, 1, 2, 2, 3, 5]))]
        sides += [generator.choices("SABC", k=generator.randrange(3)), [generator.choice(["'a'", "'b'", ""])]]
        probabilities = generator.sample([0.19, 0.34, 0.47], 3)
        lines += [f"{parent} -> {' '.join(side)} [{p}]" for side, p in zip(sides, probabilities, strict=True)]
    return "\n".join(["START -> S [0.9] | 'a' [0.1]", *lines])


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.slow)])
def test_random_grammars(seeds):
    for seed in seeds:
        check_probabilities(random_grammar(random.Random(seed)), 3)


def test_ambiguous_sentences_get_the_sum_over_nltks_parses():
    language = language_of(ENGLISH)
    parser = nltk.InsideChartParser(nltk.PCFG.fromstring(ENGLISH))
    generator = random.Random(0)
    parse_counts = []
    for length in language.lengths(1, 10):
        sentence = language.sample(length, generator)
        parses = [tree.prob() for tree in parser.parse(sentence.split())]
        parse_counts.append(len(parses))
        [log_prob] = language.log_probs([sentence])
        assert log_prob + language.length_log_weight(length) == pytest.approx(math.log(sum(parses)))
    assert max(parse_counts) > 1
    assert language.log_probs(["Zoë flew", "ran Zoë", "Zoë", ""]) == [-math.inf] * 4


def test_sums_that_converge_slowly_are_exact():
    # E is empty with probability 1, at a double root, and F rests on that. S loops a million times on average.
    language = language_of(
        "S -> S [0.999999] | 'a' F [0.0000003] | 'b' [0.0000007]\nF -> F F [0.5] | E [0.5]\nE -> E E [0.5] | [0.5]"
    )
    assert language.log_probs(["a", "b"]) == pytest.approx([math.log(0.3), math.log(0.7)], abs=1e-12)
    check_samples(language, {"a": 0.3, "b": 0.7}, 1, 1000)


def test_nothing_underflows():
    words = " | ".join(f"'w{number}' [0.001]" for number in range(1000))
    language = language_of(f"S -> W S [1e-9] | W [0.999999999]\nW -> {words}")
    sentence = language.sample(MAX_LENGTH, random.Random(0))
    assert language.log_probs([sentence]) == pytest.approx([-MAX_LENGTH * math.log(1000)])
    optional = language_of(f"S -> {'A ' * 40} [1.0]\nA -> 'a' [0.9999999999] | [0.0000000001]")
    assert optional.length_log_weight(1) == pytest.approx(math.log(40) + 39 * math.log(1e-10))


@pytest.mark.parametrize("name", GRAMMARS)
def test_a_built_in_task_as_a_file_is_the_same_language(name, tmp_path):
    lines = [re.sub(r"\b([LR])'", r"\1_", line) for line in built_in_grammar(name).lines()]  # NLTK has no primes
    (tmp_path / "task").write_text("\n".join(lines))
    language, built_in = Language(read_grammar_file(tmp_path / "task")), find_language(name)
    strings = [built_in.sample(length, random.Random(1)) for length in built_in.lengths(1, 20)]
    assert [language.sample(length, random.Random(1)) for length in language.lengths(1, 20)] == strings
    assert language.log_probs(strings) == pytest.approx(built_in.log_probs(strings))


def test_the_notation_as_people_write_and_save_it(tmp_path):
    text = """# A comment, with 'a quote.
        N -> "it's" [2.5e-1] | '#' [.25] \\
           | 'New  York' '' [0.25]  # the rest follows
        %start S
        S -> N '|' '[1e-5]' [1.0] | 'never' [0.0]
        N -> 'cafe\u0301' [0.25] \\"""
    (tmp_path / "grammar").write_text(text, encoding="utf-16", newline="\r\n")
    grammar = read_grammar_file(tmp_path / "grammar")
    language = Language(grammar)
    assert language.alphabet == ["#", "New", "York", "[1e-5]", "café", "it's", "|"]
    assert language.log_probs(["café | [1e-5]", "New York | [1e-5]"]) == pytest.approx([-math.log(3), 0])
    stored = nltk.PCFG.fromstring(grammar.lines())
    assert (stored.start().symbol(), len(stored.productions())) == ("S", 6)
    assert parse_grammar(grammar.lines(), "again").lines() == grammar.lines()


@pytest.mark.parametrize(
    ("terminals", "unit"),
    [("'é' '猫'", "char"), ("'a' 'bc'", "word"), ("'a b'", "word"), ("'e' '\u0301'", "word"), ("'a' '▁'", "word")],
)
def test_tokens_are_characters_only_if_they_stay_apart(terminals, unit):
    language = language_of(f"S -> {terminals} [1.0]")
    assert (language.unit, language.lengths(1, 5)) == (unit, [2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "has no rules"),
        (
            "S -> A [1.0]\n\nA = 'a' [1.0]",
            "line 3, rule A = 'a' [1.0]: it needs an arrow with spaces round it before =",
        ),
        ("S -> 'a [1.0]", "line 1, rule S -> 'a [1.0]: it needs a probability such as [0.5] before 'a"),
        ("S -> 'a' [1.5]", "greater than 1"),
        ("S -> 'a' [-0.5] | 'b' [1.0]", "rule S -> 'a' [-0.5]"),
        ("S -> 'a' [1.0] | 'b'", "it needs a probability such as [0.5] at its end"),
        ("S -> 'a' [0.5] 'b' [1.0]", "it needs a | or the end of the line before [1.0]"),
        ("S -> 'a' ' ' [1.0]", "the terminal ' ' is blank"),
        ("%begin S\nS -> 'a' [1.0]", "line 1, rule %begin S: it needs %start, the only directive"),
        ("%start T\nS -> 'a' [1.0]", "%start T names a symbol that has no rules"),
        ("S -> Nuon [1.0]\nNoun -> 'a' [1.0]", "line 1, rule S -> Nuon [1.0]: Nuon has no rules. Did you mean Noun?"),
        ("S -> A [1.0]\nA -> 'a' [0.5]\nA -> 'b' [0.4]", "line 2, rule A -> 'a' [0.5]: the probabilities of all"),
        ("S -> A [1.0]\nA -> 'a' A [1.0]", "line 2, rule A -> 'a' A [1.0]: no derivation from S, A ever ends"),
        ("S -> S S [0.5] | [0.5]", "gives only the empty string"),
        ("S -> 'a' [0.005] | S [1.0]", "rule S -> S [1.0]: S can repeat"),
        ("S -> 'a' E [1.0]\nE -> E E [0.505] | [0.5]", "line 2, rule E -> E E [0.505]: E can repeat"),
    ],
)
def test_a_fault_is_named(text, message, tmp_path):
    (tmp_path / "grammar").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        Language(read_grammar_file(tmp_path / "grammar"))


def chain(size, link):
    return "\n".join(f"S{n} -> {link.format(f'S{(n + 1) % size}')} [0.5] | 'a' [0.5]" for n in range(size))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain(3000, "'b' {}"), "3,000 nonterminals, and the limit is 1,000"),
        (chain(101, "{}"), "101 nonterminals lead to each other"),
        (chain(101, "E {} E") + "\nE -> 'e' [0.5] | [0.5]", "101 nonterminals lead to each other"),
        (chain(200, "'b' " * 60 + "{}"), "too many long rules"),
        (f"S -> '{'b ' * 3000}' [1.0]", "has 3,000 symbols, and the limit is 400"),
    ],
    ids=["symbols", "cycle", "empty", "endings", "rule"],
)
def test_a_grammar_past_a_limit_is_refused(text, message, tmp_path):
    (tmp_path / "grammar").write_text(text)
    with pytest.raises(UserError, match=message):
        Language(read_grammar_file(tmp_path / "grammar"))


def test_a_grammar_at_the_limits_is_read(tmp_path):
    (tmp_path / "grammar").write_text(chain(1000, "'b' {}"))
    assert Language(read_grammar_file(tmp_path / "grammar")).sample(3, random.Random(0)) == "bba"
    (tmp_path / "grammar").write_text(chain(100, "{}"))
    assert Language(read_grammar_file(tmp_path / "grammar")).length_log_weight(1) == pytest.approx(0)


NAMES = st.sampled_from("SAB")
SHARES = st.sampled_from(["1", ".5 .5", "0.505 0.5", "1.0 0", "1 1e-320", "1 1e-999", "0.2 0.3 5e-1", "1 0.01"])
CHILDREN = st.lists(NAMES | st.sampled_from(["'a'", "'b c'", "''", '"\'"', "'\u0301'", "'\ufeff'"]), max_size=4)
NOISE = st.text(max_size=3) | st.sampled_from([*"|[]'\"#%\\\n\t\0", "->", "%start A\n", "[1e999]", "[\u0661]", "\\\n"])


@st.composite
def grammar_texts(draw):
    """A grammar that is likely to be well formed, with a few stretches of it then replaced."""
    text = ""
    for parent in "SAB":
        alternatives = [f"{' '.join(draw(CHILDREN))} [{share}]" for share in draw(SHARES).split()]
        text += f"{parent} -> {' | '.join(alternatives)}\n"
    for start, length, noise in draw(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 3), NOISE), max_size=2)):
        text = text[:start] + noise + text[start + length :]
    return text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(contents=grammar_texts().map(str.encode) | st.binary())
def test_any_file_is_a_grammar_or_a_user_error(contents, tmp_path):
    (tmp_path / "grammar").write_bytes(contents)
    with contextlib.suppress(UserError):
        language = Language(read_grammar_file(tmp_path / "grammar"))
        for length in language.lengths(1, 4):
            assert len(language.tokens(language.sample(length, random.Random(0)))) == length


def test_rules_that_are_never_used_get_a_warning(tmp_path, caplog):
    (tmp_path / "grammar").write_text("S -> 'a' [0.5] | A [0.5]\nA -> 'x' A [1.0]\nB -> 'y' [1.0]")
    assert Language(read_grammar_file(tmp_path / "grammar")).alphabet == ["a"]
    endless, unreached = caplog.messages
    assert "line 2, rule A -> 'x' A" in endless and "line 3, rule B -> 'y'" in unreached


@pytest.mark.parametrize(
    ("text", "training", "test"),
    [
        ("S -> 'a' S 'b' [0.8] | 'a' 'b' [0.2]", (40, 80), (40, 100)),
        ("S -> 'very' S [0.5] | 'good' [0.5]", (1, 7), (1, 8)),  # 1 - 0.5 ** 7 is the first above 0.99
        ("S -> 'a' 'b' [0.999] | 'a' 'b' 'c' [0.001]", (2, 3), (2, 3)),
    ],
)
def test_default_lengths_suit_the_grammar(text, training, test):
    language = language_of(text)
    assert usual_span(language, (40, 80)) == training
    assert longer_span(language, training) == test


def test_lengths_with_no_strings_are_refused_with_those_that_have_some():
    with pytest.raises(UserError, match=r"--lengths 40 80 .*: 1, 3\.$"):
        lengths_in(language_of("S -> 'a' [0.5] | 'a' 'b' 'c' [0.5]"), (40, 80), "--lengths")
