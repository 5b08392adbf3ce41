import csv
import json
import random
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.classification.classifier import Classified
from cas_lstm_plugins.families.classification.preprocess import ClassificationOptions, preprocess_classification
from cas_lstm_plugins.models.weights import read_weights
from casctl.commands import classify

MOODS = {"Happy": "great", "sad": "awful", "calm": "fine"}
FILLER = ["the", "film", "was", "rather,", "I", "think"]


def sentence(draw, word):
    words = [*draw.choices(FILLER, k=draw.randrange(6)), word]
    draw.shuffle(words)
    return " ".join(words)


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    """One word decides each row's label. The last batch of its 321 training rows has one row."""
    path, draw = tmp_path_factory.mktemp("sheet") / "moods.csv", random.Random(0)
    with path.open("w", newline="") as file:
        rows = [(n, sentence(draw, MOODS[label]), label) for n, label in enumerate(draw.choices(list(MOODS), k=401))]
        csv.writer(file).writerows([("ID", "Review", "Label"), *rows, (401, " ", "sad"), (402, "great", "")])
    return path


@pytest.fixture(scope="module")
def moods(sheet):
    preprocess_classification(
        {"train": sheet}, sheet.parent / "data", ClassificationOptions(valid_size=40, test_size=0.1)
    )
    return sheet.parent / "data"


@pytest.fixture(scope="module")
def mood_run(fit, moods):
    fit(moods.parent / "run", data=moods, arch="cas_classifier_tiny", max_epochs=6)
    return moods.parent / "run"


def test_rows_are_split_off_by_seed_and_all_accounted_for(casctl, sheet, moods, tmp_path):
    def made(name, *words):
        words = ["--train", sheet, "--test-size", 40, "--out", tmp_path / name, "--json", *words]
        return json.loads(casctl("preprocess", "classification", *words).out)

    first, stored = made("a", "--valid-size", 40), json.loads((moods / "manifest.json").read_text())
    assert first["sha256"] == stored["sha256"] and first["labels"] == ["calm", "Happy", "sad"]
    assert [split["kept"] for split in first["splits"].values()] == [321, 40, 40]
    assert {reason: own["first_lines"] for reason, own in first["splits"]["train"]["dropped"].items()} == {
        "no_text": [403],
        "no_label": [404],
    }
    tests = [own["sha256"]["text/test.jsonl"] for own in (first, made("b", "--valid-size", 9), made("c", "--seed", 2))]
    assert tests[0] == tests[1] != tests[2]


def test_evaluate_agrees_with_training_and_with_classify(casctl, mood_run, sheet):
    valid = json.loads(casctl("evaluate", mood_run, "--split", "valid", "--checkpoint", "last", "--json").out)
    events = map(json.loads, (mood_run / "metrics.jsonl").read_text().splitlines())
    last = [event for event in events if event["event"] == "valid"][-1]
    rows = [json.loads(line) for line in (mood_run / "text/valid.jsonl").open()]
    results = cas_lstm_plugins.load(mood_run, checkpoint="last").classify(row["texts"] for row in rows)
    log_probs = torch.tensor([list(result.probabilities.values()) for result in results], dtype=torch.float64).log()
    true = torch.tensor([valid["labels"].index(row["label"]) for row in rows])
    unscaled_bits = F.cross_entropy(log_probs * valid["temperatures"][0], true).item() / np.log(2)
    assert (valid["accuracy"], unscaled_bits) == pytest.approx((last["accuracy"], last["loss"]), abs=1e-3)
    assert valid["cross_entropy"] == pytest.approx(F.nll_loss(log_probs, true).item())
    whole = json.loads(casctl("evaluate", mood_run, "--input", sheet, "--json").out)
    predicted = [line.split("\t")[0] for line in casctl("classify", mood_run, "--input", sheet).out.splitlines()]
    true = [row["Label"] for row in csv.DictReader(sheet.open())]
    assert sum(a == b for a, b in zip(true, predicted, strict=True)) == np.trace(whole["confusion"]) > 390
    assert "Precision" in casctl("evaluate", mood_run).out


