"""Rows of tokens are read as the text that they were cut from."""

# ruff: noqa: RUF001

import pytest
import torch
import torch.nn.functional as F

from cas_lstm_plugins.analysis.stories import StimulusTable, joined_words
from cas_lstm_plugins.analysis.surprisal import word_rows
from cas_lstm_plugins.text.vocabularies.subwords import EOS
from tests.helpers.untrained_lms import untrained

TEXTS = {  # a | parts two rows that have no space between them
    "english": ['She said|, "|Do|n\'t pay $|5 (|or 9|%|)|.|"', "The boys|' dog|'s here|!", "It is well - known|."],
    "treebank": ["``|Go|,|'' she said|.", "We|'ll see|.", "He said 'I see|'|."],
    "german": ["Er rief|: „|Komm|.|“", "Sie sagte »|nein|« und “|no|”|."],
    "spanish": ["¿|Dónde está|?", "¡|Aquí|!"],
    "french": ["L’|homme viendra|-t-il|?", "Qu'|il dise «|oui|»|."],
    "turkish": ["Ankara|'da kaldı|.", "Sonra gitti|."],
    "hindi": ["वह आया|, और गया|।", "ठीक है|।"],
    "arabic": ["نعم|، هو هنا|؟", "لا|."],
    "chinese": ["他|说|：|「|我|来|了|。|」", "很|好|。"],
}


def passages(folder, rows):
    cells = ('"{}"'.format(row.replace('"', '""')) for row in rows)
    (folder / "story.csv").write_text("item,word\n" + "".join(f"1,{cell}\n" for cell in cells), encoding="utf-8")
    return list(StimulusTable(folder / "story.csv", None, ["item"], [], "utf-8").passages(continuous=False))


def scored(model, folder, text):
    [rows] = word_rows([passages(folder, text.replace("|", " ").split())], model.models, model.reader, 8, False)
    return rows


@pytest.mark.parametrize("sentences", TEXTS.values(), ids=TEXTS)
def test_marks_and_clitics_join_their_words_and_stay_in_their_sentence(tmp_path, sentences):
    found = passages(tmp_path, " ".join(sentences).replace("|", " ").split())
    assert [" ".join(map("|".join, joined_words(passage, lambda kind: True))) for passage in found] == sentences


@pytest.mark.parametrize("unit", ["word", "subword", "char"])
def test_a_word_and_its_marks_add_up_to_the_joined_word(build, tmp_path, unit):
    text = '"|The dog|,|" it said|, (|twice|) is|n\'t here|.'
    joined = text.replace("|", "")
    model = untrained(build, "mogrifier", unit, [joined, "The dog said it"])
    rows = iter(scored(model, tmp_path, text))
    [expected] = model.score([joined], per_word=True)
    by_word = [[next(rows) for _ in word.split("|")] for word in text.split()]
    assert [sum(row.surprisal for row in word) for word in by_word] == pytest.approx(expected.surprisals, abs=1e-4)
    assert by_word[0][1].surprisal > 0 and not any(row.unknown for word in by_word for row in word)


def test_a_vocabulary_of_tokenised_words_keeps_its_rows_apart(build, tmp_path):
    text = "the dog runs , and it is n't here ."
    model = untrained(build, "mogrifier", "word", [text])
    [expected] = model.score([text], per_word=True)
    assert [row.surprisal for row in scored(model, tmp_path, text)] == pytest.approx(expected.surprisals, abs=1e-4)


@pytest.mark.parametrize("text", ["ab|, ba|?", "ab , ba ?", "ab|, ba ?"], ids=["raw", "tokenised", "french"])
def test_a_model_of_characters_gets_the_spaces_that_it_was_trained_on(build, tmp_path, text):
    line = text.replace("|", "")
    model = untrained(build, "transformer", "char", [line])
    tokens = torch.tensor([[EOS, *model.stream([line])]])
    [network] = model.models
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(network(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        optimizer.step()
    assert sum(row.surprisal for row in scored(model, tmp_path, text)) < 1
