import itertools
import random
from collections import Counter

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora import protocols, verb_final
from cas_lstm_plugins.families import TRANSLATION, Runtime
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.loading import open_model, origin_of
from cas_lstm_plugins.families.translation.info import stored_pairs
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.files.segments import read_segments
from cas_lstm_plugins.text.trees import read_leaves
from cas_lstm_plugins.text.vocabularies.subwords import BYTE_PIECES, SPECIALS, UNK
from cas_lstm_plugins.text.vocabularies.symbols import word_class
from cas_lstm_plugins.text.vocabularies.text_forms import Moses
from cas_lstm_plugins.training.export import export

TREES = """*x*  A notice  *x*

( (S
    (NP-SBJ (DT The) (NN dog) )
    (VP (VBD barked)
      (NP (-NONE- *T*-1) ))
    (. .) ))
( (S (NP (DT The) (NN dog) (-LRB- -LRB-) (NNP Rex) (-RRB- -RRB-)) (VP (VBD walked)) (. .)) )(S (NNP Dog))
"""


def stored(folder, split):
    return stored_pairs(folder, split, ["de", "en"])


@pytest.mark.parametrize(("side", "language"), [(0, "de"), (1, "en")])
def test_moses_form_gives_the_published_test_set(shared, side, language):
    raw = list(read_segments(shared / f"data/iwslt16-format/IWSLT16.TED.dev2010.en-de.{language}.xml"))
    published, form = set(read_lines(shared / f"data/iwslt14/test.{language}.gz")), Moses(["de", "en"])
    differing = [line for line in raw if form.prepare(line, side) not in published]
    assert len(raw) == 152 and all("tryng" in line for line in differing)  # that line differs between the releases


def test_iwslt_keeps_titles_cleans_and_takes_every_23rd(tmp_path, write_pairs):
    good = [(f"Das ist Satz {n}.", f"That's number {n}.") for n in range(1, 50)]
    head = [
        ("<url>http://a</url>",) * 2,
        ("<talkid>1</talkid>",) * 2,
        ("<title>Ein Titel</title>", "<title>A title</title>"),
    ]
    bad = [("Ja.", "Yes, I do."), ("", "Oh"), ("a " * 176, "b " * 176)]
    splits = {"train": write_pairs(tmp_path / "talks", head + bad + good)}
    report = preprocess_translation(splits, tmp_path / "data", TranslationOptions(protocol="iwslt14")).splits["train"]
    assert stored(tmp_path / "data", "valid") == [good[21], good[44]]
    assert (report.kept, list(report.dropped)) == (48, ["ratio", "empty", "too_long"])


def encoded_text(folder, manifest, split):
    """The English side of a split, as training reads it."""
    from fairseq.data.indexed_dataset import MMapIndexedDataset

    rows = MMapIndexedDataset(str(folder / f"{split}.de-en.en"))
    subwords = data_folder.load_vocabulary(folder, manifest)
    return {subwords.decode(rows[number][:-1].tolist()) for number in range(len(rows))}


def test_iwslt_keeps_entities_and_straightens_only_the_test_texts_apostrophes(tmp_path, write_pairs):
    line = "It\u2019s R&amp;D"
    curly = "it \u2019 s r &amp; amp ; d"  # the published test set has "r &amp; amp ; d" too
    straight = "it &apos;s r &amp; amp ; d"
    xml = f'<?xml version="1.0"?>\n<seg id="1"> {line} </seg>'
    splits = {
        "train": write_pairs(tmp_path / "talks", [(line, line), *[("Ja", "Yes")] * 21, (line, line)]),
        "test": write_pairs(tmp_path / "test", [(xml, xml)]),
    }
    data = tmp_path / "data"
    manifest = preprocess_translation(splits, data, TranslationOptions(protocol="iwslt14"))
    found = {split: encoded_text(data, manifest, split) for split in manifest.splits}
    assert found == {"train": {curly, "yes"}, "valid": {curly}, "test": {straight}}
    assert stored(data, "test") == [(line, line)]
    # Stored models name the same form, so they read their input as they always have.
    assert manifest.text_form == "moses-lowercase"
    assert TRANSLATION.line_preparer(manifest)(line, 1) == straight


@pytest.mark.slow
def test_a_tokenised_model_takes_and_gives_raw_text(tmp_path, corpus, fit):
    preprocess_translation(corpus, tmp_path / "data", TranslationOptions(vocab_size=700, protocol="iwslt14"))
    fit(tmp_path / "run", "--max-tokens", "400", data=tmp_path / "data", max_epochs=5)
    export(tmp_path / "run", tmp_path / "model")
    sources, references = zip(*stored(tmp_path / "data", "test"), strict=True)
    translator = cas_lstm_plugins.load(tmp_path / "model")
    found = translator.translate(sources)
    assert sum(ours == theirs.lower() for ours, theirs in zip(found, references, strict=True)) > 20
    assert (
        translator.score(sources, references)[0].log_prob
        == translator.score(sources, map(str.lower, references))[0].log_prob
    )
    metrics = origin_of([open_model(tmp_path / "run")], Runtime()).evaluate(TRANSLATION.options_type())
    expected = sacrebleu.corpus_bleu(found, [references], lowercase=True).score
    assert metrics.bleu == expected == pytest.approx(metrics.tokenized_bleu) and "case:lc" in metrics.signature
    more = preprocess_translation(corpus, tmp_path / "more", vocab_from=tmp_path / "model")
    assert more.text_form == Moses.name and more.splits["train"].unknown == [0, 0]


