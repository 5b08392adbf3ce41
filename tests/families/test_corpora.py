"""Several corpora in one translator: tags, weights, and the report."""

import collections
import itertools
import json
import random
import shutil

import pytest

import cas_lstm_plugins
from cas_lstm_plugins import Corpus, UserError, preprocess
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.families.translation.info import stored_pairs, stored_tags
from cas_lstm_plugins.models.weights import read_weights
from cas_lstm_plugins.text.vocabularies.subwords import Subwords

PAIRS = list(itertools.islice(verb_final.sentence_pairs(), 400))
NUMBERS = {
    "de": ["eins", "zwei", "drei", "vier", "fünf"],
    "en": ["one", "two", "three", "four", "five"],
    "fr": ["un", "deux", "trois", "quatre", "cinq"],
}


def counting(language, digits):
    return " ".join(NUMBERS[language][digit] for digit in digits).capitalize() + "."


def counting_pairs(target):
    rows = [digits for length in (2, 3, 4) for digits in itertools.product(range(5), repeat=length)]
    random.Random(0).shuffle(rows)
    return [(counting("de", digits), counting(target, digits)) for digits in rows]


@pytest.fixture(scope="module")
def two_tags(once, fit):
    def make(out):
        train = [Corpus(counting_pairs(language), tag=language) for language in ("en", "fr")]
        data = preprocess("translation", train=train, valid_size=40, vocab_size=100, out=out.with_name("data"))
        fit(out, "--max-tokens", "300", data=data.path, max_epochs=12, patience=0)

    return once("two tags", make)


def training_task(data):
    """As stock fairseq-train sets it up."""
    from fairseq import options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    words = [str(data), "--task", "cas_translation", "--arch", "cas_lstm_tiny"]
    config = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), words))
    task = tasks.setup_task(config.task)
    task.load_dataset("train")
    return task


def test_each_tag_gives_its_language_for_every_sentence_of_a_paragraph(two_tags, casctl):
    sentences = [(0, 1, 2), (4, 3), (2, 0, 3, 1)]
    paragraph = " ".join(counting("de", digits) for digits in sentences)
    model = cas_lstm_plugins.load(two_tags)
    assert model.tags == ["en", "fr"]
    for tag in model.tags:
        expected = " ".join(counting(tag, digits) for digits in sentences)
        assert model.translate([paragraph], tag=tag) == [expected]
        assert model.translate([paragraph], tag=tag, sample=True, top_k=1) == [expected]
        assert casctl("translate", two_tags, "--tag", tag, stdin=paragraph.encode()).out == expected + "\n"


def test_scores_alignments_and_vectors_follow_the_tag(two_tags):
    model = cas_lstm_plugins.load(two_tags)
    source = ["Eins zwei drei."]
    [[best]] = model.nbest(source, 1, tag="fr")
    assert model.score(source, [best.text], tag="fr")[0].log_prob == pytest.approx(best.log_prob, abs=1e-4)
    assert model.score(source, [best.text], tag="en")[0].log_prob < best.log_prob - 5
    assert model.align(source, tag="fr") == model.align(source, [best.text], tag="fr")
    [english], [french] = (model.embed(source, tag=tag, pool="word") for tag in model.tags)
    assert len(english) == 3
    assert not english.allclose(french)
    [english], [french] = (model.embed(source, tag=tag, pool="word", layer=0) for tag in model.tags)
    assert english.equal(french)  # so no word has been given the tag's own vector


def test_a_missing_or_unknown_tag_is_refused_with_the_list(two_tags, run, casctl):
    assert "Give --tag: en, fr" in casctl("translate", two_tags, stdin=b"Eins.", status=1).err
    assert "has: en, fr" in casctl("translate", two_tags, "--tag", "es", stdin=b"Eins.", status=1).err
    assert "has no tags" in casctl("translate", run, "--tag", "en", stdin=b"Eins.", status=1).err
    with pytest.raises(UserError, match="en, fr"):
        cas_lstm_plugins.load(two_tags).score(["Eins."], ["One."])


def test_evaluation_gives_each_held_out_line_the_tag_of_its_corpus(two_tags, casctl):
    tags = stored_tags(two_tags, "valid", 40)
    assert collections.Counter(tags) == {"en": 20, "fr": 20}
    for tag, (_, target) in zip(tags, stored_pairs(two_tags, "valid", ["src", "tgt"]), strict=True):
        assert target.lower().split()[0] in NUMBERS[tag]
    own, one = (json.loads(casctl("evaluate", two_tags, "--json", *more).out) for more in ([], ["--tag", "fr"]))
    assert own["chrf"] > 90 > 70 > one["chrf"]