def test_classify_answers_every_line_whatever_the_batch(casctl, mood_run, tmp_path):
    texts = ["GREAT!", "the film was, I think, rather awful " * 40, "xyz", "fine"]
    casctl("export", mood_run, "--out", tmp_path / "model")
    result = casctl("classify", tmp_path / "model", "--json", stdin="\n".join([*texts[:2], "", *texts[2:]]).encode())
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert rows.pop(2) is None and "Line 4" in result.err
    model = cas_lstm_plugins.load(mood_run)
    assert [rows[0]["label"], rows[3]["label"]] == ["Happy", "calm"]
    for row, text, vector in zip(rows, texts, model.embed(texts), strict=True):
        assert row["probabilities"] == pytest.approx(model.classify([text])[0].probabilities, abs=1e-6)
        assert_close(vector, model.embed([text])[0])
    assert model.embed([]).shape == (0, 64) and casctl("classify", mood_run).out == ""
    for stdin, words, count in [
        (b"text\na, b\nc", [], 3),
        (b"text\na\nc", ["--lines"], 3),
        (b'{"review": "a"}', [], 1),
    ]:
        assert len(casctl("classify", mood_run, *words, stdin=stdin).out.splitlines()) == count
    with pytest.raises(UserError, match="Row 1"):
        model.classify([("a", "b")])


@pytest.mark.parametrize(
    "table",
    [
        'Ticket;Review\n"a\tb";great\n\n007;awful\n',
        '{"Ticket": "a\\tb", "Review": "great"}\n\n{"Ticket": "007", "Review": "awful"}\n',
    ],
)
def test_classify_copies_the_columns_that_it_is_asked_for(casctl, mood_run, table):
    words = ["classify", mood_run, "--keep-column", "ticket", "--keep-column", "2"]
    rows = [line.split("\t")[:3] for line in casctl(*words, stdin=table.encode()).out.splitlines()]
    assert rows == [["a b", "great", "Happy"], [""], ["007", "awful", "sad"]]
    first = json.loads(casctl(*words, "--json", stdin=table.encode()).out.splitlines()[0])
    assert first["columns"] == {"ticket": "a\tb", "2": "great"}
    assert "no columns 'id'" in casctl(*words, "--keep-column", "id", stdin=table.encode(), status=1).err


def test_a_numeric_label_stays_bare_and_no_probability_becomes_a_formula():
    result = Classified(label="-1", probabilities={"-1": 0.75, '"a"': 0.25}, tokens=1, unknown=0)
    assert classify._line(result, {}, as_json=False) == '-1\t\'-1=0.750000\t"""a""=0.250000"'


def test_every_split_that_is_scored_is_checked_by_its_hash(casctl, mood_run, sheet, tmp_path):
    data = tmp_path / "data"
    casctl("preprocess", "classification", "--train", sheet, "--split", f"more={sheet}", "--out", data)
    first_row = (data / "text/more.jsonl").read_bytes().splitlines(keepends=True)[0]
    (data / "text/more.jsonl").write_bytes(first_row)
    assert "more.jsonl is missing or has been changed" in casctl("evaluate", mood_run, "--data", data, status=1).err


def test_kept_cells_stay_text_in_a_spreadsheet(casctl, mood_run):
    table = b'id,text\n=1+1,great\n"""open",awful\n3,fine\n'
    result = casctl("classify", mood_run, "--keep-column", "id", stdin=table)
    rows = csv.reader(result.out.splitlines(), delimiter="\t")
    assert [row[:2] for row in rows] == [["'=1+1", "Happy"], ['"open', "sad"], ["3", "calm"]]
    assert "the text is column 'text'" in result.err


