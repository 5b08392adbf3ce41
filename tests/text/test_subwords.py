import io
import itertools
import unicodedata

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.text.sentences.splitting import cut_to_limit
from cas_lstm_plugins.text.vocabularies.subwords import (
    ALGORITHMS,
    BOS,
    BYTE_PIECES,
    DEFAULT_SIZE,
    EOS,
    PAD,
    SPECIALS,
    UNK,
    WORD_START,
    Subwords,
    tidy,
)

TEXT = [german for german, _ in itertools.islice(verb_final.sentence_pairs(), 300)]
ODD = ["a <unk> b </s> <s><pad>", "8\u00a01/2 … ½ ﬁ", "日本語。🙂 \u200b\x01\x7f", "#fairseq:overwrite ?!"]


@pytest.fixture(scope="module", params=ALGORITHMS)
def model(request):
    return Subwords.train(TEXT + ODD[:1], set("".join(TEXT + ODD)), 200, request.param)


def without_bytes(lines):
    """A model file like those of older data folders."""
    model = io.BytesIO()
    numbers = {"bos_id": BOS, "pad_id": PAD, "eos_id": EOS, "unk_id": UNK}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=100, minloglevel=2, **numbers
    )
    return model.getvalue()


def test_training_text_comes_back_exactly_and_special_symbols_are_text(model):
    encoded = model.encode(TEXT + ODD)
    assert [model.decode(pieces) for pieces in encoded] == TEXT + ODD
    assert min(map(min, encoded)) >= SPECIALS


def test_a_line_has_the_same_pieces_word_by_word(model):
    lines = [*TEXT, *ODD, "", "der Ж Hund 12,50\u00a0€"] * 2
    assert list(map(model.encode_by_word, lines)) == model.encode(lines)


def test_unseen_characters_are_spelt_in_bytes(model):
    line = "der Ж Hund 𠮷 កា"
    [pieces] = model.encode([line])
    assert model.has_bytes and UNK not in pieces
    assert model.decode(pieces) == line
    assert model.unknown("der Ж Hund") == ["Ж"]


def test_a_stored_vocabulary_without_bytes_reads_unseen_characters_as_unknown():
    stored = Subwords(without_bytes(TEXT))
    assert not stored.has_bytes
    assert UNK in stored.encode(["der Ж Hund"])[0]
    assert stored.unknown("der Ж Hund") == ["Ж"]


@given(data=st.binary(max_size=12) | st.text(max_size=4).map(str.encode))
@example(data="a\nb\r\x1b\u2028\u2581\x85".encode())
def test_any_bytes_decode_to_one_line_of_valid_text(model, data):
    text = model.decode(model.pieces.index(BYTE_PIECES[value]) for value in data)
    assert len(text.splitlines()) <= 1 and WORD_START not in text
    assert not {unicodedata.category(character) for character in text} & {"Cc", "Cs"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("zero", ["0", "\u0660", "\u0966", "\u0e50", "\uff10"])
def test_every_digit_is_a_piece_by_itself(algorithm, zero):
    digits = str.maketrans({str(digit): chr(ord(zero) + digit) for digit in range(10)})
    lines = [f"room {number} b{number}".translate(digits) for number in range(100, 300)] * 3
    subwords = Subwords.train(lines, set("".join(lines)), 300, algorithm)
    learnt = [piece for piece in subwords.pieces if piece not in BYTE_PIECES]
    assert sorted(piece for piece in learnt if any(map(str.isdecimal, piece))) == sorted(digits.values())


def test_vocabulary_size_is_lowered_or_refused(caplog):
    characters = set("".join(TEXT))
    assert len(Subwords.train(TEXT, characters, 50_000, "bpe").pieces) < 2000
    assert "lowered from 50000" in caplog.text
    least = len(characters) + SPECIALS
    assert len(Subwords.train(TEXT, characters, least, "bpe").pieces) == least + len(BYTE_PIECES)
    with pytest.raises(UserError, match=f"at least {least}"):
        Subwords.train(TEXT, characters, least - 1, "bpe")


def test_bytes_are_part_of_a_large_size_and_the_default_holds_any_alphabet():
    words = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=4)]
    assert len(Subwords.train(words, set("abcdefgh"), 2000, "bpe").pieces) == 2000
    han = {chr(0x4E00 + number) for number in range(DEFAULT_SIZE)}
    assert Subwords.train(words, han | set("abcdefgh"), None, "bpe").unknown(han) == []


def test_a_vocabulary_of_frequent_pieces_still_spells_anything():
    whole = Subwords.train(TEXT, set("".join(TEXT)), 200, "bpe")
    frequent = whole.frequent([TEXT], 50)
    lines = [*TEXT, "Ж 42"]
    assert len(frequent.pieces) < len(whole.pieces)
    assert [frequent.decode(pieces) for pieces in frequent.encode(lines)] == lines


def test_tidy():
    assert tidy("\ufeff a\t\r\u2028b\u2581c\u00a0d e\u0301\x85") == "a b c\u00a0d é"


@given(
    words=st.lists(st.sampled_from(["der", "Hund.", "Katze", "sieht", "u" * 40]), min_size=1), limit=st.integers(1, 30)
)
def test_splitting_loses_nothing(model, words, limit):
    parts = cut_to_limit(model.encode([" ".join(words)])[0], model, limit)
    assert all(0 < len(part) <= limit for part in parts)
    assert model.decode(itertools.chain(*parts)) == " ".join(words)
    if limit >= 16 and "u" * 40 not in words:
        assert " ".join(map(model.decode, parts)) == " ".join(words)


def test_a_line_with_no_spaces_is_not_cut_inside_a_character(model):
    line = "ЖកЖ𠮷" * 5
    assert "".join(model.decode(part) for part in cut_to_limit(model.encode([line])[0], model, 7)) == line
