"""Word alignments from attention."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import cas_lstm_plugins
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.families.translation.alignment import AttendedPart, WordAligner
from cas_lstm_plugins.text.files.segments import read_pairs
from cas_lstm_plugins.text.vocabularies.subwords import UNK, Subwords
from cas_lstm_plugins.text.vocabularies.text_forms import text_form

GERMAN_NOUNS = {noun.english: noun.german for nouns in verb_final._NOUNS.values() for noun in nouns}


@pytest.fixture(scope="module")
def model(run):
    return cas_lstm_plugins.load(run)


@pytest.fixture(scope="module")
def sides(corpus):
    return [list(side) for side in zip(*read_pairs(*corpus["test"]), strict=True)]


@pytest.fixture(scope="module")
def subwords():
    lines = ["the dog sees the cat", "我喜欢猫 我喜欢"] * 9
    return Subwords.train(lines, set("".join(lines)), 40, "bpe")


def copied(line, subwords, form=None, characters=False):
    """The alignment of a line with itself, by a model that attends to the subword that it copies."""
    form = text_form(form, ["en", "en"])
    [tokens] = subwords.encode([form.prepare(line, 0)])
    part = AttendedPart(tokens, tokens, np.eye(len(tokens)))
    return WordAligner(subwords, form, characters).align(line, line, [part])


@pytest.mark.parametrize("form", [None, "nfkc", "moses-lowercase"])
@pytest.mark.parametrize(
    "line",
    ["the  dog\tsees", "The dog's \"cat\", & I don't.", "ﬁne 2² cafe\u0301 🐕🐈 Ж the", "the 10\u00a0000 a▁b dog", ""],
)
def test_subwords_are_traced_to_the_users_words(subwords, line, form):
    alignment = copied(line, subwords, form)
    assert alignment.source_words == alignment.target_words == line.split()
    assert alignment.links == [(n, n) for n in range(len(line.split()))]


def test_an_unknown_symbol_stands_for_a_run_of_characters():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "b"]
    old = SimpleNamespace(pieces=pieces, unknown=lambda text: set(text) - set("ab "))
    part = AttendedPart([4, UNK, 6, 4, UNK, 5, 5], [5, 5, 5], np.eye(7)[[5, 2, 4]])
    assert str(WordAligner(old, text_form(None, []), False).align("ЖЖЖb ЖЖ a a", "a a a", [part])) == "2-0 0-1 1-2"


def test_attention_is_added_up_over_a_words_subwords(subwords):
    source, target = subwords.encode(["the 123", "dog"])
    attention = np.full((len(target), len(source)), 0.15)
    attention[:, 0] = 0.4
    aligner = WordAligner(subwords, text_form(None, []), False)
    assert aligner.align("the 123", "dog", [AttendedPart(source, target, attention)]).links == [(1, 0)]


def test_characters_can_be_the_words(subwords, model, caplog):
    alignment = copied("the 狗和鸟。dog", subwords, characters=True)
    assert alignment.source_words == ["the", "狗", "和", "鸟", "。dog"]
    assert alignment.links == [(n, n) for n in range(5)]
    assert len(copied("我喜欢猫", subwords, characters=True).links) == 4
    model.align(["我 喜欢 猫"], ["the dog"])
    assert "--align-characters" not in caplog.text
    model.align(["我喜欢猫"], ["the dog"])
    assert "--align-characters" in caplog.text


@pytest.mark.parametrize("name", ["run", "stack_run"])
def test_nouns_are_linked_to_their_translations(request, sides, name):
    alignments = cas_lstm_plugins.load(request.getfixturevalue(name)).align(*sides)
    linked = [
        (alignment.source_words[source], alignment.target_words[target].rstrip("."))
        for alignment in alignments
        for source, target in alignment.links
    ]
    right = [GERMAN_NOUNS[english] == german for german, english in linked if english in GERMAN_NOUNS]
    assert len(right) == 80 and sum(right) >= 72


def test_a_translation_is_aligned_as_if_it_were_given(model, sides):
    lines = [*sides[0][:5], "", "Hund"]
    alignments = model.align(lines)
    assert [alignment.text for alignment in alignments] == model.translate(lines)
    assert alignments == model.align(lines, model.translate(lines), batch_size=1)
    assert [alignment.links for alignment in model.align(["", "Hund"], ["dog", ""])] == [[], []]


def test_the_parts_of_a_long_line_count_on_from_each_other(model, sides):
    expected = []
    source_start = 0
    for part in model.align(sides[0][:4]):
        target_start = len(expected)
        expected += [(source_start + source, target_start + target) for source, target in part.links]
        source_start += len(part.source_words)
    assert model.align([" ".join(sides[0][:4])])[0].links == expected


def test_the_command_aligns_a_file(casctl, run, model, corpus, sides):
    source, reference = corpus["test"]
    words = ["translate", run, "--input", source, "--alignments"]
    expected = model.align(sides[0])
    assert casctl(*words).out.splitlines() == [f"{alignment.text}\t{alignment}" for alignment in expected]
    assert casctl(*words, "--reference", reference).out.splitlines() == list(map(str, model.align(*sides)))
    first = json.loads(casctl(*words, "--nbest", 2, "--json").out.splitlines()[0])["hypotheses"]
    assert first[0]["alignment"] == str(expected[0])
    assert [hypothesis["target_words"] for hypothesis in first] == [hypothesis["text"].split() for hypothesis in first]
    assert "--alignments" in casctl(*words[:-1], "--reference", reference, status=1).err
    assert "--sample is not for" in casctl(*words, "--reference", reference, "--sample", status=1).err
