import csv
import io
import json
import math
import shutil
import statistics

import numpy as np
import pytest

import cas_lstm_plugins
from cas_lstm_plugins.experiments.sweep import Sweep, parse_models, run_sweep
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training.config import TrainConfig


@pytest.fixture(scope="module")
def lines(corpus):
    return corpus["valid"][1].read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def swept(corpus, once, forked_trainers):
    """A baseline and a stack model, on text that is lower-cased and has its punctuation split off."""

    def make(folder):
        folder.mkdir()
        splits = {split: paths[1] for split, paths in corpus.items()}
        preprocess_lm(splits, folder / "data", LMOptions(lowercase=True, split_punctuation=True))
        base = TrainConfig(data=folder / "data", arch="stack_transformer_lm_tiny", out=folder / "sweep", max_updates=2)
        models = parse_models(["tf=--stack none", "sup=--stack superposition"])
        run_sweep(Sweep(base=base, models=models, seeds=1), 1, "casctl sweep", lambda message: None)

    return once("syntax", make)


def table(text):
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))


def surprisals(rows):
    return pytest.approx([float(row["surprisal"]) for row in rows], abs=1e-4)


def by_word(run, lines, **options):
    return [
        bits for line in cas_lstm_plugins.load(run).score(lines, per_word=True, **options) for bits in line.surprisals
    ]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_model_remembers_its_text_form(casctl, swept, lines, tmp_path):
    run = swept / "sweep/sup/seed-1"
    casctl("export", run, "--out", tmp_path / "export")
    [scored] = cas_lstm_plugins.load(tmp_path / "export").score([lines[0].upper()])
    assert scored.unknown == 0 and scored.pieces[-2] == "." and "".join(scored.pieces).islower()
    assert casctl("generate", run, "--prompt", "THE,", "--max-tokens", 1).out.startswith("the ,")
    (tmp_path / "new.txt").write_text("\n".join(lines).upper())
    casctl(
        "preprocess",
        "lm",
        "--train",
        tmp_path / "new.txt",
        "--valid-size",
        2,
        "--vocab-from",
        run,
        "--out",
        tmp_path / "new",
    )
    assert read_manifest(tmp_path / "new", DataManifest).splits["train"].unknown == [0]


def test_words_come_back_as_they_were_written(casctl, lm_run, lines):
    odd = '"Zoe\u0308" =1+1 NA'
    rows = table(casctl("score", lm_run, "--per-word", stdin=f"{lines[0]}\n\n{odd}\n".encode()).out)
    assert [row["word"] for row in rows] == [*lines[0].split(), '"Zoe\u0308"', "'=1+1", "NA"]
    assert [(row["line"], row["position"], row["unknown"]) for row in rows[-4::3]] == [
        ("1", str(len(lines[0].split())), "0"),
        ("3", "3", "1"),
    ]
    assert by_word(lm_run, [lines[0], odd]) == surprisals(rows)
    [first, *_] = casctl("score", lm_run, "--per-word", "--json", stdin=odd.encode()).out.splitlines()
    assert json.loads(first)["word"] == odd.split()[0] and json.loads(first)["unknown"] is True


def test_a_tables_columns_are_carried_along(casctl, lm_run, lines, tmp_path):
    path = write_table(
        tmp_path / "items.csv", [("word", "Sentence", "note"), (1, lines[0], 'a\t"b"'), (2, lines[1], "")]
    )
    options = ["--text-column", "sentence", "--keep-column", "note", "--keep-column", "word"]
    rows = table(casctl("score", lm_run, "--per-word", "--input", path, *options).out)
    assert (rows[0]["note"], rows[0]["input_word"], rows[-1]["input_word"]) == ('a "b"', "1", "2")
    assert by_word(lm_run, lines[:2]) == surprisals(rows) and (rows[0]["line"], rows[-1]["line"]) == ("1", "2")


def test_phrases_are_joined_within_each_item_and_condition(casctl, lm_run, lines, tmp_path):
    sentences = {"a": lines[0].split()[:-1], "b": lines[1].split()[:-1]}
    phrases = [(1, name, " ".join(part)) for name, words in sentences.items() for part in (words[:2], words[2:])]
    path = write_table(tmp_path / "design.csv", [("item", "condition", "text"), *phrases])
    options = ["--story-column", "item", "--story-column", "condition"]
    rows = table(casctl("score", lm_run, "--per-word", "--input", path, *options).out)
    assert by_word(lm_run, map(" ".join, sentences.values())) == surprisals(rows)