def test_the_picture_has_the_label_of_the_whole_line(casctl, mood_run, tmp_path):
    text = "the film was rather awful"
    words = ["inspect", mood_run, "--text", text, "--max-tokens", 2]
    label, gates, *_ = json.loads(casctl(*words, "--json").out)["views"]
    assert label["probabilities"] == pytest.approx(cas_lstm_plugins.load(mood_run).classify([text])[0].probabilities)
    assert gates["tokens"] == ["the", "film"]
    assert casctl(*words, "--view", "label", "-o", tmp_path / "a.png").out.startswith("label: sad (")


def test_a_plain_lstm_has_its_label_to_show(casctl, fit, moods, tmp_path):
    fit(tmp_path / "run", "--cell", "lstm", data=moods, arch="cas_classifier_tiny", max_updates=1)
    [view] = json.loads(casctl("inspect", tmp_path / "run", "--text", "a fine film", "--json").out)["views"]
    assert (view["view"], set(view["probabilities"])) == ("label", set(MOODS))


@pytest.mark.slow
def test_pairs_with_frozen_vectors_through_stock_fairseq(casctl, tmp_path):
    draw = random.Random(1)
    for name, rare in (("train", "great"), ("dev_matched", "superb"), ("dev_mismatched", "unheard")):
        rows = [(draw.choice("-ab"), sentence(draw, rare), sentence(draw, "fine")) for _ in range(40)]
        records = (json.dumps(dict(zip(("gold_label", "sentence1", "sentence2"), row, strict=True))) for row in rows)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(records))
    (tmp_path / "vectors").write_text("great 1 2 3\nSuperb 4 5 6\nunused 7 8 9\n")
    data, run = tmp_path / "data", tmp_path / "run"
    files = ["--train", tmp_path / "train.jsonl", "--valid", tmp_path / "dev_matched.jsonl"]
    assert (
        "for 2 of 10 words"
        in casctl("preprocess", "classification", *files, "--vectors", tmp_path / "vectors", "--out", data).out
    )
    words = ["train", data, "--arch", "cas_classifier_mnli", "--out", run, "--max-updates", 3, "--dry-run"]
    program, *words = shlex.split(casctl(*words, "--", "--hidden-size", 4, "--head-size", 4, "--train-length", 2).out)
    subprocess.run([Path(sysconfig.get_path("scripts"), program), *words], check=True, capture_output=True)
    embeddings = read_weights(run / "checkpoint_last.pt")["sentences.embed.weight"]
    assert embeddings.equal(torch.from_numpy(np.load(data / "vectors.npy"))) and embeddings[-1].tolist() == [4, 5, 6]
    figures = json.loads(casctl("evaluate", run, "--json").out)
    assert list(figures["splits"]) == ["valid", "mismatched"] and figures["labels"] == ["a", "b"]
    assert (
        figures["unknown"]
        == 0
        < figures["splits"]["mismatched"]["unknown"]
        == figures["splits"]["mismatched"]["examples"]
    )
    assert len(casctl("classify", run, stdin=b"great\tfine\nthe\t\n").out.splitlines()) == 2
    assert "line 2" in casctl("classify", run, stdin=b"great\tfine\nthe\n", status=1).err


def test_the_schedule_follows_the_data_and_the_batch(casctl, moods, tmp_path):
    words = ["train", moods, "--arch", "cas_classifier_quora", "--out", tmp_path, "--dry-run", "--max-epochs", 1, "--"]
    line = casctl(*words, "--batch-size", 1, "--hidden-size", 2).out
    assert all(
        part in line
        for part in ("--lr-period-updates 3210 ", "--validate-interval-updates 33 ", "--embeddings trained")
    )
    line = casctl(*words[:-2], 30, "--", "--hidden-size", 2).out
    assert "--lr-period-updates 90 " in line and "--save-interval" not in line


@pytest.mark.parametrize("corpus", ["snli", "mnli", "quora"])
def test_no_preset_cuts_texts_or_keeps_many_checkpoints(casctl, moods, tmp_path, corpus):
    words = ["train", moods, "--arch", f"cas_classifier_{corpus}", "--out", tmp_path, "--dry-run"]
    line = casctl(*words, "--", "--hidden-size", 2).out
    assert "--train-length" not in line
    assert "--keep-last-epochs 1 " in line and "--keep-interval-updates 1 " in line