def test_no_text_is_a_tag_and_no_tag_is_text(two_tags):
    subwords = Subwords.load(two_tags)
    [tokens] = subwords.encode(["<tag:en> Eins"])
    assert not set(tokens) & set(subwords.tags.values())
    assert subwords.decode([subwords.tags["fr"], *tokens]) == "<tag:en> Eins"


def test_fine_tuning_adds_a_tag_and_keeps_the_old_ones(two_tags, fit, tmp_path, casctl):
    train = Corpus(counting_pairs("de"), tag="de")
    data = preprocess("translation", train=train, valid_size=20, vocab_from=two_tags, out=tmp_path / "data")
    fit(tmp_path / "run", data=data.path, init_from=two_tags, max_updates=1)
    casctl("export", tmp_path / "run", "--out", tmp_path / "model")
    model = cas_lstm_plugins.load(tmp_path / "model")
    assert model.tags == ["de", "en", "fr"]
    assert model.translate(["Eins zwei drei."], tag="fr") == ["Un deux trois."]


def test_a_weight_repeats_pairs_in_an_epoch_and_nothing_on_disk(tmp_path):
    for weight in (1, 3):
        train = [Corpus(PAIRS[:50], weight=weight), Corpus(PAIRS[50:200], tag="bt")]
        preprocess("translation", train=train, valid=PAIRS[-9:], vocab_size=100, out=tmp_path / str(weight))
    for path in (tmp_path / "1").glob("train.*"):
        assert path.read_bytes() == (tmp_path / "3" / path.name).read_bytes()
    task = training_task(tmp_path / "3")
    pairs = task.dataset("train")
    batches = task.get_batch_iterator(pairs, max_tokens=200).next_epoch_itr()
    seen = collections.Counter(number for batch in batches for number in batch["id"].tolist())
    assert seen == {number: 3 if number < 50 else 1 for number in range(200)}
    tag = task.source_dictionary.index("<tag:bt>")
    assert [bool(pairs[number]["source"][0] == tag) for number in range(200)] == [False] * 50 + [True] * 150


def test_weighted_training_resumes_exactly_and_is_the_same_on_two_ranks(fit, tmp_path):
    def data(weight):
        train = [Corpus(PAIRS[:20], weight=weight), Corpus(PAIRS[20:60], tag="bt")]
        return preprocess("translation", train=train, valid=PAIRS[-4:], vocab_size=100, out=tmp_path / str(weight)).path

    def weights(name, updates, **options):
        flags = ["--max-tokens", "300", "--update-freq", "2", "--dropout", "0"]
        fit(tmp_path / name, *flags, data=heavy, max_updates=updates, **options)
        return read_weights(tmp_path / name / "checkpoint_last.pt")

    from cas_lstm_plugins.training.layout import Machines

    heavy = data(3)
    whole = weights("whole", 9)
    weights("resumed", 5)
    shutil.copytree(tmp_path / "resumed", tmp_path / "shared")
    assert all(tensor.equal(whole[name]) for name, tensor in weights("resumed", 9).items())
    shared = weights("shared", 9, machines=Machines(processes=2))
    assert all(tensor.allclose(whole[name], atol=1e-4) for name, tensor in shared.items())
    with pytest.raises(UserError, match="other data"):
        fit(tmp_path / "resumed", data=data(2), max_updates=10)


@pytest.fixture
def files(tmp_path, write_pairs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "a", PAIRS[:100])
    write_pairs(tmp_path / "v", PAIRS[-20:])
    rows = [("de", "en"), *PAIRS[100:160], (PAIRS[160][0], "")]
    (tmp_path / "b.tsv").write_text("".join(f"{english}\t{german}\n" for german, english in rows))