def test_rows_of_sentences_run_on_through_their_story(casctl, stream_run, lines, tmp_path):
    unmarked = [line.rstrip(".") for line in lines[:3]]
    path = write_table(tmp_path / "story.csv", [("text", "story"), *zip(unmarked, "aab", strict=True)])
    rows = table(casctl("score", stream_run, "--per-word", "-i", path, "--story-column", "story", "--continuous").out)
    first, second, third = ([row for row in rows if row["line"] == number] for number in "123")
    assert by_word(stream_run, unmarked[::2]) == surprisals(first + third)
    assert by_word(stream_run, unmarked[1:2]) != surprisals(second)


@pytest.mark.parametrize("continuous", [False, True])
def test_rows_of_words_are_read_as_their_stories_sentences(casctl, stream_run, lines, tmp_path, continuous):
    stories = {"a": [lines[0], f"Mr. {lines[1]}"], "b": lines[2:4]}
    words = [(word, story) for story, sentences in stories.items() for word in " ".join(sentences).split()]
    path = write_table(tmp_path / "words.csv", [("word", "item"), *words])
    options = ["--story-column", "item", *(["--continuous"] if continuous else [])]
    result = casctl("score", stream_run, "--per-word", "--input", path, *options)
    rows = table(result.out)
    assert [(row["word"], row["item"]) for row in rows] == words and "running text" in result.err
    assert [(row["sentence"], row["position"]) for row in rows] == [
        (str(number), str(position))
        for story in stories.values()
        for number, sentence in enumerate(story, 1)
        for position, _ in enumerate(sentence.split(), 1)
    ]
    sentences = [(sentence, story) for story, sentences in stories.items() for sentence in sentences]
    whole = write_table(tmp_path / "sentences.csv", [("sentence", "item"), *sentences])
    expected = table(casctl("score", stream_run, "--per-word", "--input", whole, *options).out)
    assert [float(row["surprisal"]) for row in expected] == surprisals(rows)
    assert "with no context" in casctl("score", stream_run, "--per-word", "--input", path, "--text-column", "word").err


def test_the_continuation_after_a_marker_is_measured_in_probabilities(casctl, lm_run, lines, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(lines[:5]))
    markers = {line.split()[-3] for line in lines[:5]}
    options = [word for marker in markers for word in ("--marker", marker)]
    result = json.loads(casctl("evaluate", lm_run, "--input", tmp_path / "lines.txt", "--json", *options).out)
    rests = []
    for line in cas_lstm_plugins.load(lm_run).score(lines[:5]):
        start = min(n for n, piece in enumerate(line.pieces, 1) if piece in markers)
        rests.append([2**-bits for bits in line.surprisals[start:]])
    assert result["continuation_probability"] == pytest.approx(statistics.fmean(map(math.prod, rests)), rel=1e-3)
    assert result["first_word_probability"] == pytest.approx(statistics.fmean(rest[0] for rest in rests), rel=1e-3)
    plain = json.loads(casctl("evaluate", lm_run, "--input", tmp_path / "lines.txt", "--json").out)
    assert result["perplexity"] == pytest.approx(plain["perplexity"])


def test_a_trained_model_knows_word_order(casctl, lm_run, lines, tmp_path):
    pairs = [(line, " ".join(reversed(line.split())), "[red]order") for line in lines]
    path = write_table(tmp_path / "mine.csv", [("good", "bad", "phenomenon"), *pairs])
    result = json.loads(casctl("syntax", lm_run, lm_run, path, "--json").out)
    assert [result[key] for key in ("accuracy", "items", "ties")] == [100, 40, 0] and list(result["suites"]) == ["mine"]
    printed = casctl("syntax", lm_run, path).out
    assert "[red]order" in printed and "Accuracy 100.0% (91.2 to 100.0)" in printed


