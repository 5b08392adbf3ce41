"""Documents through a translator whose model is a rule, so that the right result is known."""

# ruff: noqa: RUF001

import random
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins.families.translation.ensemble import Hypothesis
from cas_lstm_plugins.families.translation.habits import Habits, learn_habits
from cas_lstm_plugins.families.translation.sentences import SentenceFinder, missing_numbers
from cas_lstm_plugins.families.translation.translator import Translator
from cas_lstm_plugins.text.sentences.casing import Recaser, in_capitals
from cas_lstm_plugins.text.sentences.spans import find_spans
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS, Subwords
from cas_lstm_plugins.text.vocabularies.text_forms import text_form

GLOSSARY = {"The": "Der", "the": "der", "dog": "Hund", "cat": "Kater", "sees": "sieht", "sleeps": "ruht"}
CORPUS = ["The dog sees the cat.", "The cat sleeps.", "Der Hund sieht der Kater ruht.", "X Y Z Q V K 3"] * 20
SUBWORDS = Subwords.train(CORPUS, set("".join(CORPUS)), 100, "bpe")
COUNTS = Counter(SUBWORDS.pieces[token] for line in SUBWORDS.encode(CORPUS) for token in line)
COUNTS = {piece: COUNTS[piece] for piece in SUBWORDS.pieces[SPECIALS:]}


class Rule:
    """Stands for an ensemble, and with no rule it copies. A subword attends to its gloss, or else to itself."""

    max_tokens = 10_000

    def __init__(self, rewrite):
        self.rewrite = rewrite
        self.sources = []

    def output_limit(self, length):
        return self.max_tokens

    def search(self, sources, beam, batch_size):
        texts = list(map(SUBWORDS.decode, sources))
        self.sources += texts
        if self.rewrite is None:
            return [[Hypothesis(source, -1.0)] for source in sources]
        return [[Hypothesis(tokens, -1.0)] for tokens in SUBWORDS.encode(list(map(self.rewrite, texts)))]

    def log_probs(self, pairs, batch_size):
        return [-1.0] * len(pairs)

    def attention(self, pairs, batch_size):
        def link(source, target):
            word, translation = SUBWORDS.decode([source]), SUBWORDS.decode([target])
            return float(GLOSSARY.get(word, word) == translation)

        matrices = (np.array([link(s, t) for t in target for s in source]) for source, target in pairs)
        return [matrix.reshape(-1, len(source)) for matrix, (source, _) in zip(matrices, pairs, strict=True)]


def gloss(text):
    for word, translation in GLOSSARY.items():
        text = text.replace(word, translation)
    return text


def verb_last(text):
    words = gloss(text).rstrip(".").split()
    return " ".join(sorted(words, key=lambda word: word == "sieht")) + "."


def babble(text):
    generator = random.Random(text)
    return " ".join(generator.choices(["Hund", "X", "Y", "%s", "<b>", ",", "猫", "{name}"], k=generator.randrange(9)))


def translator(rewrite, habits=None, form=None):
    finder = (
        None if form else SentenceFinder(habits or Habits(case="mixed", names=list("XYZQVK")), COUNTS, ["en", "de"])
    )
    return Translator(
        Rule(rewrite), SUBWORDS, text_form(form, ["en", "de"]), finder, max_length=250, longest_source=250
    )


WORDS = ["{name}", "{0}", "%s", "%(n)d", "${user}", "{{ id }}", "`a.b()`", "@tom", "anna@mail.example", "notes.txt"]
WORDS += ["https://example.org/a_(b)?c=1", "www.example.net/x", "/usr/share/dict", "<code>x = 1</code>"]
PAIRS = [("<b>", "</b>"), ('<a href="x.y">', "</a>"), ("**", "**"), ("[", "](page.html)"), ("~~", "~~")]
MARKS = ["😀", "👩‍👩‍👧", "<img src='a'/>", "[^1]", "&nbsp;", "{\\an8}"]
SPANS = [*WORDS, *MARKS, "<b>", "</b>", '<a href="x.y">', "</a>", "](page.html)"]


@st.composite
def sentences(draw):
    words = draw(st.sampled_from(["The dog sees the cat", "The cat sleeps"])).split()
    if draw(st.booleans()):
        first, last = sorted(draw(st.tuples(*[st.integers(0, len(words) - 1)] * 2)))
        opening, closing = draw(st.sampled_from(PAIRS))
        words[first] = opening + words[first]
        words[last] += closing
    for extra in draw(st.lists(st.sampled_from(WORDS + MARKS), max_size=3)):
        words.insert(draw(st.integers(1, len(words))), extra)
    return " ".join(words) + "."


