"""The tokenizer.json of an export gives our token numbers, whatever the text."""

import gzip
import random

import pytest
from transformers import AutoTokenizer

from cas_lstm_plugins import UserError
from cas_lstm_plugins.hugging_face.tokenizer import tokenizer_of
from cas_lstm_plugins.text.vocabularies.subwords import EOS, UNK, Subwords
from cas_lstm_plugins.text.vocabularies.symbols import ClassedWords, Symbols
from cas_lstm_plugins.text.vocabularies.units import WordForm

FORMS = [None, "lowercase", "split-punctuation", "lowercase+fold-case+split-punctuation"]
FRAGMENTS = [
    *"aabsIN.,:'-_&/19$<\\    ",
    *"\t\n\r\0\x1c\x85\xa0\u2009\u3000\ufeff\u2581\u2585\u200d\u00ad",  # spaces, and what looks like none
    *"\u0301\u0307\u03a3\u03c3\u0391\u03ac\u1fb3\u0384\u0130\u0131\u00df\u1e9e\ufb06",  # what case does to these
    *"\u2019\u201c\u0663\u4e2d\u3002\U0001f44d\U0001f3fd\U0001f1e9",
    *("n't", "'s", "'LL", "Mr.", "\u0130nc.", "u.s.", "...", "the", "<unk>", "<s>", "</s>", "<pad>", "<0x41>"),
]


def awkward_lines(count, seed):
    generator = random.Random(seed)
    lines = ("".join(generator.choices(FRAGMENTS, k=generator.randrange(9))) for _ in range(count))
    return [line for line in lines if line != " "]


def learn(lines, unit, form, size=None, algorithm="bpe"):
    prepared = [form.prepare(line, unit) for line in lines]
    if unit == "subword":
        return Subwords.train(prepared, set("".join(prepared)), size, algorithm)
    return Symbols.learn(prepared, unit)


def saved_and_loaded(vocabulary, unit, form, folder):
    tokenizer_of(vocabulary, unit, form, limit=10_000).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


def assert_same_numbers(vocabulary, unit, form, lines, folder):
    ours = vocabulary.encode([form.prepare(line, unit) for line in lines])
    theirs = saved_and_loaded(vocabulary, unit, form, folder)(lines).input_ids
    assert [line for line, one, other in zip(lines, ours, theirs, strict=True) if [EOS, *one] != other] == []


@pytest.mark.parametrize(
    ("unit", "form"), [("byte", None), *((unit, form) for unit in ("word", "char", "subword") for form in FORMS)]
)
def test_awkward_text(unit, form, tmp_path):
    form = WordForm.from_name(form)
    lines = awkward_lines(1500, seed=0)
    vocabulary = learn(lines, unit, form, size=300)
    assert_same_numbers(vocabulary, unit, form, [*lines, *awkward_lines(500, seed=1), "a \u00e6\u00f8 b"], tmp_path)


@pytest.mark.parametrize(
    ("unit", "form"), [("byte", None), ("char", FORMS[1]), ("word", FORMS[2]), ("subword", None), ("subword", FORMS[3])]
)
def test_news(unit, form, shared, tmp_path):
    def news(name):
        return gzip.decompress((shared / "data" / "wmt-newstest" / f"{name}.gz").read_bytes()).decode().split("\n")

    form = WordForm.from_name(form)
    vocabulary = learn(news("newstest2013.en"), unit, form, size=3000)
    lines = news("newstest2014-deen.en")[:1000] + news("newstest2014-deen.de")[:1000]
    assert_same_numbers(vocabulary, unit, form, lines, tmp_path)


@pytest.mark.parametrize("unit", ["word", "char", "byte", "subword"])
def test_text_comes_back_and_the_start_symbol_may_be_written_out(unit, tmp_path):
    line = "the </s> dog \\<s> l\u00e4uft"
    tokenizer = saved_and_loaded(learn([line], unit, WordForm()), unit, WordForm(), tmp_path)
    numbers = tokenizer(line).input_ids
    assert EOS not in numbers[1:] and UNK not in numbers
    assert tokenizer.decode(numbers, skip_special_tokens=True) == (line if unit in ("char", "byte") else " " + line)
    assert tokenizer(tokenizer.bos_token + line, add_special_tokens=False).input_ids == numbers


def test_offsets_point_into_the_raw_text(tmp_path):
    form = WordForm(lowercase=True, split_punctuation=True)
    line = "  Mr. Li\tdidn\u2019t  pay!"
    tokenizer = saved_and_loaded(learn([line], "word", form), "word", form, tmp_path)
    offsets = tokenizer(line, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    assert [line[start:end] for start, end in offsets] == ["Mr.", "Li", "did", "n\u2019t", "pay", "!"]


def test_a_lone_space_gives_the_mark_of_a_words_start(tmp_path):
    form = WordForm(lowercase=True, split_punctuation=True)
    tokenizer = saved_and_loaded(learn(["a dog"], "subword", form), "subword", form, tmp_path)
    assert tokenizer.tokenize(" ") == ["\u2581"]


def test_what_cannot_be_given_exactly_is_refused():
    lines = ["the dogs run", "the dog runs", "a cat"]
    cases = {
        "unigram subwords can tie": (learn(lines, "subword", WordForm(), algorithm="unigram"), "subword"),
        "undoes the merges": (learn(lines, "subword", WordForm()).frequent([lines], min_count=2), "subword"),
        "class of its spelling": (ClassedWords.of(lines), "word"),
        "has the word <.endoftext.>": (Symbols.learn(["a <|endoftext|>"], "word"), "word"),
    }
    for reason, (vocabulary, unit) in cases.items():
        with pytest.raises(UserError, match=reason):
            tokenizer_of(vocabulary, unit, WordForm(), limit=100)