def test_the_report_counts_each_corpus(files, casctl, tmp_path):
    words = "--train a.de a.en --weight 3 --train-pairs b.tsv --tag bt --train a.de a.en --tag copy --valid v.de v.en"
    out = casctl("preprocess", "translation", *words.split(), "--split", "x=v.de,v.en", "--tag=bt", "--out", "d").out
    assert "train 1: a.de and a.en, no tag, weight 3, 65% of an epoch's pairs." in out
    assert "Dropped from train 2, blank on a side: 1 (line 61)" in out
    assert "Copies within train, which are kept: 100." in out
    corpora = json.loads((tmp_path / "d/manifest.json").read_text())["corpora"]
    assert [(own["tag"], own["counts"]["kept"]) for own in corpora["train"]] == [(None, 100), ("bt", 60), ("copy", 100)]
    assert (corpora["valid"][0]["tag"], corpora["x"][0]["tag"]) == (None, "bt")
    dataset = training_task(tmp_path / "d").dataset("train")
    assert (
        Subwords.load(tmp_path / "d").decode(dataset[100]["source"].tolist()) == PAIRS[100][0]
    )  # by its column's name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tag x --train a.de a.en", "--tag follows no files"),
        ("--train a.de a.en --tag x --tag y", "--tag is given twice"),
        ("--train a.de a.en --weight 2 --tag x --weight 2", "--weight is given twice"),
        ("--train a.de a.en --weight 0", "whole number from 1"),
        ("--train a.de a.en --tag --lines", "cannot be a tag"),
        ("--train a.de a.en --test v.de v.en --weight 2", "Only training text has a weight"),
        ("--train a.de a.en --tag x --test v.de v.en --tag y", "Unknown tag 'y'. The training text has: x"),
        ("--train a.de a.en --tag x --train-pairs b.tsv --tag y", "give --tag and one of: x, y"),
        ("--train a.de a.en --train a.en a.de --tag bt", "opposite order"),
        ("--train a.de a.en --train-pairs b.tsv --protocol iwslt14", "one corpus"),
    ],
)
def test_refusals(files, casctl, tmp_path, words, message):
    words = [*words.split(), "--valid", "v.de", "v.en", "--out", "d"]
    assert message in casctl("preprocess", "translation", *words, status=1).err
    assert not (tmp_path / "d").exists()


def test_tags_allow_both_directions(files, tmp_path):
    train = [Corpus(("a.de", "a.en"), tag="2en"), Corpus(("a.en", "a.de"), tag="2de")]
    data = preprocess("translation", train=train, valid=Corpus(("v.en", "v.de"), tag="2de"), out="d")
    assert data.manifest.details["languages"] == ["src", "tgt"]


def test_checks_name_the_corpus_and_its_own_lines(tmp_path, caplog):
    generator = random.Random(1)
    lines = [" ".join(generator.choices(NUMBERS["de"], k=generator.randint(3, 30))) for _ in range(500)]
    slipped = list(zip(lines[:-1], lines[:300] + lines[301:], strict=True))
    slipped[9] = ("", "blank")
    train = [Corpus(PAIRS), Corpus(slipped)]
    data = preprocess("translation", train=train, valid_size=0.3, hold_out="random", seed=2, out=tmp_path / "d")
    [warning] = [message for message in caplog.messages if "out of step" in message]
    assert "<train 2 sources>" in warning
    assert abs(int(warning.split("near line ")[1].split()[0]) - 301) < 10
    assert data.corpora["train"][1].counts.dropped["empty"]["first_lines"] == [10]


def test_references_among_back_translated_targets_are_an_overlap(tmp_path, caplog):
    synthetic = [(f"Anders: {source}", target) for source, target in PAIRS[200:]]
    preprocess("translation", train=[Corpus(PAIRS[:200]), Corpus(synthetic)], valid=PAIRS[-20:], out=tmp_path / "d")
    assert "'valid' split overlaps the training text: 20 of its 20" in caplog.text


def test_sides_that_contradict_the_given_languages_are_refused(tmp_path, caplog):
    options = {"valid_size": 10, "vocab_size": 100, "out": tmp_path / "d"}
    with pytest.raises(UserError, match="opposite order to the languages, en to de"):
        preprocess("translation", train=PAIRS, source_lang="en", target_lang="de", **options)
    with pytest.raises(UserError, match="<train 2 sources> and <train 2 targets> are in the opposite order"):
        train = [Corpus(PAIRS), Corpus([pair[::-1] for pair in PAIRS])]
        preprocess("translation", train=train, source_lang="de", target_lang="en", **options)
    preprocess("translation", train=PAIRS, source_lang="de", target_lang="en", **options)
    assert "opposite" not in caplog.text