LINE_MARKS = st.sampled_from(["", "", "  ", "\t", "- ", "  * [x] ", "12. ", "## ", "> > ", "a) "])
PROSE = st.builds(lambda marks, own: marks + " ".join(own), LINE_MARKS, st.lists(sentences(), min_size=1, max_size=3))
DOCUMENTS = st.lists(PROSE | st.sampled_from(["", "---", " ... ", "|---|:-:|", "12:30 - 14:00"]), max_size=6)
SCRAPS = [*SPANS, *"*_`<>[]{}()|\\%$#-.!?。 \t\r\n\u00a0\ufeff\x00", "```", "~~~", "-->", "00:01.000", "WEBVTT", "---"]
SCRAPS += ["dog", "The", "DOG", "猫", "ก", "İ", "e\u0301", "Dr", "1", "<p>", "<!--", "a: ", "    "]
ANY_TEXT = st.lists(st.sampled_from(SCRAPS) | st.text(max_size=3), max_size=40).map("".join)
SHAPES = st.sampled_from(["text", "markdown", "lines"])


@given(ANY_TEXT | DOCUMENTS.map("\n".join), SHAPES)
def test_with_a_model_that_copies_any_document_comes_back_as_it_went_in(text, shape):
    model = translator(None)
    lines = [line.rstrip("\r") for line in text.split("\n")]
    assert model.translate(lines, shape=shape) == lines
    assert model.translate([f"\n{text}\n"]) == [f"\n{text}\n"]


@given(DOCUMENTS)
def test_with_a_model_that_glosses_only_the_words_change(lines):
    def bare(line):  # markup that stands alone may move across a space or a stop
        for mark in MARKS:
            line = line.replace(f" {mark}", "").replace(mark, "")
        return line

    assert list(map(bare, translator(gloss).translate(lines))) == [bare(gloss(line)) for line in lines]


@given(DOCUMENTS, st.sampled_from([babble, verb_last, str.upper, lambda text: ""]), SHAPES)
def test_with_any_model_each_span_comes_back_once(lines, rewrite, shape):
    source, translation = "\n".join(lines), "\n".join(translator(rewrite).translate(lines, shape=shape))
    assert translation.count("\n") == source.count("\n")
    for span in SPANS:
        # The babbler also writes these into sentences that had none.
        is_invented = rewrite is babble and span in ("%s", "<b>", "{name}") and len(source.split(".")) > 2
        if span in source and not is_invented:
            assert translation.count(span) == source.count(span), span


@given(ANY_TEXT, st.sampled_from([babble, gloss, lambda text: ""]), SHAPES, st.booleans())
def test_any_text_gives_a_line_for_each_line(text, rewrite, shape, characters):
    lines = text.split("\n")
    model = translator(rewrite)
    assert ["\n" in line for line in model.translate(lines, shape=shape)] == [False] * len(lines)
    for alignment in model.align(lines, characters=characters, shape=shape):
        assert all(s < len(alignment.source_words) and t < len(alignment.target_words) for s, t in alignment.links)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("The dog <b>sees</b> the <i>cat</i>.", "Der Hund der <i>Kater</i> <b>sieht</b>."),
        ("{name} sees the [cat](a.html).", "{name} der [Kater](a.html) sieht."),
        ("The dog sees %s 😀", "Der Hund %s sieht. 😀"),
        ("THE DOG SEES www.example.net/x.", "DER HUND www.example.net/x SIEHT."),
        ("<p>The cat sleeps.</p><p>The dog sleeps.</p>", "<p>Der Kater ruht.</p><p>Der Hund ruht.</p>"),
    ],
)
def test_spans_follow_their_words(source, expected):
    assert translator(verb_last).translate([source]) == [expected]


def test_a_stand_in_that_the_model_drops_is_placed_by_the_other_words():
    model = translator(lambda text: gloss(text).replace("X ", ""))
    assert model.translate(["The dog {name} sees the cat."]) == ["Der Hund {name} sieht der Kater."]


def test_a_corpus_shows_its_names_and_whose_capitals_are_whose():
    pairs = [(f"Er {verb} Anna und den Ball.", "He has Anna and the ball.") for verb in ("sieht", "hat", "holt")]
    habits = learn_habits(pairs, len(pairs), "de", None)
    assert (habits.names, habits.spellings) == (["Anna", "Ball"], ["Ball"])
    assert Recaser({"▁ball": 9, "▁Ball": 1}, "mixed", habits.spellings).recase("1 BALL") == "1 Ball"


