# ruff: noqa: RUF001
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins.families.classification.info import ClassificationInfo
from cas_lstm_plugins.records import from_json
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.vocabularies import tokenizers
from cas_lstm_plugins.text.vocabularies.tokenizers import TOKENIZERS, Tokenizer
from cas_lstm_plugins.text.vocabularies.vectors import read_vectors

EMOJI = ["😀", "❤️", "👍🏽", "👩‍👩‍👧", "🇹🇷", "🇬🇷", "#️⃣", "☔"]


@pytest.mark.parametrize("name", ["nltk", "mixed"])
def test_each_emoji_is_a_token(name):
    assert Tokenizer(name)(f"Rain{''.join(EMOJI)}again.😀").split(" ") == ["rain", *EMOJI, "again", ".", "😀"]


@pytest.mark.parametrize("cased", [False, True])
def test_a_stop_is_a_token_only_at_the_end_of_a_sentence(cased):
    expected = "Dr. Li saw St. Louis and İzmir . loved it ."
    text = expected.replace(" .", ".")
    assert Tokenizer(cased=cased)(text) == (expected if cased else fold_case(expected))


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    "forms",
    [
        ("ılık içecek. iyi", "ILIK İÇECEK. İYİ", "Ilık İçecek. İyi", "ILIK IÇECEK. IYI"),
        ("das maß ist groß", "DAS MASS IST GROSS", "DAS MAẞ IST GROẞ"),
        ("ο μάιος είναι ωραίος.", "Ο ΜΑΪΟΣ ΕΙΝΑΙ ΩΡΑΙΟΣ.", "Ο ΜΆΙΟΣ ΕΊΝΑΙ ΩΡΑΊΟΣ."),
    ],
)
def test_case_does_not_part_a_word_from_itself(name, forms):
    assert len(set(map(Tokenizer(name), forms))) == 1
    assert len(set(map(Tokenizer(name, cased=True), forms))) == len(forms)


@given(st.text("aiıİIßẞéǰσςάΐᾳжЙ .", max_size=8))
def test_folding_is_the_same_for_any_case(text):
    assert fold_case(text) == fold_case(text.upper()) == fold_case(text.lower()) == fold_case(fold_case(text))


def test_folding_keeps_the_accents_that_capitals_keep():
    assert fold_case("Schön Ça Й Şu") == "schön ça й şu"


def test_vectors_are_found_for_folded_words(tmp_path):
    (path := tmp_path / "vectors").write_text("Straße 1\nKIRIK 2\nkırık 3\nkirik 4\nκαλός 5\n", encoding="utf-8")
    words = Tokenizer()("straße kırık καλός").split()
    found = read_vectors(path, words, cased=False)
    assert [found[word].item() for word in words] == [1, 3, 5]


def test_a_vocabulary_of_the_first_release_is_read_by_its_own_rules():
    stored = {"labels": ["a", "b"], "sides": 1, "columns": [], "tokenizer": "nltk", "cased": False}
    tokenizer = from_json(ClassificationInfo, stored).make_tokenizer()
    assert tokenizer("Dr. Groß kırık😀") == "dr . groß kırık😀"


def test_plain_sentences_are_cut_as_nltk_cuts_them():
    from nltk.tokenize import NLTKWordTokenizer

    generator = random.Random(0)
    words = ["dog", "Straße", "собака", "12", "a-b", "cannot", "Gonna", "wanna", "tis", "it's", "x_y", "ſ", "-", "--"]
    weights = [12] * 5 + [1] * (len(words) - 5)
    gaps = [" "] * 9 + [", ", ", ", " , ", ",", ". ", "? ", "  ", "-", ",, "]
    ends = ["", ".", " .", "?", " !", ",", ",.", ", .", "..", "?!", ".\n", "\n", " "]
    plain = 0
    for _ in range(3000):
        first, *others = generator.choices(words, weights, k=generator.randint(1, 4))
        sentence = first + "".join(generator.choice(gaps) + word for word in others) + generator.choice(ends)
        plain += bool(tokenizers._PLAIN_SENTENCE.fullmatch(sentence))
        assert tokenizers._words_of(sentence) == NLTKWordTokenizer().tokenize(sentence), sentence
    assert 500 < plain < 2500
