import itertools
import math
import re

import pytest
import torch

from cas_lstm_plugins.analysis.words import WordReader
from cas_lstm_plugins.text.vocabularies.subwords import EOS
from cas_lstm_plugins.text.vocabularies.symbols import ClassedWords
from tests.helpers.untrained_lms import MODELS, TEXT, untrained, vocabulary_of

LINES = ["the dogs see a theory .", "", "runs", " the \t cat,  runs "]
UNITS = ["word", "subword", "char", "byte"]


def next_token(model, tokens):
    with torch.no_grad():
        return model.models[0](torch.tensor([[EOS, *tokens]]))[0, -1].double().softmax(0)


@pytest.mark.parametrize(
    ("name", "unit"),
    [*((name, "subword") for name in MODELS), *(("mogrifier", unit) for unit in UNITS if unit != "subword")],
)
def test_words_and_the_end_sum_to_the_lines_total(build, name, unit):
    model = untrained(build, name, unit)
    starts_a_word = next_token(model, [])[model.reader.word_starts()].sum() if unit == "subword" else 1
    for line, words, tokens in zip(LINES, model.score(LINES, per_word=True), model.score(LINES), strict=True):
        assert words.words == line.split() and words.log_prob == pytest.approx(tokens.log_prob, abs=1e-4)
        expected = sum(tokens.surprisals) + math.log2(starts_a_word)
        assert sum(words.surprisals) + words.end_surprisal == pytest.approx(expected, abs=1e-3)


def test_a_word_has_the_surprisal_of_the_papers_formula(build):
    model = untrained(build, unit="subword")
    vocabulary = vocabulary_of("subword")
    boundary = [n for n, piece in enumerate(vocabulary.pieces) if piece.startswith("▁") or piece == "</s>"]
    context, word = vocabulary.encode(["the dog", "theory"])
    pieces = math.prod(next_token(model, context + word[:n])[token] for n, token in enumerate(word))
    probability = (
        pieces * next_token(model, context + word)[boundary].sum() / next_token(model, context)[boundary].sum()
    )
    [scored] = model.score(["the dog theory runs"], per_word=True)
    assert len(word) > 1 and scored.surprisals[2] == pytest.approx(-math.log2(probability), abs=1e-3)


@pytest.mark.parametrize("unit", ["subword", "char"])
@pytest.mark.parametrize("context", ["", "ab "])
def test_the_probabilities_of_all_short_words_sum_to_at_most_1(build, unit, context):
    model = untrained(build, "mogrifier", unit, text=["a ab b a", "aa b ab"])
    vocabulary = vocabulary_of(unit, ["a ab b a", "aa b ab"])
    with torch.no_grad():  # as after training: little is left for what no text has
        bias = model.models[0].decoder.softmaxes.bias
        bias[[n for n, piece in enumerate(vocabulary.pieces) if piece.startswith("<") and n != EOS]] = -30
    lines = [context + "".join(letters) for length in range(1, 8) for letters in itertools.product("ab", repeat=length)]
    total = sum(2 ** -line.surprisals[-1] for line in model.score(lines, per_word=True))
    assert 0.2 < total <= 1


def test_without_the_correction_a_character_models_words_would_sum_to_more(build):
    model = untrained(build, "mogrifier", "char", text=["a"])
    with torch.no_grad():
        model.models[0].decoder.softmaxes.bias[vocabulary_of("char", ["a"]).pieces.index("a")] = 4
    lines = ["a" * length for length in range(1, 40)]
    assert sum(2 ** -sum(line.surprisals[:-1]) for line in model.score(lines)) > 2
    assert sum(2 ** -line.surprisals[0] for line in model.score(lines, per_word=True)) <= 1


@pytest.mark.parametrize("name", ["mogrifier", "stream rnn"])
def test_context_runs_on_and_an_ensemble_averages(build, name):
    model = untrained(build, name, members=2)
    by_word = model.score(TEXT, per_word=True, continuous=True)
    for words, tokens in zip(by_word, model.score(TEXT, continuous=True), strict=True):
        assert [*words.surprisals, words.end_surprisal] == pytest.approx(tokens.surprisals, abs=1e-5)
    alone = model.score(TEXT, per_word=True)
    assert by_word[0].surprisals == pytest.approx(alone[0].surprisals, abs=1e-4)
    assert by_word[1].surprisals != pytest.approx(alone[1].surprisals, abs=1e-4)


def test_raw_words_reach_the_model_in_its_form(build):
    model = untrained(build)
    [raw] = model.score(["The dogs run."], per_word=True)
    assert raw.unknown == [True, False, True]
    [suited] = model.with_text_form(lowercase=True, split_punctuation=True).score(["The dogs run."], per_word=True)
    [the, dogs, run, stop, _] = model.score(["the dogs run ."])[0].surprisals
    assert suited.words == ["The", "dogs", "run."] and not any(suited.unknown)
    assert suited.surprisals == pytest.approx([the, dogs, run + stop], abs=1e-5)
    [dropped] = model.with_text_form(ptb=True).score(["The -- dogs"], per_word=True)
    assert dropped.surprisals == pytest.approx([the, 0, dogs], abs=1e-5)


def test_a_word_with_a_character_that_training_never_had_is_unknown(build):
    assert untrained(build, unit="subword").score(["dots the; \u00e9"], per_word=True)[0].unknown == [False, True, True]


def test_a_word_that_is_read_as_its_class_is_unknown(build):
    model = untrained(build, vocabulary=ClassedWords.of(["the dog", "the cat"]))
    assert model.score(["the fox"], per_word=True)[0].unknown == [False, True]


def test_words_are_found_when_the_tokeniser_looks_at_context():
    def prepare(line):  # only a line's last stop is a word
        return re.sub(r"\.$", " .", line.replace("n't", " n't"))

    line = "Mr. Li isn't in the U.S. now."
    vocabulary = vocabulary_of("word", [prepare(line)])
    [read] = WordReader(vocabulary, "word", prepare).read([line], ["Line 1"])
    by_word = [" ".join(vocabulary.pieces[token] for token in read.tokens[start:end]) for start, end in read.spans()]
    assert by_word == ["Mr.", "Li", "is n't", "in", "the", "U.S.", "now ."]
    assert not any(read.unknown)
