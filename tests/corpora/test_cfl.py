import itertools
import json
import math
import random
from collections import Counter, defaultdict

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora.grammars.cfl import find_language
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS, MAX_LENGTH

every_task = pytest.mark.parametrize("name", GRAMMARS)
LENGTHS = {"marked-reversal": 7, "unmarked-reversal": 8, "padded-reversal": 7, "dyck": 6, "hardest-cfl": 8}


def enumerate_derivations(rules, length):
    """p(w | length) by expanding the leftmost symbol in every way."""
    shortest = dict.fromkeys(rules, math.inf)

    def least(symbols):
        return sum(shortest.get(symbol, 1) for symbol in symbols)

    for symbol in list(rules) * len(rules):
        shortest[symbol] = min(least(text.split()) for _, text in rules[symbol])
    weights, pending = defaultdict(float), [("", [next(iter(rules))], 1.0)]
    while pending:
        done, rest, weight = pending.pop()
        if not rest and len(done) == length:
            weights[done] += weight
        elif rest and len(done) + least(rest) <= length:
            if rest[0] in rules:
                pending += [(done, text.split() + rest[1:], weight * p) for p, text in rules[rest[0]]]
            else:
                pending.append((done + rest[0], rest[1:], weight))
    return {string: weight / sum(weights.values()) for string, weight in weights.items()}


@every_task
def test_rules_are_distributions(name):
    assert all(sum(p for p, _ in options) == pytest.approx(1) for options in GRAMMARS[name].values())


@every_task
def test_probabilities_equal_the_sum_over_derivations(name):
    language, expected = find_language(name), enumerate_derivations(GRAMMARS[name], LENGTHS[name])
    others = itertools.islice(itertools.product(language.alphabet, repeat=LENGTHS[name]), 5000)
    strings = [*expected, *map("".join, others)]
    assert list(map(math.exp, language.log_probs(strings))) == pytest.approx([expected.get(s, 0) for s in strings])


@every_task
def test_samples_follow_the_probabilities(name):
    expected, draw, size = enumerate_derivations(GRAMMARS[name], LENGTHS[name]), random.Random(0), 20_000
    counts = Counter(find_language(name).sample(LENGTHS[name], draw) for _ in range(size))
    assert counts.keys() <= expected.keys()
    chi_square = sum((counts[string] - size * p) ** 2 / (size * p) for string, p in expected.items())
    assert chi_square < len(expected) + 4 * math.sqrt(2 * len(expected))


def test_the_authors_probabilities(shared):
    tasks = json.loads((shared / "vectors/cfl_logprobs.json").read_text())
    assert tasks.keys() == GRAMMARS.keys()
    for name, cases in tasks.items():
        expected = [-math.inf if log_prob is None else log_prob for _, log_prob in cases]
        assert find_language(name).log_probs([string for string, _ in cases]) == pytest.approx(expected, abs=1e-9)


def test_lengths_and_the_range_of_long_strings():
    assert find_language("marked-reversal").lengths(40, 45) == [41, 43, 45]
    assert find_language("hardest-cfl").lengths(1, 7) == [6, 7]
    assert find_language("unmarked-reversal").log_probs(["0" * MAX_LENGTH]) == pytest.approx([-200 * math.log(2)])
    assert math.isfinite(find_language("hardest-cfl").log_probs(["$" * (MAX_LENGTH - 6) + ",$[],;"])[0])
    with pytest.raises(UserError, match=f"at most {MAX_LENGTH}"):
        find_language("dyck").lengths(2, MAX_LENGTH + 1)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("marked-reversal", "010101100101000#000101001101010"),
        ("unmarked-reversal", "010101100101000000101001101010"),
        ("padded-reversal", "011101100000000000000001101110"),
        ("dyck", "[()][(())[[[()]()]]((([][])))]"),
        ("hardest-cfl", ",$[([]),;,[)[([($)][,)$[,],[[;"),
    ],
)
def test_a_seed_gives_the_string_that_it_gave_in_the_first_release(name, released):
    assert find_language(name).sample(len(released), random.Random(1)) == released