CUE = "1\n00:00:01,000 --> 00:00:02,000\n"


@pytest.mark.parametrize(
    ("document", "reads"),
    [
        (f"{CUE}<i>The dog</i>\n<i>sleeps.</i>", "The dog sleeps."),
        (f"{CUE}♪ The dog sleeps ♪\n♪ The cat ♪", "The dog sleeps|The cat"),
        (f"{CUE}MAN: The dog\nGIRL: The cat", "The dog|The cat"),
        (f"{CUE}[The dog]\nThe cat", "The dog|The cat"),
        (f'{CUE}<font color="red">- The dog</font>\n<font color="red">- The cat</font>', "The dog|The cat"),
        ("The dog sees\n**the cat**.", "The dog sees the cat."),
        (f"{CUE}我们今天\n去公园。", "我们今天去公园。"),
        ("The dog sees %s. Cats sleep.", "The dog sees.|Cats sleep."),
        ("<a>dog</a><a>cat</a>", "dog cat"),
        ("<button>The dog</button><button>The cat</button>", "The dog|The cat"),
        ("|The dog|The cat|\n\nThe dog\tThe cat", "The dog|The cat|The dog|The cat"),
        ("The dog sleeps.The cat sleeps 😀 The dog", "The dog sleeps.|The cat sleeps|The dog"),
        ("A. The dog\n\n(iv) The cat\n\n1.2 The dog\n\nII", "The dog|The cat|The dog"),
        ("(The dog sleeps. The cat sleeps.) „The dog. The cat.“", "The dog sleeps.|The cat sleeps.|The dog.|The cat."),
        ("{n, plural, one {The dog} other {The cat}}", "The dog|The cat"),
        ('<!DOCTYPE html>\n<style>\np { a: b }\n</style>\n<p title="a > b">The dog</p>', "The dog"),
        ("> [!NOTE]\n> The dog\n\n:::tip\nThe cat\n:::\n\n1. The dog\n\n       The code", "The dog|The cat|The dog"),
        ("[![The cat](a.svg)](b.html) The dog", "The dog"),
        ("[cat]: The dog (sleeps)\n\n<The dog sleeps>", "[cat]: The dog (sleeps)|<The dog sleeps>"),
        ("The dog`s cat`s sleeps.then 5 $. The 6$.", "The dog`s cat`s sleeps.then 5 $.|The 6$."),
    ],
)
def test_the_model_reads_just_the_sentences_and_the_rest_stays(document, reads):
    model = translator(gloss, Habits(openers=["the"]))
    [translation] = model.translate([document + "\n\n"])
    assert "|".join(model._ensemble.sources) == reads
    assert re.sub(r"[\w\s]", "", translation) == re.sub(r"[\w\s]", "", document)


@pytest.mark.parametrize(
    "span",
    [
        *("%1", ":name", "%NAME%", "%v", "%zu", "{ $name }", "{% if %}", "[[name]]", "WWW.A.COM", "HTTPS://A.COM/B"),
        *("https://a.org/wiki/北京", "иван@почта.рф", "o'neil@a.ie", "t.co/abc", "x.com", "10.0.0.1:80", "&amp;"),
        "https://a.org/b?c[]=1&d={id}",
    ],
)
def test_a_span_is_found_whole(span):
    assert [found.text for found in find_spans(f"The dog sees {span}, and 1.000.000.000 cats.")] == [span]


@pytest.mark.parametrize(
    ("output", "expected"),
    [("안녕 X님.", "안녕 {name}님."), ("مرحبا بX.", "مرحبا ب{name}."), ("你好X。", "你好{name}。")],
)
def test_a_stand_in_is_found_among_other_scripts(output, expected):
    assert translator(lambda text: output).translate(["The dog {name}."]) == [expected]


def test_markup_holds_a_word_even_if_none_attends_to_it():
    [translation] = translator(lambda text: "Hund Hund Hund.").translate(["The dog **sees** the cat."])
    assert "**Hund**" in translation


def test_entities_are_letters_and_counts_are_numbers():
    model = translator(gloss)
    assert model.translate(["The d&#111;g sees %d cat."]) == ["Der Hund sieht %d Kater."]
    assert model._ensemble.sources == ["The dog sees 3 cat."]


