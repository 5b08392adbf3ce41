"""The commands on files of pairs, on a table's column, and on folders."""

import csv
import json
import re

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import cas_lstm_plugins


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def pairs_of(files):
    return list(zip(*(path.read_text().splitlines() for path in files), strict=True))


def made(casctl, *words):
    return json.loads(casctl("preprocess", *words, "--json").out)


@pytest.fixture
def sheet(corpus, tmp_path):
    """The first test pairs, as a table and as a file for each side."""
    pairs = pairs_of(corpus["test"])[:3]
    for side, language in enumerate(("de", "en")):
        (tmp_path / language).write_text("".join(f"{pair[side]}\n" for pair in pairs))
    return write_table(tmp_path / "sheet", [("id", "German", "English"), *((7, *pair) for pair in pairs)])


def test_files_of_pairs_give_the_same_data_as_a_file_for_each_side(casctl, corpus, tmp_path):
    train = write_table(tmp_path / "train", [("de", "en"), *pairs_of(corpus["valid"])])
    records = [{"translation": {"en": english, "de": german}} for german, english in pairs_of(corpus["test"])]
    (tmp_path / "valid").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "test").write_text("\n".join(map("\t".join, pairs_of(corpus["test"]))))
    sides = ["--train", *corpus["valid"], "--valid", *corpus["test"], "--test", *corpus["test"]]
    expected = made(casctl, "translation", *sides, "--out", tmp_path / "a")
    files = ["--train-pairs", train, "--valid-pairs", tmp_path / "valid", "--test-pairs", tmp_path / "test"]
    result = casctl("preprocess", "translation", *files, "--out", tmp_path / "b", "--json")
    found = json.loads(result.out)
    assert (found["languages"], found["sha256"]) == (["de", "en"], expected["sha256"])
    assert "the source is column 'translation.de'" in result.err


def test_validation_pairs_can_be_a_seeded_sample(casctl, corpus, tmp_path):
    pairs = pairs_of(corpus["valid"])
    table = write_table(tmp_path / "table", [("Frage", "Antwort"), *pairs])
    words = ["translation", "--train", table, table, "--source-column", "frage", "--target-column", "antwort"]
    samples = []
    for number, seed in enumerate((1, 1, 2)):
        out = tmp_path / str(number)
        made(casctl, *words, "--valid-size", 5, "--hold-out", "random", "--seed", seed, "--out", out)
        samples.append(pairs_of([out / "text/valid.src", out / "text/valid.tgt"]))
    assert samples[0] == samples[1] != samples[2]
    assert set(samples[0]) < set(pairs) and samples[0] != pairs[-5:]


def test_a_language_model_learns_from_a_column(casctl, sheet, tmp_path):
    words = ["lm", "--valid-size", 1, "--train"]
    expected = made(casctl, *words, tmp_path / "en", "--out", tmp_path / "a")
    assert made(casctl, *words, sheet, "--text-column", "en", "--out", tmp_path / "b")["sha256"] == expected["sha256"]
    assert made(casctl, *words, sheet, "--lines", "--out", tmp_path / "c")["splits"]["train"]["kept"] == 3


@pytest.mark.parametrize(
    "words",
    [
        ["translate", "RUN"],
        ["score", "RUN"],
        ["evaluate", "RUN", "--json"],
        ["inspect", "RUN", "--json", "--view", "attention"],
        ["score", "LM"],
        ["evaluate", "LM", "--json"],
        ["generate", "LM", "--seed", 1, "--max-tokens", 2],
    ],
    ids=lambda words: "-".join(words[:2]),
)
def test_a_command_takes_a_column_and_refuses_the_whole_table(casctl, run, lm_run, sheet, tmp_path, words):
    command, model, *flags = words
    start = [command, run if model == "RUN" else lm_run, *flags, "--input"]
    has_references = model == "RUN" and command != "translate"
    reference = ["--reference", tmp_path / "en"] if has_references else []
    reference_column = ["--reference-column", "english"] if has_references else []
    expected = casctl(*start, tmp_path / "de", *reference).out
    assert casctl(*start, sheet, "--text-column", "de", *reference_column).out == expected
    assert "sheet is a table, not running text" in casctl(*start, sheet, *reference, status=1).err