def test_a_run_that_cuts_texts_says_so_and_resumes_alike(casctl, moods, tmp_path):
    words = ["train", moods, "--arch", "cas_classifier_tiny", "--out", tmp_path / "run"]
    result = casctl(*words, "--max-updates", 1, "--", "--train-length", 3)
    assert "only the first 3 tokens" in result.out + result.err
    assert "--train-length 3 " in casctl(*words, "--dry-run").out


def test_a_text_too_long_to_train_on_is_refused_at_once(casctl, tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "b\tx\nc\ty\n" * 4 + "a " * 50_001 + "\tx\n")
    files = {"train": tmp_path / "a.tsv", "valid": tmp_path / "a.tsv"}
    preprocess_classification(files, tmp_path / "data", ClassificationOptions(tokenizer="spaces"))
    words = ["train", tmp_path / "data", "--arch", "cas_classifier_tiny", "--out", tmp_path / "run", "--dry-run"]
    assert "50,001 tokens" in casctl(*words, status=1).err
    casctl(*words, "--", "--train-length", 50_000)


def test_a_resumed_run_warns_when_it_will_outlast_its_cosine(casctl, moods, mood_run):
    words = ["train", moods, "--arch", "cas_classifier_tiny", "--out", mood_run, "--dry-run", "--max-epochs"]
    assert "cosine" not in casctl(*words, 10).err and "--lr-period-updates 220`" in casctl(*words, 20).err


def test_training_keeps_a_row_of_every_label(tmp_path):
    rows = (f"x{n},{label}\n" for n, label in enumerate("aaaaaaaabbbbbbbbcd"))
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    made = preprocess_classification(
        {"train": tmp_path / "a.csv"}, tmp_path / "data", ClassificationOptions(valid_size=14)
    )
    assert made.splits["train"].labels == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        (["evaluate", "RUN", "--input", "-"], b"text,label\na,sad\nb,angry", "line 3: the label 'angry' is not in the"),
        (["evaluate", "RUN", "--beam", "2"], b"", "--beam is not for classification"),
        (["score", "RUN"], b"", "casctl classify"),
        (["classify", "LM"], b"", "casctl generate"),
        (["train", "DATA", "--arch", "cas_classifier_tiny", "--out", "OUT", "--select-by", "bleu"], b"", "Only trans"),
        (["PREPROCESS", "--valid", "-"], b"text,label\na,angry", "the label 'angry'"),
        (["PREPROCESS", "--valid", "-"], b"text1,text2,label\na,b,sad", "--text-column"),
        (["PREPROCESS", "--test-size", "500"], b"", "fewer rows"),
        (["PREPROCESS", "--label-column", "ID"], b"", "different labels"),
        (["PREPROCESS", "--valid-size", "0"], b"", "--valid-size is 0"),
        (
            ["train", "DATA", "--arch", "cas_classifier_sst2", "--out", "OUT", "--", "--optimizer", "adam"],
            b"",
            "Give --lr",
        ),
        (
            ["train", "DATA", "--arch", "cas_classifier_sst2", "--out", "OUT", "--", "--max-tokens", "90"],
            b"",
            "go by rows",
        ),
        (["PREPROCESS", "--binary"], b"", "trees"),
        (["PREPROCESS", "--vocab-from", "RUN", "--cased"], b"", "--cased is not for"),
    ],
)
def test_refusals(casctl, mood_run, moods, sheet, lm_run, tmp_path, words, stdin, message):
    if words[0] == "PREPROCESS":
        words = ["preprocess", "classification", "--train", sheet, "--out", "OUT", *words[1:]]
    places = {"RUN": mood_run, "DATA": moods, "LM": lm_run, "OUT": tmp_path / "out"}
    assert message in casctl(*(places.get(word, word) for word in words), stdin=stdin, status=1).err
    assert not any(tmp_path.iterdir())