def test_a_subtitle_is_translated_whole_and_keeps_its_lines():
    model = translator(gloss)
    cues = "1\n00:00:01,000 --> 00:00:02,000\nThe dog sees\nthe cat.\n\n"
    cues += "2\n00:00:03,000 --> 00:00:04,000\n- The dog\n- The cat"
    assert "\n".join(model.translate(cues.split("\n"))) == gloss(cues)
    assert model._ensemble.sources == ["The dog sees the cat.", "The dog", "The cat"]
    short = translator(lambda text: "Ja").translate(cues.split("\n"))
    assert [bool(line.strip()) for line in short] == [bool(line) for line in cues.split("\n")]


def test_markdown_keeps_its_code_and_joins_its_paragraphs(caplog):
    code = "---\ntitle: The dog\n---\n```py\nThe dog\n```\n\n    The dog\n\n[dog]: dog.html\n<!-- The\ndog -->\n"
    prose = "# The dog\n> The dog sees\n> the cat.\n\n- The cat\n  sleeps.\n\n    The dog\n"
    model = translator(gloss)
    assert model.translate([code + prose]) == [code + gloss(prose)]
    assert model._ensemble.sources == ["The dog", "The dog sees the cat.", "The cat sleeps.", "The dog"]
    assert model.translate(["---", "# The dog"]) == ["---", "# Der Hund"]
    assert model.translate(["```", "The dog"], shape="lines") == ["```", "Der Hund"] and not caplog.text
    assert model.translate(["```", "The dog"]) == ["```", "The dog"] and "Line 1 opens a block" in caplog.text


def test_a_lost_number_is_named(caplog):
    translator(lambda text: gloss(text).replace("17", "")).translate(["The dog sees 3.", "The dog sees 17."])
    assert "Line 2 has a number that its translation lacks: '17'" in caplog.text and "Line 1 has a n" not in caplog.text
    assert missing_numbers("1,500 or १२ at 07:30", "1.500 oder 12 um 7.30") == []


def test_a_line_stays_whole_where_training_lines_were_like_it_and_under_a_protocol():
    single, double = ("The cat sleeps.", "x"), ("The cat sleeps. The dog sleeps.", "x")
    for pairs, form, count in (
        ([single] * 99 + [double], None, 2),
        ([single, double] * 50, None, 1),
        ([single], "nfkc", 1),
    ):
        model = translator(gloss, learn_habits(pairs, len(pairs), "en", None), form)
        model.translate([double[0]])
        assert len(model._ensemble.sources) == count


def test_what_the_model_was_trained_on_reaches_it():
    pairs = [("<formal> The dog sees %s.", "Der Hund sieht %s.")] * 10
    model = translator(lambda text: gloss(text).replace("<formal> ", ""), learn_habits(pairs, 10, "en", None))
    assert model.translate(["<formal> The cat sees %s."]) == ["Der Kater sieht %s."]
    assert model._ensemble.sources == ["<formal> The cat sees %s."]
    assert not learn_habits([("1 + 2", "three")], 1, "src", None).is_prose


@pytest.mark.parametrize(
    ("language", "line"),
    [
        ("de", "Der Fuß der Straße ist groß."),
        ("tr", "Bu ılık ışık iyi değil."),
        ("el", "Ο σκύλος κοιμάται στον κήπο."),
        ("ru", "Собака спит в Москве."),
    ],
)
def test_capitals_give_back_what_the_vocabulary_knows(language, line):
    subwords = Subwords.train([line] * 9, set(line), 60, "bpe")
    counts = Counter(subwords.pieces[token] for token in subwords.encode([line])[0])
    recaser = Recaser({piece: 100 * counts[piece] for piece in subwords.pieces}, "mixed")
    assert recaser.recase(in_capitals(line, language)) == recaser.recase(line) == line
    assert Recaser(counts, "lower").recase(line) == line.lower()


def test_a_title_is_respelt_and_ordinary_german_is_not():
    counts = {"▁Ein": 90, "▁Junge": 30, "▁junge": 30, "▁am": 50, "▁See": 9, "▁rennt": 20, "▁sehr": 40, "▁usa": 0}
    recaser = Recaser(counts, "mixed")
    for ordinary in ("Ein Junge am See", "Ein Junge beim Surfen am USA-See"):
        assert recaser.recase(ordinary) == ordinary
    assert recaser.recase("Ein See Rennt am See") == recaser.recase("Ein See RENNT am See") == "Ein See rennt am See"
