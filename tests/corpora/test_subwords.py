import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.corpora.splitting import split_line
from cas_lstm_plugins.corpora.subwords import ALGORITHMS, SPECIALS, UNK, Subwords, tidy

TEXT = [german for german, _ in itertools.islice(verb_final.sentence_pairs(), 300)]
ODD = ["a <unk> b </s> <s><pad>", "8\u00a01/2 … ½ ﬁ", "日本語。🙂 \u200b\x01\x7f", "#fairseq:overwrite ?!"]


@pytest.fixture(scope="module", params=ALGORITHMS)
def model(request):
    return Subwords.train(TEXT + ODD[:1], set("".join(TEXT + ODD)), 200, request.param)


def test_training_text_comes_back_exactly_and_special_symbols_are_text(model):
    encoded = model.encode(TEXT + ODD)
    assert [model.decode(pieces) for pieces in encoded] == TEXT + ODD
    assert min(map(min, encoded)) >= SPECIALS


def test_unseen_characters_are_known_to_be_unknown(model):
    assert UNK in model.encode(["der Ж Hund"])[0]
    assert model.unknown("der Ж Hund") == ["Ж"]


def test_vocabulary_size_is_lowered_or_refused(caplog):
    characters = set("".join(TEXT))
    assert len(Subwords.train(TEXT, characters, 50_000, "bpe").pieces) < 2000
    assert "lowered from 50000" in caplog.text
    least = len(characters) + SPECIALS
    assert len(Subwords.train(TEXT, characters, least, "bpe").pieces) == least
    with pytest.raises(UserError, match=f"at least {least}"):
        Subwords.train(TEXT, characters, least - 1, "bpe")


def test_tidy():
    assert tidy("\ufeff a\t\r\u2028b\u2581c\u00a0d e\u0301\x85") == "a b c\u00a0d é"


def test_long_lines_are_cut_at_sentence_ends_first(model):
    sentences = [TEXT[0], "Ich sehe z. b. den Hund!", TEXT[1]]
    assert [model.decode(part) for part in split_line(" ".join(sentences), model, 200)] == sentences


@given(
    words=st.lists(st.sampled_from(["der", "Hund.", "Katze", "sieht", "u" * 40]), min_size=1), limit=st.integers(1, 30)
)
def test_splitting_loses_nothing(model, words, limit):
    parts = split_line(" ".join(words), model, limit)
    assert all(0 < len(part) <= limit for part in parts)
    assert model.decode(itertools.chain(*parts)) == " ".join(words)
    if limit >= 16 and "u" * 40 not in words:
        assert " ".join(map(model.decode, parts)) == " ".join(words)