def test_europarl_filters_every_split_and_samples_as_the_paper_does():
    good = [(f"Satz {n}", f"line {n}") for n in range(40)]
    uneven, long = ("Ja", "Yes I do."), ("\ufb01" * 76, "x" * 100)  # the ligature is two characters under NFKC
    splits = {"train": [(" . ", "Oh"), uneven, long, *good], "test": [("a", " "), uneven, long, ("\u00bd", "x" * 150)]}
    selection = protocols.TRANSLATION["europarl"].select(splits, None, 10)
    assert selection.pairs == {"train": random.Random(123).sample(good, 10), "test": [uneven, ("1\u20442", "x" * 150)]}
    counts = {reason: own["lines"] for reason, own in selection.dropped["train"].items()}
    assert counts == {"empty": 1, "ratio": 1, "too_long": 1, "not_sampled": 30}


def test_europarl_keeps_only_frequent_subwords_and_loses_no_text(tmp_path, corpus):
    manifest = preprocess_translation(
        corpus, tmp_path / "data", TranslationOptions(protocol="europarl", train_size=1000)
    )
    assert manifest.splits["train"].kept == 1000 and manifest.splits["train"].read == 1500
    subwords = data_folder.load_vocabulary(tmp_path / "data", manifest)
    entries = [line.split(" ") for line in (tmp_path / "data/dict.de.txt").read_text(encoding="utf-8").splitlines()]
    assert (
        min(int(count) for piece, count in entries if len(piece) > 1 and piece not in BYTE_PIECES) >= 50
        and "\u2581that" in subwords.pieces
    )
    lines = [line for pair in itertools.islice(verb_final.sentence_pairs(5), 200) for line in pair]
    encoded = subwords.encode(lines)
    assert list(map(subwords.decode, encoded)) == lines and max(map(max, encoded)) < len(entries) + SPECIALS


CLASSES = """Rex=INITC Dog=INITC-KNOWNLC IBM=CAPS 3M=CAPS-NUM eBay=LC 1989=NUM co-owned=LC-DASH walked=LC-ed fled=LC
McDonalds=CAPS-s glass=LC 1980s=LC-NUM-s badly=LC-ly purity=LC-ity Sunny=INITC-y B2Bing=CAPS-NUM ?!="""


@pytest.mark.parametrize("case", CLASSES.split())
def test_word_classes(case):
    word, _, marks = case.partition("=")
    assert word_class(word, {"dog"}) == f"UNK-{marks}".rstrip("-")


def test_dyer_classes_rare_words_in_training_and_new_ones_later(tmp_path):
    (tmp_path / "train").write_text(TREES)
    (tmp_path / "valid").write_text("(S (DT The) (NNP Fido) (VBD jumped) (CD 7))")
    splits = {name: tmp_path / name for name in ("train", "valid")}
    manifest = preprocess_lm(splits, tmp_path / "data", LMOptions(protocol="dyer"))
    counts = dict(line.split(" ") for line in (tmp_path / "data/dict.txt").read_text().splitlines())
    expected = "The dog UNK-LC-ed . The dog UNK-CAPS-DASH UNK-INITC UNK-CAPS-DASH UNK-LC-ed . UNK-INITC-KNOWNLC"
    assert {word: int(count) for word, count in counts.items()} == Counter(expected.split())
    words = data_folder.load_vocabulary(tmp_path / "data", manifest)
    [line] = data_folder.stored_lines(tmp_path / "data/text/valid.txt")
    assert words.surface(words.encode([line])[0]) == " The UNK-INITC UNK-LC-ed <unk>" and words.unknown(line) == ["7"]
    assert manifest.splits["valid"].unknown == [1] and UNK not in words.encode(["Max"])[0]


@pytest.mark.parametrize(("count", "dropped"), [(39_832, {33_571}), (39_000, set())])
def test_dyer_drops_one_sentence_of_the_real_treebank_only(tmp_path, count, dropped):
    (tmp_path / "trees").write_text("".join(f"(CD {n})\n" for n in range(1, count + 1)))
    assert (
        set(range(1, count + 1)) - set(map(int, protocols.dyer_lines(tmp_path / "trees", "train", "utf-8"))) == dropped
    )


@pytest.mark.parametrize("text", ["Plain text.", "(S (NN a)", "(S (NN a)))", "(S (NN a b))", "(S (NN a) b)", "(S (a))"])
def test_what_is_no_tree_is_refused(tmp_path, text):
    (tmp_path / "trees").write_text(f"(NN a)\n{text}")
    with pytest.raises(UserError, match="line 2"):
        list(read_leaves(tmp_path / "trees"))


@given(st.text("() a\n", max_size=30))
def test_any_brackets_give_their_words_or_an_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "brackets"
    path.write_text(text)
    try:
        assert all(set(word) == {"a"} for words in read_leaves(path) for word in words)
    except UserError as error:
        assert "line" in str(error)


def test_refusals(tmp_path, corpus, data):
    attempts = {
        "Did you mean 'iwslt14'": (corpus, TranslationOptions(protocol="iwslt"), None),
        "--train-size is for": (corpus, TranslationOptions(train_size=5), None),
        "Give --valid": ({"train": corpus["train"]}, TranslationOptions(protocol="europarl"), None),
        "not made by this protocol": (corpus, TranslationOptions(protocol="iwslt14"), data),
    }
    for message, (splits, options, parent) in attempts.items():
        with pytest.raises(UserError, match=message):
            preprocess_translation(splits, tmp_path / "out", options, vocab_from=parent)