def test_a_classifier_learns_from_folders_and_from_fasttext_lines(casctl, tmp_path):
    examples = [("cold", "snow falls"), ("cold", "ice, again"), ("warm", "sun shines"), ("warm", "mild air")]
    for number, (label, text) in enumerate(examples):
        (tmp_path / "train" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / label / f"{number}.txt").write_text(text)
    lines = tmp_path / "lines"
    lines.write_text("".join(f"__label__{label} {text}\n" for label, text in examples))
    first = made(casctl, "classification", "--train", tmp_path / "train", "--valid", lines, "--out", tmp_path / "a")
    second = made(casctl, "classification", "--train", lines, "--valid", tmp_path / "train", "--out", tmp_path / "b")
    assert first["labels"] == ["cold", "warm"]
    assert first["sha256"] == second["sha256"]


def test_a_labels_only_row_is_never_held_out(casctl, tmp_path):
    train = write_table(tmp_path / "train", [("text", "label"), ("a", "1"), ("b", "1,000"), ("c", "10")])
    words = ["classification", "--train", train, "--out", tmp_path / "data"]
    assert "3 different labels in 3 rows" in casctl("preprocess", *words, status=1).err
    assert made(casctl, *words, "--valid", train)["labels"] == ["1", "10", "1,000"]


@pytest.mark.parametrize("test", ["text,label\na,-1\nb,-1\n", "text,label\na,\nb,\n", "index,text\n0,a\n1,b\n"])
def test_a_split_with_no_labels_is_sent_to_classify(casctl, tmp_path, test):
    train = write_table(tmp_path / "train", [("text", "label"), *((f"row {n}", n % 2) for n in range(10))])
    words = ["preprocess", "classification", "--train", train, "--test", "-", "--out", tmp_path / "data"]
    assert re.search("has no labels.*casctl classify", casctl(*words, stdin=test.encode(), status=1).err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--train", "SHEET", "SHEET"], "is a table, not running text. Give one file of pairs as --train-pairs"),
        (["--train", "SHEET"], "use --train-pairs"),
        (["--train-pairs", "SHEET", "--source-lang", "fr"], "no column in the language 'fr'"),
        (["--train-pairs", "SHEET", "--hold-out", "rnadom"], "Did you mean 'random'"),
        ([], "no training text"),
    ],
)
def test_refusals_of_pairs(casctl, sheet, tmp_path, words, message):
    words = [sheet if word == "SHEET" else word for word in words]
    error = casctl("preprocess", "translation", "--valid-size", 1, *words, "--out", tmp_path / "data", status=1).err
    assert message in error and "copy" not in error
    assert not (tmp_path / "data").exists()


def test_fairseqs_own_data_folder_is_named(casctl, tmp_path):
    folder = tmp_path / "data bin"
    folder.mkdir()
    for name in ("dict.de.txt", "dict.en.txt", "train.de-en.de.bin", "train.de-en.de.idx"):
        (folder / name).touch()
    error = casctl("train", folder, "--arch", "cas_lstm_tiny", "--out", tmp_path / "run", status=1).err
    assert "from fairseq-preprocess" in error
    assert f"fairseq-train '{folder}' --user-dir \"$(casctl user-dir)\" --task translation" in error


def test_a_workbook_and_parquet_give_the_same_data_as_a_csv(casctl, corpus, tmp_path):
    pairs = pairs_of(corpus["valid"])
    book = openpyxl.Workbook()
    for row in [("Deutsch", "Englisch"), *pairs]:
        book.active.append(row)
    book.save(tmp_path / "pairs.xlsx")
    records = [{"translation": {"de": german, "en": english}} for german, english in pairs]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "pairs.parquet")
    write_table(tmp_path / "pairs.csv", [("de", "en"), *pairs])
    words = ["translation", "--source-lang", "en", "--target-lang", "de", "--valid-size", 2, "--train-pairs"]
    expected, *others = (
        made(casctl, *words, tmp_path / f"pairs.{ending}", "--out", tmp_path / ending)["sha256"]
        for ending in ("csv", "xlsx", "parquet")
    )
    assert others == [expected, expected]


def test_files_that_are_named_for_the_opposite_direction_are_refused(casctl, corpus, tmp_path):
    words = ["--train", *corpus["valid"], "--source-lang", "en", "--target-lang", "de", "--valid-size", 2]
    assert "Put the source first" in casctl("preprocess", "translation", *words, "--out", tmp_path / "a", status=1).err


def test_a_model_scores_each_row_of_an_array(lm_run):
    model, texts = cas_lstm_plugins.load(lm_run), ["a dog", "the cat sleeps"]
    assert model.score(pyarrow.table({"text": texts})) == model.score(texts)