def test_suites_and_trees_go_into_comparisons_and_reports(casctl, swept, tmp_path):
    sweep = shutil.copytree(swept / "sweep", tmp_path / "sweep")
    for corpus in ("zorro", "natural-stories"):
        casctl("download", corpus, "--stand-in", "--head", 4, "--out", tmp_path / corpus)
    gold = tmp_path / "natural-stories/trees.txt"
    saved = json.loads(casctl("syntax", sweep, tmp_path / "zorro", "--save", "zorro", "--json").out)
    assert "1 of the 2 runs have no stack" in casctl("parse", sweep, "--gold", gold, "--save", "trees").err

    words = ["compare", sweep / "sup", "--against", sweep / "tf", "--evaluation", "zorro", "--json"]
    comparison = json.loads(casctl(*words, "--metric", "accuracy:ellipsis").out)
    expected = [result["phenomena"]["ellipsis"]["accuracy"] for result in saved.values()]
    assert [group["mean"] for group in comparison["groups"]] == expected and "PARTIAL" in comparison["notes"][0]

    assert "Only sup had the evaluation 'trees'." in casctl("report", sweep).out
    [section] = json.loads((sweep / "results.json").read_text())["sweeps"]
    trees, zorro = section["tables"]
    direct = json.loads(casctl("parse", sweep / "sup/seed-1", "--gold", gold, "--json", "-o", tmp_path / "trees").out)
    assert [(group["name"], group["mean"]) for group in trees["groups"]] == [("sup", direct["f1"])]
    assert [group["mean"] for group in zorro["groups"]] == [result["accuracy"] for result in saved.values()]
    assert len((tmp_path / "trees").read_text().splitlines()) == 4

    assert "another name" in casctl("parse", sweep, "--gold", gold, "--save", "zorro", status=1).err
    casctl("syntax", sweep / "tf", tmp_path / "zorro", "--save", "zorro", "--ptb-form")
    assert "different options" in casctl(*words, status=1).err


def test_parse_and_embed_write_what_their_methods_give(casctl, lm_run, stack_run, lines, tmp_path):
    text = [lines[0], "", lines[1]]
    stdin = "\n".join(text).encode()
    model = cas_lstm_plugins.load(lm_run)
    assert casctl("parse", lm_run, stdin=stdin).out.splitlines() == model.parse(text)
    casctl("embed", lm_run, "--output", tmp_path / "lines.npz", "--layer", 1, stdin=stdin)
    np.testing.assert_array_equal(np.load(tmp_path / "lines.npz")["vectors"], model.embed(text, layer=1))
    casctl(
        "embed", stack_run, "--output", tmp_path / "words.npz", "--pool", "word", "--readings", stdin=b"der Hund\n\nja"
    )
    arrays = np.load(tmp_path / "words.npz")
    assert [arrays[name].tolist() for name in ("word", "line", "position")] == [
        ["der", "Hund", "ja"],
        [1, 1, 3],
        [1, 2, 1],
    ]
    assert len(arrays["vectors"]) == 3 and arrays["vectors"].dtype == np.float32


def test_refusals_name_their_cause_and_write_nothing(casctl, lm_run, stream_run, run, tmp_path):
    unsorted = write_table(tmp_path / "unsorted.csv", [("word", "item"), ("a", 1), ("b", 2), ("c", 1)])
    sentences = write_table(tmp_path / "sentences.csv", [("text", "item"), ("a b", 1), ("c d", 1)])
    per_word = ["score", lm_run, "--per-word", "--input"]
    cases = {
        "line 4: the story '1' goes on after another": [*per_word, unsorted, "--story-column", "item"],
        "Leave out --continuous": [*per_word, sentences, "--story-column", "item", "--continuous"],
        "no columns 'rt'": [*per_word, sentences, "--keep-column", "rt"],
        "--story-column is not for": ["score", lm_run, "--story-column", "item"],
        "--per-word is not for translation": ["score", run, "--per-word"],
        "line 1 does not have the word 'quest'": ["evaluate", lm_run, "--marker", "quest"],
        "--marker is not for": ["evaluate", run, "--marker", "quest"],
        "is a model for translation": ["syntax", run, sentences],
        "has no stack": ["parse", stream_run],
        "--save is not for": ["parse", lm_run, "--save", "trees"],
        "line 1: not a tree": ["parse", lm_run, "--gold", sentences],
        "End it in .npz": ["embed", lm_run, "--output", tmp_path / "x.npy"],
        "standard input is empty": ["embed", lm_run, "--output", tmp_path / "x.npz"],
        "--lowercase is not for": ["embed", run, "--output", tmp_path / "x.npz", "--lowercase"],
    }
    for message, words in cases.items():
        result = casctl(*words, status=1)
        assert message in result.err and not result.out, result.err
    assert sorted(tmp_path.iterdir()) == [sentences, unsorted]
