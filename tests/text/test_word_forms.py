import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.vocabularies.subwords import split_words
from cas_lstm_plugins.text.vocabularies.units import WordForm

SPLIT = WordForm(split_punctuation=True)
PTB = WordForm(ptb=True)


@pytest.mark.parametrize(
    ("raw", "split"),
    [
        ("She saw herself.", "She saw herself ."),
        ("\u201cDon\u2019t,\u201d said Mr. O'Neil's dogs' vet...", "\" Do n't , \" said Mr. O'Neil 's dogs ' vet ..."),
        (
            "The U.S. paid $1,000.50 (well-known) at 3:15--or <unk>?",
            "The U.S. paid $ 1,000.50 ( well-known ) at 3:15 -- or <unk> ?",
        ),
        ("¿Qué?  वह आया। 好。再见", "¿ Qué ? वह आया । 好 。 再见"),
        ("'sweet' co.uk", "' sweet ' co . uk"),
    ],
)
def test_punctuation_is_split_off(raw, split):
    assert SPLIT.prepare(raw, "word") == split


def test_the_penn_treebanks_form():
    raw = "Mr. Li didn't pay $3.50, or 5%, in the 1980s & after!"
    assert PTB.prepare(raw, "word") == "mr. li did n't pay $ N or N N in the 1980s & after"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"aZé1 .,'-?(\t", "n't", "'s", "Mr.", "U.S.", "<unk>"]), max_size=12).map("".join))
def test_a_form_changes_each_word_alone_and_keeps_every_letter(raw):
    for form in (SPLIT, PTB, WordForm(lowercase=True)):
        by_word = [form.prepare(word, "word") for word in split_words(raw)]
        assert form.prepare(raw, "word") == " ".join(filter(None, by_word))
    assert SPLIT.prepare(raw, "word").replace(" ", "") == "".join(raw.split())


def test_the_penn_treebank_is_nearly_all_in_its_own_form(shared):
    [path] = (shared / "data/ptb").glob("ptb.valid.txt*")
    words = [word for line in read_lines(path) for word in line.split()]
    assert sum(PTB.prepare(word, "word") != word for word in words) < 0.005 * len(words)


def test_a_stored_name_gives_its_form_back():
    for form in (WordForm(), SPLIT, WordForm(lowercase=True), SPLIT | WordForm(lowercase=True)):
        assert WordForm.from_name(form.name) == form
    with pytest.raises(UserError, match="Upgrade"):
        WordForm.from_name("lowercase+stemmed")
